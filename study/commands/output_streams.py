"""Wraps the command's standard output and error, so that a study continues after their reader has closed them."""

import errno
import io
import platform
import sys
from typing import Any


class _DetachableFile(io.FileIO):
    """A file that discards writes after its pipe or terminal has closed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def protect_output_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr` with streams that tolerate a closed reader."""
    if platform.system() == "Windows":  # its console accepts Unicode only through the original streams
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        return
    # A batch job's locale may be unable to encode ± or →, and its log should receive each line immediately.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_DetachableFile(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        for stream in (sys.stdout, sys.stderr)
    )
