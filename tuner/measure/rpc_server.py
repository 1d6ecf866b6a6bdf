"""The main loop of a worker or a compiler: it holds a runner, and answers calls to it."""

import fcntl
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Runner, Settings
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.harness import garbage

# Compilers yield to the measuring process, whose launches must not be kept waiting.
FORK_NICENESS = 5


class Reply(Enum):
    RETURNED = auto()
    RAISED = auto()  # a MoetuneError, after which the process is still sound
    FAULTED = auto()  # anything else, after which it may not be


class RpcServer:
    """Answers an RpcClient, one call at a time: with its own methods, or else its runner's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._runner: Runner | None = None

    def load(self, backend: str, settings: Settings) -> None:
        if self._runner is not None:
            self._runner = None
            garbage.collect_all()  # Its weights leave the device before the next runner's arrive.
        try:
            with garbage.long_lived():
                self._runner = dialect(backend).runner(settings)
        except ImportError as error:
            missing = isinstance(error, ModuleNotFoundError)
            reason = f"{error.name} is not installed" if missing else str(error)
            raise BackendUnavailable(reason) from error

    def foreign_load(self) -> str | None:
        assert self._runner is not None
        try:
            return self._runner.foreign_load()
        except Exception as error:  # Vendors' management libraries fail in MIG and sandboxes.
            raise MoetuneError(f"{type(error).__name__}: {error}") from error

    def fork(self) -> int:
        """Start a copy of this process, with all that it has imported, and return its id."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Copies then leave no zombies.
        with socket.socket(fileno=os.dup(self._connection.fileno())) as parent:
            _, descriptors, _, _ = socket.recv_fds(parent, 1, 3)
        if pid := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            return pid
        try:
            calls, lifeline, log = descriptors
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            os.nice(FORK_NICENESS)
            os.dup2(log, 1)
            os.dup2(log, 2)
            _end_with_parent(lifeline)
            self._connection.close()
            self._connection = _open(calls)
            self.serve()
        finally:
            os._exit(1)

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                self._connection.send(self._answer(*self._connection.recv()))

    def _answer(
        self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Reply, Any]:
        try:
            method: Callable[..., Any] = getattr(self, name, None) or getattr(self._runner, name)
            return Reply.RETURNED, method(*arguments, **keywords)
        except MoetuneError as error:
            return Reply.RAISED, error
        except Exception as error:
            traceback.print_exc()
            frame = traceback.extract_tb(error.__traceback__)[-1]
            summary = str(error).strip().partition("\n")[0]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            return Reply.FAULTED, f"{type(error).__name__}: {summary} ({place})"


def main(calls: int, lifeline: int) -> None:
    _end_with_parent(lifeline)
    RpcServer(_open(calls)).serve()
    os._exit(0)


def _open(descriptor: int) -> Connection:
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def _end_with_parent(lifeline: int) -> None:
    """Kill this process group once the parent's end of the pipe closes, for whatever reason.

    PR_SET_PDEATHSIG would not do: it follows the parent's thread, and spares our children.
    """

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        # The kernel does the same, even while a hung extension keeps the thread from running.
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
