"""The settings that every method has, and the function that declares a method's additional settings."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

from trainables.training_recipe import (
    OPTIMIZER_DEFAULTS,
    PRETRAINED_LR_FACTOR,
    RECIPE_NAMES,
    OptimizerName,
    ScheduleName,
    TrainingRecipe,
)

MAX_STEPS = 10_000_000

Precision = Literal["auto", "bfloat16", "float16", "float32"]


def setting(
    default: object,
    *,
    label: str | None = None,
    hashed: Literal["always", "if_changed", "never"] = "always",
    low: float | None = None,
    high: float | None = None,
    log: bool = False,
    choices: Sequence[object] | None = None,
    **bounds: float,
) -> Any:
    """Declare a field of a method's `Settings`.

    Args:
        label: The setting's display name in figures.
        hashed: With `if_changed`, the default value is omitted from a run's hash. Use it for a setting that is added
            to a released method, with the previous behavior as the default, so that stored runs still match.
        low, high, log, choices: The default range for a search or a sensitivity sweep.
        bounds: The limits of the valid values, as `gt`, `ge`, `lt` and `le`.
    """
    if (low is None) != (high is None):
        raise TypeError(f"setting() needs both low and high, or neither, but got low={low} and high={high}")
    if unknown_names := bounds.keys() - {"gt", "ge", "lt", "le"}:
        raise TypeError(
            f"setting() has no parameter {min(unknown_names)}; "
            "it takes label, hashed, low, high, log, choices, gt, ge, lt and le"
        )
    search_range: object = None
    if choices:
        search_range = list(choices)
    elif low is not None:
        search_range = {"low": low, "high": high, "log": log}
    return field(default=default, metadata={"label": label, "hashed": hashed, "range": search_range, "bounds": bounds})


def override_default(name: str, default: object) -> Any:
    """Redeclare the field `name` of `TrainingSettings` with another default, and the same label, bounds and role."""
    return field(default=default, metadata=TrainingSettings.__dataclass_fields__[name].metadata)


def _declare_recipe_setting(name: str, label: str, **bounds: float) -> Any:
    """The `recipe` key distinguishes the field from a custom method's unrelated setting of the same name."""
    return field(default=getattr(TrainingRecipe, name), metadata={"label": label, "bounds": bounds, "recipe": True})


@dataclass(frozen=True)
class TrainingSettings:
    """The base class of every method's `Settings`. docs/study_file.md describes each field."""

    backbone: str = "resnet50"
    weights: str | None = setting(None, hashed="never")  # the file's content is hashed instead
    # The input normalization that `weights` expects. Each is a JSON list with one value for each color channel.
    mean: str | None = field(default=None, metadata={"hashed": "if_changed", "per_channel": {}})
    std: str | None = field(default=None, metadata={"hashed": "if_changed", "per_channel": {"gt": 0}})
    pretrained: bool = setting(True, hashed="if_changed")
    freeze: bool = setting(False, hashed="if_changed")
    precision: Precision = setting("auto", label="Precision", hashed="if_changed")
    image_size: int = setting(224, label="Image size", ge=8, le=1024)
    flip: bool = True
    crop: bool = True
    augment: Literal["weak", "strong"] = setting("strong", label="View")
    augment_strength: float = setting(1.0, label="Augmentation strength", ge=0, le=2.5)
    invert: float = setting(0.0, label="Chance of inversion", ge=0, le=1)
    steps: int = setting(10_000, label="Steps", ge=1, le=MAX_STEPS)
    batch_size: int = setting(36, label="Batch size", ge=2)  # batch norm needs two images
    lr: float = setting(OPTIMIZER_DEFAULTS["sgd"]["lr"], label="Learning rate", gt=0)
    optimizer: OptimizerName = _declare_recipe_setting("optimizer", "Optimizer")
    weight_decay: float = _declare_recipe_setting("weight_decay", "Weight decay", ge=0)
    backbone_lr_factor: float | None = _declare_recipe_setting("backbone_lr_factor", "Backbone LR factor", ge=0)
    lr_schedule: ScheduleName = _declare_recipe_setting("lr_schedule", "Schedule")
    warmup_steps: int = _declare_recipe_setting("warmup_steps", "Warm-up steps", ge=0, le=MAX_STEPS)

    def __init_subclass__(cls) -> None:
        """Keep the recipe's fields from hiding a custom method's constant or property of the same name."""
        super().__init_subclass__()
        annotations = inspect.get_annotations(cls)
        if names := [name for name in RECIPE_NAMES if name in vars(cls) and name not in annotations]:
            cls.__annotations__ = annotations | dict.fromkeys(names, ClassVar)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any], class_count: int) -> Self:
        """Return the resolved settings from the user's `values`, the data set's `defaults` and the fields' defaults.

        A default `lr` or `weight_decay` applies only with the optimizer that it was declared for.
        """
        settings = cls(**{**defaults, **values})
        optimizer = settings.get_recipe().optimizer
        for name, default in OPTIMIZER_DEFAULTS[optimizer].items():
            if name in defaults:
                intended_optimizer = defaults.get("optimizer", cls.get_recipe_default("optimizer"))
            else:
                declaring_class: Any = next(base for base in cls.__mro__ if name in vars(base))
                intended_optimizer = getattr(declaring_class, "optimizer", optimizer)
            is_replaceable = cls.is_recipe_setting("optimizer") and not cls.is_shadowed(name)
            if is_replaceable and name not in values and optimizer != intended_optimizer:
                settings = replace(settings, **{name: default})  # type: ignore[arg-type]
        if cls.is_recipe_setting("backbone_lr_factor") and settings.backbone_lr_factor is None:
            settings = replace(settings, backbone_lr_factor=settings._default_backbone_lr_factor)
        return settings.resolve_defaults(class_count)

    @classmethod
    def is_recipe_setting(cls, name: str) -> bool:
        return name in RECIPE_NAMES and "recipe" in cls.__dataclass_fields__[name].metadata

    @classmethod
    def is_shadowed(cls, name: str) -> bool:
        """Return whether a custom method uses `name`, a name of the recipe, for another purpose."""
        return name in RECIPE_NAMES and not cls.is_recipe_setting(name)

    @classmethod
    def get_recipe_default(cls, name: str) -> Any:
        """Return the default of the recipe's setting `name`, even if a custom setting shadows it."""
        bases = (base for base in cls.__mro__ if issubclass(base, TrainingSettings) and base.is_recipe_setting(name))
        return next(bases).__dataclass_fields__[name].default

    @property
    def stored_size(self) -> int:
        """The width and height of the decoded images, before cropping to `image_size`."""
        return round(self.image_size * 8 / 7) if self.crop else self.image_size

    @property
    def shape_key(self) -> tuple[object, ...]:
        """A key that is equal for runs of one method whose tensors have the same shapes and types."""
        return self.backbone, self.freeze, self.precision, self.image_size, self.batch_size, self.get_recipe().optimizer

    @property
    def has_pretrained_weights(self) -> bool:
        return self.weights is not None or (self.pretrained and self.backbone != "small")

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run's steps change a pretrained backbone."""
        return self.has_pretrained_weights and not self.freeze

    @property
    def _default_backbone_lr_factor(self) -> float:
        return PRETRAINED_LR_FACTOR if self.is_fine_tuning else 1.0

    def get_recipe(self) -> TrainingRecipe:
        """Return the recipe in a canonical form, so that settings that train identically give equal recipes."""
        values = {
            name: self.get_recipe_default(name) if self.is_shadowed(name) else getattr(self, name)
            for name in RECIPE_NAMES
        }
        if values["backbone_lr_factor"] == self._default_backbone_lr_factor:
            del values["backbone_lr_factor"]
        if values["warmup_steps"] >= self.steps - 1:  # the run ends before the decay begins
            del values["lr_schedule"]
        return TrainingRecipe(**values)

    def get_common_settings(self) -> "TrainingSettings":
        """Return the settings that every method has. Unlike a custom method's, they can be pickled."""
        names = {setting_field.name for setting_field in fields(TrainingSettings)}
        names -= {"mean", "std"} - self.get_normalization().keys()
        return TrainingSettings(**{name: getattr(self, name) for name in names} | vars(self.get_recipe()))

    def get_normalization(self) -> dict[str, list[float]]:
        """Return `mean` and `std` where they are set. A custom method's setting of either name is ignored."""
        names = (setting_field.name for setting_field in fields(self) if "per_channel" in setting_field.metadata)
        return {name: json.loads(getattr(self, name)) for name in names if getattr(self, name) is not None}

    def resolve_defaults(self, class_count: int) -> Self:
        """Return the settings after filling in and checking those that depend on `class_count` or on each other."""
        return self

    def get_unused_names(self) -> set[str]:
        """Return the names of the settings that have no effect, given the values of the others."""
        if self.freeze:
            return {"flip", "augment", "augment_strength", "invert"}
        return {"augment_strength", "invert"} if self.augment == "weak" else set()

    def get_used_values(self) -> dict[str, Any]:
        unused_names = self.get_unused_names()
        names = (setting_field.name for setting_field in fields(self))
        return {name: getattr(self, name) for name in names if name not in unused_names}

    def get_hashed_values(self) -> dict[str, Any]:
        """Return the values that are part of a run's hash."""
        values = {name: value for name, value in self.get_used_values().items() if not self.is_recipe_setting(name)}
        unused_names = self.get_unused_names()
        for name, value in self.get_recipe().get_changed_values().items():
            if name not in unused_names:  # the prefix avoids the hash of a run with a custom setting of that name
                values[f"recipe.{name}"] = value
        for setting_field in fields(self):
            hash_policy = setting_field.metadata.get("hashed")
            if hash_policy == "never" or (
                hash_policy == "if_changed" and values.get(setting_field.name) == setting_field.default
            ):
                values.pop(setting_field.name, None)
        return values
