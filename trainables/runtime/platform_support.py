"""The operating systems on which studies train. Reading a study works on all of them."""

import platform

from trainables.errors import InputError


def check_training_is_supported() -> None:
    """Raise InputError on Windows, which lacks the POSIX signals with which a study is stopped."""
    if platform.system() == "Windows":
        raise InputError(
            "studies cannot be run on Windows; use WSL 2 or a Linux machine. "
            "`study status`, `study report` and `study export` work on Windows"
        )


def describe_platform_limits() -> str | None:
    """Return a notice to print before training, or None on a fully supported platform."""
    if platform.system() == "Darwin":
        return "On macOS, runs train on the CPU: Apple's GPU (MPS) is not used. Training is tested only on Linux."
    return None
