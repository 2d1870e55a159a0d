"""Isolates the caller's torch settings from the API functions that train or predict in its process."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore the caller's torch thread count, cuDNN setting and global random state, which training changes."""
    import torch

    from trainables.training.run_context import preserve_global_state

    thread_count, cudnn_benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    try:
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        with preserve_global_state(), torch.random.fork_rng(devices):
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = cudnn_benchmark
