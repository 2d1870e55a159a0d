"""A pause of Python's cyclic garbage collector, for code that allocates many objects and retains them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Each full collection traverses the objects of all runs and figures, and frees almost none of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
