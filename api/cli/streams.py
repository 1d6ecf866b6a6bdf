"""Standard streams that never raise, so that a closed pipe or a full disk costs no work."""

import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from moetune.kernels.errors import MoetuneError


class Outlet:
    """Stands in for stdout or stderr. It drops what cannot be written, and keeps the reason."""

    def __init__(self, stream: TextIO | None, descriptor: int) -> None:
        self.is_closed = stream is None
        self.error: OSError | None = None
        self._stream = stream or _null_stream(descriptor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._noting_errors():
            self._stream.write(text)
        return len(text)

    def write_bytes(self, pieces: Iterable[bytes]) -> None:
        """Stops making pieces once one cannot be written."""
        self.flush()
        with self._noting_errors():
            self._stream.buffer.writelines(pieces)
        self.flush()

    def flush(self) -> None:
        with self._noting_errors():
            self._stream.flush()

    def finish(self) -> None:
        """Python flushes again as it exits, and would complain of what is still buffered."""
        self.flush()
        if self.error:
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def safe_streams() -> Iterator[None]:
    """Replaces the standard streams while a command runs."""
    earlier = sys.stdin, sys.stdout, sys.stderr
    # A terminal may lack a label's characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdin = sys.stdin or _null_stream(0)
    outlets = Outlet(sys.stdout, 1), Outlet(sys.stderr, 2)
    sys.stdout, sys.stderr = outlets
    try:
        yield
    finally:
        for outlet in outlets:
            outlet.finish()
        sys.stdin, sys.stdout, sys.stderr = earlier


def print_bytes(pieces: Iterable[bytes]) -> None:
    """Write a file to stdout. Raises MoetuneError if there is none."""
    outlet = sys.stdout if isinstance(sys.stdout, Outlet) else Outlet(sys.stdout, 1)
    if outlet.is_closed:
        raise MoetuneError("stdout is closed; name a file with -o")
    outlet.write_bytes(pieces)
    require_printed()


def require_printed() -> None:
    """Raises MoetuneError if results were lost, unless their reader left, as `head` does."""
    sys.stdout.flush()
    if (error := getattr(sys.stdout, "error", None)) and error.errno != errno.EPIPE:
        raise MoetuneError(f"cannot write to stdout: {error.strerror}")


def _null_stream(descriptor: int) -> TextIO:
    """Opening takes the lowest free descriptor, so no later file can pass for a closed stream."""
    null = os.open(os.devnull, os.O_RDWR)
    os.set_inheritable(null, null == descriptor)
    return open(null, "r+", closefd=null != descriptor)
