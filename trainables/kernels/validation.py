"""The check that a fused kernel passes, for each input shape, before this process uses it."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

TOLERANCE = 0.01  # relative error; rounding an output to bfloat16 causes about 0.002

_valid_keys: set[Hashable] = set()
_failures: list[str] = []


def is_kernel_valid(key: Hashable, measure_error: Callable[[], float]) -> bool:
    """Return whether a kernel may run. `measure_error` compares it with PyTorch's operations, once for each `key`.

    The first failure disables all fused kernels in this process.
    """
    if not _failures and key not in _valid_keys:
        try:
            if not (relative_error := measure_error()) <= TOLERANCE:
                _failures.append(f"{key} has a relative error of {relative_error:.2g}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # importing Triton, the C compiler and ptxas raise unrelated types
            first_line = str(error).strip().partition("\n")[0]
            _failures.append(f"{type(error).__name__}: {first_line}")
        _valid_keys.add(key)
    return not _failures


def get_fallback_notice() -> str | None:
    """Return the message for the user if the fused kernels are disabled."""
    if not _failures:
        return None
    return (
        "The fused GPU kernels, which need Triton and a C compiler, are disabled, so the slower PyTorch layers run. "
        f"Cause: {_failures[0]}"
    )


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error among the pairs, for inputs of unit scale. NaN propagates."""
    errors = [
        # The second term of the divisor bounds the error of a tensor that is nearly zero.
        torch.dist(result.float(), reference.float()) / (reference.float().norm() + 0.01 * reference.numel() ** 0.5)
        for result, reference in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).detach().max())
