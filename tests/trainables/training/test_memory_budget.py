import pytest
import torch

from tests.runs import build_spec
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.training.memory_budget import MemoryBudget

GB = 10**9


def build_budget(monkeypatch, total_bytes, foreign_bytes=0, data_bytes=0):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (total_bytes - foreign_bytes - GB, total_bytes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: GB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)
    budget = MemoryBudget()
    budget.measure_device(data_bytes)
    return budget


def count_fitting_runs(budget, spec):
    return max(count for count in range(1, 100) if budget.can_fit([spec] * count))


@pytest.mark.parametrize(
    ("total_gb", "foreign_gb", "data_gb", "expected"),
    [(80, 0, 0, 13), (16, 0, 0, 2), (80, 40, 0, 6), (80, 0, 20, 9), (4, 0, 0, 1)],
)
def test_count_of_five_gigabyte_runs_follows_available_memory(total_gb, foreign_gb, data_gb, expected, monkeypatch):
    budget, spec = (
        build_budget(monkeypatch, total_gb * GB, foreign_gb * GB, data_gb * GB),
        SerializedRunSpec(build_spec()),
    )
    assert count_fitting_runs(budget, spec) == 1  # nothing has been measured
    budget.record_measurement(spec, 5 * GB)
    assert count_fitting_runs(budget, spec) == expected


def test_unmeasured_run_is_scaled_up_by_its_pixels_and_never_down(monkeypatch):
    budget = build_budget(monkeypatch, 80 * GB)
    budget.record_measurement(SerializedRunSpec(build_spec(batch_size=8)), 5 * GB)
    specs = [SerializedRunSpec(build_spec(batch_size=batch_size)) for batch_size in (2, 32)]
    assert [budget.estimate_bytes(spec) for spec in specs] == [5 * GB, 20 * GB]
