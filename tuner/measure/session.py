"""One device's worker process, with its GPU lock and the compile pool that feeds it."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Dialect, Runner, Settings
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import BackendUnavailable, InvalidCandidate, MoetuneError, WrongResult
from moetune.kernels.results import Device, Outcome, Timing, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.compile_pool import (
    NO_GPU,
    CompilePool,
    CompilePools,
    CompileResult,
    outcome_of,
)
from moetune.tuner.measure.gpu_lock import GpuLock
from moetune.tuner.measure.ledger import START_UP, Ledger
from moetune.tuner.measure.rpc_client import START_TIMEOUT_S, ProcessFailed, RpcClient
from moetune.tuner.measure.rpc_server import RpcServer
from moetune.tuner.search.protocol import Proposal

TIMINGS = 3
STARTS = 3
# A call may take this many times the slowest good call so far before it counts as hung.
SLOWNESS_ALLOWED = 10
# Until a shape has had a good call, nothing says how long its weights and reference take.
FIRST_CALL_ALLOWANCE = 20
# An engine keeps every kernel that it has loaded, and only the end of a process frees them.
TRIALS_PER_PROCESS = 1000
# Where nothing has passed on a layer, this many wrong results are repeated in a fresh worker.
UNCONTROLLED_REPEATS = 2
ANOTHER_SWEEP = "another sweep is timing on it"

_P = ParamSpec("_P")
_R = TypeVar("_R")


class WorkerLost(MoetuneError):
    """The worker was stopped, or its machine is gone. Its work can go to another."""


@dataclass(frozen=True)
class Gpu:
    """How a worker is shown its GPU. `place` names the GPU before any worker has seen it.

    `partition` tells apart GPUs that share a UUID.
    """

    environment: Mapping[str, str]
    place: str
    partition: str = ""


@dataclass
class Report:
    """What a session has gathered since its last report.

    `culprits` are candidates that had passed, and have since been found to corrupt the worker.
    """

    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    culprits: list[tuple[Proposal, Outcome]] = field(default_factory=list)


class DeviceSession:
    """Checks and times candidates on one device, in a worker that it replaces when it fails.

    Whatever fails is repeated once in a fresh worker, and only a second failure counts. If the
    repeat passes, the first worker was corrupt: each candidate that ran just before is then run
    alone, to find the culprit.

    It takes and returns plain values, so that a Ray actor can wrap it. One thread calls it. Any
    thread may close it, after which calls raise WorkerLost.
    """

    def __init__(self, gpu: Gpu, compile_pools: CompilePools) -> None:
        self._gpu, self._compile_pools = gpu, compile_pools
        self._gpu_lock = GpuLock(gpu.place)
        self._state = threading.Lock()
        self._closing: Future[CompileResult] = Future()
        self._ledger, self._report = Ledger(), Report()
        self._worker: RpcClient | None = None
        self._compile_pool: CompilePool | None = None
        self._dialect: Dialect
        self._settings: Settings = {}
        self._device: Device | None = None
        self._held: Sequence[Shape] = ()
        self._slowest_s = 0.0
        self._has_run: set[Shape] = set()
        self._built_on_device: set[tuple[Shape, Candidate]] = set()
        self._unbuilt: set[Candidate] = set()
        self._peer: Candidate | None = None
        self._last_good: dict[Shape, Proposal] = {}
        self._ran_last: dict[Proposal, None] = {}
        self._uncontrolled = self._trials = 0

    def timed_by_another(self) -> Device | None:
        """The GPU, without its software, if another sweep is timing on it. Starts nothing."""
        return self._gpu_lock.timed_by_another()

    def require_installed(self, backend: str, settings: Settings) -> None:
        """Raises BackendUnavailable unless the runner loads, in a process that sees no GPU."""
        process = RpcClient.spawn(NO_GPU)
        try:
            process.call(START_TIMEOUT_S, RpcServer.load, backend, settings)
        finally:
            process.kill()

    def load(
        self, backend: str, settings: Settings, upcoming: Sequence[Shape] = (), reuse: bool = False
    ) -> Device:
        """Turn to a backend, or `reuse` it if it is loaded. Raises BackendUnavailable.

        The first compiles for the `upcoming` shapes start while the worker imports its engine.
        """
        if reuse and self._device and (self._dialect.name, self._settings) == (backend, settings):
            return self._device
        self._dialect, self._settings, self._device = dialect(backend), settings, None
        self._held, self._last_good, self._ran_last = (), {}, {}
        in_pool = self._dialect.compiles_stages or not self._dialect.compiles_on_device
        self._use_compile_pool(self._dialect.compiles and in_pool)
        try:
            self._device = self._start(upcoming)
        except BaseException:
            self._use_compile_pool(False)
            raise
        return self._device

    def reserve(self) -> str | None:
        """Become the device's only timer until released, or say what there is to wait for."""
        if not self._dialect.needs_gpu:
            return None
        with self._state:
            self._require_open()
            assert self._device is not None
            name = (self._device.uuid or self._gpu.place) + self._gpu.partition
            return None if self._gpu_lock.try_acquire(name, self._device) else ANOTHER_SWEEP

    def release(self) -> None:
        """Let another sweep time on the device."""
        with self._state:
            self._gpu_lock.release()
        self._ran_last = {}

    def foreign_load(self) -> str | None:
        """What else is keeping the device busy, if anything is."""
        try:
            return self._ask(START_UP, RpcServer.foreign_load)
        except (WorkerLost, ProcessFailed):
            raise
        except MoetuneError as error:
            self._report.warnings.append(f"cannot tell whether the GPU is in use: {error}")
            return None

    def memory(self, shapes: Sequence[Shape]) -> tuple[int, list[int]]:
        """The bytes that are free now, or 0 if that is unknown, and what each shape needs."""
        free = self._ask(START_UP, Runner.device).memory_bytes
        return free, self._ask(START_UP, RpcServer.memory_needs, shapes)

    def hold(self, shapes: Sequence[Shape]) -> bool:
        """Whether calls may alternate between these shapes' layers at no cost."""
        holds = self._ask(START_UP, Runner.hold, shapes)
        self._held = shapes if holds else ()
        return holds

    def shipped_table(self) -> str | None:
        return self._ask(START_UP, Runner.shipped_table)

    def layer_notes(self, layer: Shape) -> str | None:
        return self._ask(START_UP, Runner.layer_notes, layer)

    def space(self, shape: Shape) -> Space:
        return self._ask("listing", Runner.space, shape)

    def compile_ahead(self, proposals: Sequence[Proposal], urgent: bool = True) -> None:
        for proposal in proposals:
            self._compile(proposal, urgent)

    def try_first(
        self, proposals: Sequence[Proposal], wait_s: float
    ) -> tuple[int, Outcome] | None:
        """The index and trial of the first proposal to compile. None if none does in `wait_s`."""
        index = self._first_compiled(proposals, wait_s)
        return None if index is None else (index, self.try_one(proposals[index]))

    def try_one(self, proposal: Proposal) -> Outcome:
        """Compile, check and time a candidate."""
        self._trials += 1
        if self._dialect.compiles and self._trials % TRIALS_PER_PROCESS == 0:
            self._retire()
        return self._await_compile(proposal) or self._measure(proposal, self._trial)

    def retime(
        self, proposals: Sequence[Proposal], rounds: int, peer: Candidate | None = None
    ) -> list[Outcome]:
        """One timing of each in every round, so that drift touches them all alike.

        The `peer` among them is the engine's own, so the runner builds it as it times it.
        """
        self._peer = peer
        self.compile_ahead([each for each in proposals if each.candidate != peer])
        outcomes = [
            (each.candidate != peer and self._await_compile(each)) or Outcome(TrialStatus.OK)
            for each in proposals
        ]
        with self._ledger.spending("re-timing"):
            for turn in range(rounds * len(proposals)):
                index = sum(divmod(turn, len(proposals))) % len(proposals)
                if (so_far := outcomes[index]).ok:
                    new = self._measure(proposals[index], self._timing)
                    timings = so_far.timings + new.timings
                    outcomes[index] = replace(new, timings=timings) if new.ok else new
        return outcomes

    def confirm(self, proposal: Proposal, control: Proposal | None = None) -> Outcome:
        """The checks that a winner must pass. A good `control` must still pass after it."""
        failure = self._await_compile(proposal)
        with self._ledger.spending("confirming"):
            return failure or self._measure(proposal, partial(self._confirmation, control))

    def report(self) -> Report:
        report, self._report = self._report, Report()
        report.seconds = self._ledger.settle()
        return report

    @property
    def closed(self) -> bool:
        return self._closing.done()

    def close(self) -> None:
        with self._state:
            if self.closed:
                return
            self._closing.set_result(CompileResult())
        self._retire()
        self._use_compile_pool(False)
        self.release()

    def _trial(self, proposal: Proposal) -> Outcome:
        with self._ledger.spending("checking"):
            error = self._check(proposal)
        self._last_good[proposal.shape.layer()] = proposal
        with self._ledger.spending("timing"):
            timings, bar = self._time(proposal, 1), proposal.give_up_above_us
            if bar is None or timings[0].us <= bar:
                timings += self._time(proposal, TIMINGS - 1)
        return Outcome(TrialStatus.OK, tuple(timings), error)

    def _timing(self, proposal: Proposal) -> Outcome:
        return Outcome(TrialStatus.OK, tuple(self._time(proposal, 1)))

    def _confirmation(self, control: Proposal | None, proposal: Proposal) -> Outcome:
        """A thorough check, a timing, and then a look for any harm that those have done."""
        error = self._check(proposal, thorough=True)
        self._time(proposal, TIMINGS)
        try:
            for after in filter(None, (proposal, control)):
                self._check(after)
        except (ProcessFailed, WrongResult) as harm:
            reason = f"it corrupts its worker: the next check fails with: {harm}"
            raise ProcessFailed(TrialStatus.CRASHED, reason) from harm
        return Outcome(TrialStatus.OK, error=error)

    def _measure(self, proposal: Proposal, steps: Callable[[Proposal], Outcome]) -> Outcome:
        """The retry rule for candidates."""
        cleared = (proposal.candidate, self._peer)
        suspects = [each for each in self._ran_last if each.candidate not in cleared]
        first = self._attempt(steps, proposal)
        if first.ok or first.status is TrialStatus.INVALID:
            return first
        if first.status is TrialStatus.WRONG and self._is_sound(proposal, suspects):
            return first
        second = self._attempt(steps, proposal, alone=True)
        if not second.ok:
            return second
        ran_last = ", ".join(str(each.candidate) for each in suspects) or "nothing else"
        incident = f"passed in a fresh worker, after {first.reason}; before that ran {ran_last}"
        self._report.warnings.append(f"{proposal.candidate} on {proposal.shape} {incident}")
        control = proposal if proposal in self._last_good.values() else None
        confirmation = partial(self._confirmation, control)
        for suspect in reversed(suspects):
            alone = partial(self._attempt, confirmation, suspect, alone=True)
            if not alone().ok and not (again := alone()).ok:
                self._report.culprits.append((suspect, again))
                break
        return replace(second, reason=incident)

    def _attempt(
        self, steps: Callable[[Proposal], Outcome], proposal: Proposal, *, alone: bool = False
    ) -> Outcome:
        """With `alone`, in a fresh worker that a failure does not outlive."""
        if alone:
            self._retire()
        try:
            return steps(proposal)
        except WorkerLost:
            raise
        except MoetuneError as failure:
            self._require_open()
            if alone:
                self._retire()
                if self._last_good.get(proposal.shape.layer()) == proposal:
                    del self._last_good[proposal.shape.layer()]
            return outcome_of(failure)

    def _is_sound(self, failed: Proposal, suspects: Sequence[Proposal]) -> bool:
        """Whether the worker's data is intact, as the layer's last good candidate shows."""
        if control := self._last_good.get(failed.shape.layer()):
            try:
                self._check(control)
            except (ProcessFailed, InvalidCandidate, WrongResult):
                return False
            return True
        self._uncontrolled += bool(suspects)
        return not suspects or self._uncontrolled > UNCONTROLLED_REPEATS

    def _check(self, proposal: Proposal, *, thorough: bool = False) -> float | None:
        # A thorough check has a token count of its own, which may need other machine code.
        limit_s = self._prepare(proposal, may_compile=thorough and self._dialect.compiles)
        error = self._launch(limit_s, proposal, Runner.check, thorough=thorough)
        self._ran_last = {proposal: None}
        return error

    def _time(self, proposal: Proposal, count: int) -> list[Timing]:
        return self._launch(self._prepare(proposal), proposal, Runner.time, count)

    def _prepare(self, proposal: Proposal, *, may_compile: bool = False) -> float:
        """Build what only the worker can, and give the next call's time-out: the one rule."""
        backend, shape, candidate = self._dialect, proposal.shape, proposal.candidate
        if candidate == self._peer or candidate in self._unbuilt:
            may_compile = True
        if backend.compiles_on_device and (shape, candidate) not in self._built_on_device:
            assert self._device is not None
            with self._ledger.spending("compiling"):
                worker = self._living_worker()
                worker.call(
                    backend.compile_timeout_s, Runner.compile, self._device, shape, candidate
                )
            self._built_on_device.add((shape, candidate))
        least_s = backend.run_timeout_s * (1 if shape in self._has_run else FIRST_CALL_ALLOWANCE)
        compile_s = backend.compile_timeout_s * may_compile
        return least_s + SLOWNESS_ALLOWED * self._slowest_s + compile_s

    def _launch(
        self,
        limit_s: float,
        proposal: Proposal,
        method: Callable[Concatenate[Any, Shape, Candidate, _P], _R],
        *arguments: _P.args,
        **keywords: _P.kwargs,
    ) -> _R:
        worker, start = self._living_worker(), time.perf_counter()
        self._ran_last[proposal] = None
        shape, candidate = proposal.shape, proposal.candidate
        result = worker.call(limit_s, method, shape, candidate, *arguments, **keywords)
        self._slowest_s = max(self._slowest_s, time.perf_counter() - start)
        self._has_run.add(shape)
        return result

    def _ask(
        self,
        activity: str,
        method: Callable[Concatenate[Any, _P], _R],
        *arguments: _P.args,
        **keywords: _P.kwargs,
    ) -> _R:
        """A call that launches no candidate, repeated in a fresh worker if its worker fails."""
        with self._ledger.spending(activity):
            try:
                return self._living_worker().call(START_TIMEOUT_S, method, *arguments, **keywords)
            except ProcessFailed:
                return self._living_worker().call(START_TIMEOUT_S, method, *arguments, **keywords)
            finally:
                self._require_open()

    def _compile(self, proposal: Proposal, urgent: bool = True) -> list[Future[CompileResult]]:
        pool, device = self._compile_pool, self._device
        return pool.submit(device, proposal, urgent=urgent) if pool and device else []

    def _await_compile(self, proposal: Proposal) -> Outcome | None:
        """The compile's failure, if it fails."""
        self._first_compiled([proposal], None)
        results = [job.result() for job in self._compile(proposal)]
        for error in filter(None, (result.compiler_error for result in results)):
            if not self._unbuilt:
                self._report.warnings.append(f"the worker had to compile for itself: {error}")
            self._unbuilt.add(proposal.candidate)
        return next((result.failure for result in results if result.failure), None)

    def _first_compiled(self, proposals: Sequence[Proposal], wait_s: float | None) -> int | None:
        """The index of the first proposal whose compiles have ended, within `wait_s` if given."""
        while True:
            self._require_open()
            running = [self._closing]
            for index, proposal in enumerate(proposals):
                if not (unfinished := [job for job in self._compile(proposal) if not job.done()]):
                    return index
                running += unfinished
            if wait_s == 0:
                return None
            self._living_worker()
            with self._ledger.spending("waiting for compiles"):
                wait(running, wait_s, FIRST_COMPLETED)
            wait_s = wait_s and 0

    def _use_compile_pool(self, wanted: bool) -> None:
        with self._state:
            former, self._compile_pool = self._compile_pool, None
            if wanted and not self.closed:
                self._compile_pool = self._compile_pools.borrow(self._dialect.name, self._settings)
        if former is not None:
            self._compile_pools.give_back(former)

    def _living_worker(self) -> RpcClient:
        if self._worker is None or self._worker.killed:
            self._ran_last = {}
            if self._start() != self._device:
                self._retire()
                raise WorkerLost("its device or software changed while it was measuring")
        assert self._worker is not None
        return self._worker

    def _start(self, upcoming: Sequence[Shape] = ()) -> Device:
        """Load the runner, in a new process unless the last one lives."""
        error_type = BackendUnavailable if self._device is None else WorkerLost
        for _ in range(STARTS):
            try:
                with self._ledger.spending(START_UP):
                    return self._load_runner(self._spawn(), upcoming)
            except ProcessFailed as error:
                failure = error
            except BackendUnavailable as error:
                if self._device is None:
                    raise
                self._retire()
                raise WorkerLost(f"its worker no longer starts: {error}") from error
            if failure.raised or failure.outcome.status is TrialStatus.TIMEOUT:
                break
        self._require_open()
        raise error_type(f"its worker does not start: {failure}")

    def _load_runner(self, worker: RpcClient, upcoming: Sequence[Shape]) -> Device:
        worker.call(START_TIMEOUT_S, RpcServer.load, self._dialect.name, self._settings)
        if upcoming and (pool := self._compile_pool):
            early = worker.call(START_TIMEOUT_S, Runner.early_compiles, upcoming)
            for hardware, shape, candidate in early:
                pool.submit(hardware, Proposal(shape, candidate), urgent=False)
        # An engine may have to build something before it can say.
        device = worker.call(max(START_TIMEOUT_S, self._dialect.compile_timeout_s), Runner.device)
        if self._held:
            worker.call(START_TIMEOUT_S, Runner.hold, self._held)
        if self._settings.get("deterministic"):  # Its trials and winners are a set apart.
            return replace(device, software=f"{device.software} deterministic=1")
        return device

    def _spawn(self) -> RpcClient:
        with self._state:
            self._require_open()
            if self._worker is None or self._worker.killed:
                try:
                    self._worker = RpcClient.spawn(self._gpu.environment)
                except OSError as error:
                    raise WorkerLost(f"no process can be started: {error}") from error
            return self._worker

    def _retire(self) -> None:
        """End the worker. The next call starts another."""
        if self._worker is not None:
            self._worker.kill()

    def _require_open(self) -> None:
        if self.closed:
            raise WorkerLost("it was stopped")
