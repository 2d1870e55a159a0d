"""Built-in ranges are looked up by method and setting."""

from dataclasses import fields

from optuna.distributions import FloatDistribution

from search_spaces.built_in import COMMON_RANGES, METHOD_RANGES, get_built_in_range
from trainables.methods.registry import METHODS
from trainables.settings import TrainingSettings


def test_every_range_belongs_to_setting_declared_in_its_module():
    declared_settings = {
        (settings_class.__module__, name)
        for method in METHODS.values()
        for settings_class in method.Settings.__mro__
        for name in vars(settings_class).get("__annotations__", ())
    }
    keys = {(f"trainables.methods.{module}", name) for module, ranges in METHOD_RANGES.items() for name in ranges}
    assert keys <= declared_settings
    assert COMMON_RANGES.keys() <= {field.name for field in fields(TrainingSettings)}


def test_methods_with_same_setting_name_have_separate_ranges(monkeypatch):
    monkeypatch.setitem(METHOD_RANGES, "other", {"tau": FloatDistribution(1, 2)})
    assert get_built_in_range(["other"], "tau", 100) == FloatDistribution(1, 2)
    assert get_built_in_range(["dance", "prototypes"], "tau", 100) == METHOD_RANGES["prototypes"]["tau"]
    assert get_built_in_range(["ovanet"], "tau", 100) is None


def test_batch_size_range_is_limited_by_max_batch_size():
    assert get_built_in_range([], "batch_size", 100).choices == (18, 36, 72)
    assert get_built_in_range([], "batch_size", 10) is None
