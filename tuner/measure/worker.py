"""One measuring process, replaced whenever it fails."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.results import Device, TrialStatus
from moetune.tuner.measure.process import START_TIMEOUT_S, Child, ChildFailed

START_UP = "start-up"
STARTS = 3
# A new process repeats imports and set-up, and may take this many times as long over them.
SET_UP_ALLOWANCE = 3


class WorkerLost(MoetuneError):
    """The worker was stopped, or its machine is gone. Its work can go to another."""


class Ledger:
    """Seconds by activity. A nested activity's time counts for it alone."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._activities: list[str] = []

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        self._activities.append(activity)
        start = time.perf_counter()
        try:
            yield
        finally:
            spent = time.perf_counter() - start
            self._seconds[self._activities.pop()] += spent
            if self._activities:
                self._seconds[self._activities[-1]] -= spent

    def settle(self) -> dict[str, float]:
        """What has been spent since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)


class Worker:
    """One thread calls it; any thread may close it."""

    def __init__(self, environment: Mapping[str, str], ledger: Ledger) -> None:
        self._environment = environment
        self._ledger = ledger
        self._state = threading.Lock()
        self._child: Child | None = None
        self._closed = False
        self._runner: tuple[str, Settings] | None = None
        self._device: Device | None = None
        self._slowest_s: dict[str, float] = {}
        self._answered: set[str] = set()
        self.last_call_s = 0.0

    def load(self, backend: str, settings: Settings) -> Device:
        """Change to a new runner, in the same process if it lives. Raises BackendUnavailable."""
        self._runner = (backend, settings)
        self._device = None
        self._device = self._start()
        return self._device

    def ready(self) -> Child:
        """The process, started anew if the last one has failed."""
        if (self._child is None or self._child.killed) and self._start() != self._device:
            self.retire()
            raise WorkerLost("its device or software changed while it was measuring")
        assert self._child is not None
        return self._child

    def call(self, name: str, *arguments: Any, timeout_s: float = START_TIMEOUT_S) -> Any:
        """A call of the runner. Raises ChildFailed only if it fails in a fresh process too."""
        try:
            return self._call_once(name, arguments, timeout_s)
        except ChildFailed:
            pass
        try:
            return self._call_once(name, arguments, timeout_s)
        except ChildFailed:
            self._require_open()
            raise

    def retire(self) -> None:
        """End the process. The next call starts another."""
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        with self._state:
            self._closed = True
        self.retire()

    def _call_once(self, name: str, arguments: tuple[Any, ...], timeout_s: float) -> Any:
        child, start = self.ready(), time.perf_counter()
        if name not in self._answered:
            timeout_s += SET_UP_ALLOWANCE * sum(self._slowest_s.values())
        result = child.call(name, *arguments, timeout_s=timeout_s)
        self.last_call_s = time.perf_counter() - start
        self._answered.add(name)
        if name != "compile":  # What it builds stays on disk.
            self._slowest_s[name] = max(self._slowest_s.get(name, 0), self.last_call_s)
        return result

    def _start(self) -> Device:
        assert self._runner is not None
        self._answered.clear()
        for _ in range(STARTS):
            try:
                with self._ledger.spending(START_UP):
                    child = self._living_child()
                    child.call("load", *self._runner)
                    # An engine may have to build something before it can say.
                    patience_s = max(START_TIMEOUT_S, dialect(self._runner[0]).compile_timeout_s)
                    return child.call("device", timeout_s=patience_s)
            except ChildFailed as error:
                failure = error
            except BackendUnavailable as error:
                if self._device is None:
                    raise
                self.retire()
                raise WorkerLost(f"its worker no longer starts: {error}") from error
            if failure.raised or failure.outcome.status is TrialStatus.TIMEOUT:
                break
        self._require_open()
        error_type = BackendUnavailable if self._device is None else WorkerLost
        raise error_type(f"its worker does not start: {failure}")

    def _living_child(self) -> Child:
        with self._state:
            self._require_open()
            if self._child is None or self._child.killed:
                try:
                    self._child = Child.spawn(self._environment)
                except OSError as error:
                    raise WorkerLost(f"no process can be started: {error}") from error
            return self._child

    def _require_open(self) -> None:
        if self._closed:
            raise WorkerLost("it was stopped")
