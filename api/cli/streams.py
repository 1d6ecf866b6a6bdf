"""Standard streams that never raise, so that a closed pipe or a full disk costs no work."""

import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from moetune.kernels.errors import MoetuneError


class SafeStream:
    """Wraps stdout or stderr. It drops what cannot be written, and keeps the error."""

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
        """Write bytes, and stop at the first piece that cannot be written."""
        self.flush()
        with self._noting_errors():
            self._stream.buffer.writelines(pieces)
        self.flush()

    def flush(self) -> None:
        with self._noting_errors():
            self._stream.flush()

    def finish(self) -> None:
        """Flush, and point a failed stream at /dev/null, since Python flushes again at exit."""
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
    streams = SafeStream(sys.stdout, 1), SafeStream(sys.stderr, 2)
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        for stream in streams:
            stream.finish()
        sys.stdin, sys.stdout, sys.stderr = earlier


def print_bytes(pieces: Iterable[bytes]) -> None:
    """Write a file to stdout. Raises MoetuneError if there is none."""
    stream = sys.stdout if isinstance(sys.stdout, SafeStream) else SafeStream(sys.stdout, 1)
    if stream.is_closed:
        raise MoetuneError("stdout is closed; name a file with -o")
    stream.write_bytes(pieces)
    require_printed()


def require_printed() -> None:
    """Raises MoetuneError if results were lost, unless their reader left, as `head` does."""
    sys.stdout.flush()
    if (error := getattr(sys.stdout, "error", None)) and error.errno != errno.EPIPE:
        raise MoetuneError(f"cannot write to stdout: {error.strerror}")


def _null_stream(descriptor: int) -> TextIO:
    """/dev/null on the lowest free descriptor, so that no file takes a closed stream's."""
    null = os.open(os.devnull, os.O_RDWR)
    os.set_inheritable(null, null == descriptor)
    return open(null, "r+", closefd=null != descriptor)
