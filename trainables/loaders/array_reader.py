"""Reading rows of a cached array, either decoded images or frozen features, onto a device."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainables.runtime.device import upload_array

MAX_RESIDENT_FRACTION = 0.25  # of a GPU's free memory, for one domain
MIN_PREFETCH_ROW_BYTES = 2**15  # smaller images are read in less time than it takes to hand them to a thread
UPLOAD_CHUNK_BYTES = 2**28


class DeviceDataCache:
    """The arrays that are resident on a GPU. All runs of a worker read the same copy."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Path, Path], Tensor] = {}  # by (array_path, index_path)

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def get_tensor(
        self, array_path: Path, index_path: Path, create_tensor: Callable[[], Tensor | None]
    ) -> Tensor | None:
        """Return the resident tensor, calling `create_tensor` if there is none. None means that it does not fit."""
        if (array_path, index_path) not in self._tensors and (tensor := create_tensor()) is not None:
            self._tensors[array_path, index_path] = tensor
        return self._tensors.get((array_path, index_path))

    def retain_arrays(self, paths: set[Path]) -> None:
        """Free each tensor whose array file or index file is not in `paths`."""
        self._tensors = {key: tensor for key, tensor in self._tensors.items() if paths.issuperset(key)}


class ArrayReader:
    """A reader of the rows of one `ImageSet`. The file is memory-mapped, so that all workers share one copy.

    On a GPU, the rows stay resident in device memory if they fit. Otherwise a thread prefetches large rows one step
    in advance.
    """

    def __init__(
        self, array_path: Path, index_path: Path, device: torch.device, cache: DeviceDataCache | None = None
    ) -> None:
        self._device = device
        self._array = np.asarray(np.load(array_path, mmap_mode="r"))
        with np.load(index_path) as index:
            self._rows: NDArray[np.int64] = index["rows"]
            self.labels: NDArray[np.int64] = index.get("labels", np.empty(0, np.int64))
        self._resident = (cache or DeviceDataCache()).get_tensor(array_path, index_path, self._upload_all)
        self.should_prefetch = self._resident is None and self._array[0].nbytes >= MIN_PREFETCH_ROW_BYTES
        self._prefetch_executor = ThreadPoolExecutor(1)
        self._prefetched: dict[bytes, Future[NDArray[Any]]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape[1:])

    def prefetch_rows(self, indices: NDArray[np.int64]) -> None:
        """Start reading the rows for a later `prepare_batch` with the same `indices`."""
        self._prefetched = {indices.tobytes(): self._prefetch_executor.submit(self._read_rows, indices)}

    def prepare_batch(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Return the array to upload for `gather_batch`: the rows, or only their indices if the rows are resident."""
        if self._resident is not None:
            return indices
        future = self._prefetched.get(indices.tobytes())
        return future.result() if future else self._read_rows(indices)

    def gather_batch(self, prepared: Tensor) -> Tensor:
        """Return the rows on the device. `prepared` is the uploaded result of `prepare_batch`."""
        return prepared if self._resident is None else self._resident[prepared]

    def iter_batches(self, batch_size: int, indices: NDArray[np.int64] | None = None) -> Iterator[Tensor]:
        indices = np.arange(len(self)) if indices is None else indices
        batches = np.split(indices, range(batch_size, len(indices), batch_size))
        for batch_index, batch_indices in enumerate(batches):
            batch = self.gather_batch(upload_array(self.prepare_batch(batch_indices), self._device))
            if self.should_prefetch and batch_index + 1 < len(batches):
                self.prefetch_rows(batches[batch_index + 1])
            yield batch

    def _read_rows(self, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        return self._array[self._rows[indices]]

    def _upload_all(self) -> Tensor | None:
        """Return all rows on the GPU, or None if there is no GPU or they do not fit."""
        row_bytes = self._array[0].nbytes
        if self._device.type != "cuda" or len(self) * row_bytes >= MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info()[0]:
            return None
        dtype, chunk_rows = torch.from_numpy(self._read_rows(slice(1))).dtype, max(1, UPLOAD_CHUNK_BYTES // row_bytes)
        # All runs read the tensor, so it is allocated on the default stream. Each copy blocks, so any stream may
        # read the result.
        with torch.cuda.stream(torch.cuda.default_stream()):
            resident = torch.empty((len(self), *self.row_shape), dtype=dtype, device=self._device)
            for start in range(0, len(self), chunk_rows):
                resident[start : start + chunk_rows] = torch.from_numpy(
                    self._read_rows(slice(start, start + chunk_rows))
                )
        return resident
