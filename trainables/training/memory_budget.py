"""The estimate of how many runs fit on one GPU, from the memory that earlier runs used on it."""

from collections.abc import Hashable, Sequence

import torch

from trainables.preparation.serialized_spec import SerializedRunSpec

USABLE_FRACTION = 0.85  # a margin for allocations that occur after the measurement
LATER_STAGE_FACTOR = 1.5  # mining adds a third view


class MemoryBudget:
    """Records the memory of each type of run, and decides whether a set of runs fits."""

    def __init__(self) -> None:
        self.available_bytes = 0
        self._measurements: dict[Hashable, tuple[int, int]] = {}  # (byte count, pixel count of a batch)

    def record_measurement(self, spec: SerializedRunSpec, byte_count: int) -> None:
        """Keep the largest measurement of each key, since a run is measured once for each stage."""
        key, measurement = get_memory_key(spec), (byte_count, _count_pixels(spec))
        self._measurements[key] = max(measurement, self._measurements.get(key, measurement))

    def estimate_bytes(self, spec: SerializedRunSpec) -> float:
        """Return the run's measurement, or else the largest of the others, each scaled up by the ratio of pixels."""
        if measurement := self._measurements.get(get_memory_key(spec)):
            return measurement[0]
        scaled = (size * max(1, _count_pixels(spec) / pixel_count) for size, pixel_count in self._measurements.values())
        return max(scaled, default=float("inf"))

    def can_fit(self, specs: Sequence[SerializedRunSpec]) -> bool:
        """Return whether the runs fit together. A single run is always attempted."""
        return len(specs) <= 1 or sum(map(self.estimate_bytes, specs)) <= self.available_bytes

    def measure_stream(self, spec: SerializedRunSpec, stream: torch.cuda.Stream, *, has_later_stage: bool) -> None:
        """Record the memory that the allocator has reserved for a run's `stream`, which includes its graph."""
        segments = torch.cuda.memory_snapshot()
        byte_count = sum(segment["total_size"] for segment in segments if segment["stream"] == stream.cuda_stream)
        self.record_measurement(spec, int(byte_count * (LATER_STAGE_FACTOR if has_later_stage else 1)))

    def measure_device(self, data_bytes: int) -> None:
        """Update `available_bytes`. `data_bytes` is the size of the resident data arrays."""
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        foreign_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()  # CUDA contexts and other processes
        limit_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction()
        self.available_bytes = int(USABLE_FRACTION * min(limit_bytes, total_bytes - foreign_bytes)) - data_bytes


def get_memory_key(spec: SerializedRunSpec) -> Hashable:
    """Return a key that is equal for runs that need the same amount of memory."""
    return spec.method_key, spec.common_settings.shape_key, spec.data.target.digest


def _count_pixels(spec: SerializedRunSpec) -> int:
    return int(spec.common_settings.batch_size * spec.common_settings.image_size**2)
