"""The parent's handle on a worker or a compiler: start it, call it with a time-out, kill it."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil

from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Outcome, TrialStatus
from moetune.tuner.measure.rpc_server import Reply, RpcServer

# Not multiprocessing's spawn, which would import the caller's main module again.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from moetune.tuner.measure.rpc_server import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
START_TIMEOUT_S = 600.0  # importing an engine from a cold network disk
LIVENESS_INTERVAL_S = 0.5
EXIT_PATIENCE_S = 2.0
LOG_TAIL_BYTES = 4096

_P = ParamSpec("_P")
_R = TypeVar("_R")


class ProcessFailed(MoetuneError):
    """A child died, hung, or raised what it should not have. It has been killed."""

    def __init__(self, status: TrialStatus, reason: str, raised: bool = False) -> None:
        super().__init__(status, reason, raised)
        self.raised = raised
        self.outcome = Outcome(status, reason=reason)

    def __str__(self) -> str:
        return self.outcome.reason


class RpcClient:
    """A child process that runs an RpcServer.

    It has a process group of its own, which ends on `kill` or when its owner dies. One thread
    calls it; any thread may kill it.
    """

    def __init__(self, start: Callable[[int, int, int], subprocess.Popen[bytes] | int]) -> None:
        """`start` takes the child's socket, lifeline and log, and gives a process or its id."""
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._killing = threading.Lock()
        log = 2 if os.environ.get("MOETUNE_DEBUG") else self._log.fileno()
        try:
            started = start(theirs.fileno(), watched, log)
        finally:
            theirs.close()
            os.close(watched)
        self._popen = None if isinstance(started, int) else started
        self.pid = started if isinstance(started, int) else started.pid
        self._process: psutil.Process | None = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self.pid)

    @classmethod
    def spawn(cls, environment: Mapping[str, str]) -> "RpcClient":
        """A new interpreter, with `environment` added to this one's."""
        return cls(
            lambda calls, lifeline, log: subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP, str(calls), str(lifeline), *map(str, sys.path)],
                env={**os.environ, **environment},
                cwd=_working_folder(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(calls, lifeline),
                start_new_session=True,
            )
        )

    def fork(self) -> "RpcClient":
        """A copy of this child, which need not repeat its imports."""
        call: tuple[str, Any, Any] = (RpcServer.fork.__name__, (), {})
        return RpcClient(lambda *descriptors: self._exchange(call, START_TIMEOUT_S, descriptors))

    def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Any, _P], _R],
        *arguments: _P.args,
        **keywords: _P.kwargs,
    ) -> _R:
        """Run a method of Runner or RpcServer. Raises its MoetuneError, or ProcessFailed."""
        return self._exchange((method.__name__, arguments, keywords), timeout_s)

    @property
    def killed(self) -> bool:
        return self._lifeline.closed

    def kill(self) -> None:
        with self._killing:
            if self.killed:
                return
            # A zombie counts as running: its id is still taken, so the group is still ours.
            if self._process is not None and self._process.is_running():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()
            if self._popen is not None:
                with suppress(subprocess.TimeoutExpired):
                    self._popen.wait(EXIT_PATIENCE_S)

    def __del__(self) -> None:
        # Not in `kill`: the calling thread may be reading them just then.
        for name in ("_socket", "_log", "_lifeline"):
            with suppress(AttributeError):
                getattr(self, name).close()

    def _exchange(
        self, call: tuple[str, Any, Any], timeout_s: float, descriptors: tuple[int, ...] = ()
    ) -> Any:
        try:
            self._log.truncate(0)
            self._connection.send(call)
            if descriptors:
                socket.send_fds(self._socket, [b"\0"], descriptors)
            self._await_reply(timeout_s)
            reply, value = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise ProcessFailed(TrialStatus.CRASHED, self._cause_of_death()) from None
        if reply is Reply.RAISED:
            raise value
        if reply is Reply.FAULTED:
            self.kill()
            raise ProcessFailed(TrialStatus.CRASHED, value, raised=True)
        return value

    def _await_reply(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._readable.poll(1000 * min(LIVENESS_INTERVAL_S, timeout_s)):
            # A process that the child forked may be holding the socket open.
            if self.killed or not self._alive():
                raise EOFError
            if time.monotonic() > deadline:
                self.kill()
                raise ProcessFailed(TrialStatus.TIMEOUT, f"no answer within {timeout_s:.0f} s")

    def _alive(self) -> bool:
        try:
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _cause_of_death(self) -> str:
        cause = "the process died"
        if self._popen is not None and (code := self._popen.returncode) is not None:
            cause += f" ({signal.strsignal(-code)})" if code < 0 else f" (exit status {code})"
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), LOG_TAIL_BYTES, max(size - LOG_TAIL_BYTES, 0))
        last_words = tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{cause}: {last_words}" if last_words else cause


def _working_folder() -> Path:
    """The working folder, or / if it was deleted: some libraries need one to be imported."""
    try:
        return Path.cwd()
    except OSError:
        return Path("/")
