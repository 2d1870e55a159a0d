"""The in-memory stream that collects a run's output until the worker's next report."""

import io
import threading
from typing import Any

MAX_BUFFER_BYTES = 2**18
STDERR_DESCRIPTOR = 2


class LogBuffer(io.BufferedIOBase):
    """A thread-safe binary stream that retains the last MAX_BUFFER_BYTES that were written since `pop_text`."""

    name = "<log>"

    def __init__(self) -> None:
        self._content = bytearray()
        self._omitted_byte_count = 0
        self._lock = threading.RLock()  # a finalizer or a signal handler may print during a write

    @property
    def has_text(self) -> bool:
        return bool(self._content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Return the process's stderr, for code that passes `sys.stdout` to a subprocess or to `faulthandler`."""
        return STDERR_DESCRIPTOR

    def write(self, content: Any) -> int:
        with self._lock:
            self._content += content
            if (excess := len(self._content) - MAX_BUFFER_BYTES) > 0:
                del self._content[:excess]
                self._omitted_byte_count += excess
        return len(content)

    def pop_text(self) -> str:
        with self._lock:
            content, self._content = self._content, bytearray()
            omitted_byte_count, self._omitted_byte_count = self._omitted_byte_count, 0
        prefix = f"\n[{omitted_byte_count:,} bytes of output are omitted]\n" if omitted_byte_count else ""
        return prefix + content.decode(errors="replace")
