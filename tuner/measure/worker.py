"""A device's worker process, with its GPU lock and the compile pool that feeds it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Dialect, Runner, Settings
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.results import Device, Outcome, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.compile_pool import NO_GPU, CompilePool, CompilePools, CompileResult
from moetune.tuner.measure.gpu_lock import GpuLock
from moetune.tuner.measure.ledger import START_UP, Ledger
from moetune.tuner.measure.rpc_client import START_TIMEOUT_S, ProcessFailed, RpcClient
from moetune.tuner.measure.rpc_server import RpcServer
from moetune.tuner.search.protocol import Proposal

STARTS = 3
ANOTHER_SWEEP = "another sweep is timing on it"

_P = ParamSpec("_P")
_R = TypeVar("_R")


class WorkerLost(MoetuneError):
    """The worker was stopped, or its machine is gone. Its work can go to another."""


@dataclass(frozen=True)
class Gpu:
    """The environment that selects a GPU. `place` names it before its UUID is known.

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


class Worker:
    """Starts and restarts one GPU's worker process, and holds that GPU's lock.

    It also queries the process's runner. DeviceSession adds the calls that launch kernels.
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
        self._unbuilt: set[Candidate] = set()
        self._ran_last: dict[Proposal, None] = {}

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
        """Load a backend, or `reuse` it if it is loaded. Raises BackendUnavailable.

        The first compiles for the `upcoming` shapes start while the worker imports its engine.
        """
        if reuse and self._device and (self._dialect.name, self._settings) == (backend, settings):
            return self._device
        self._dialect, self._settings, self._device = dialect(backend), settings, None
        self._held, self._ran_last = (), {}
        in_pool = self._dialect.compiles == "by_stage" or not self._dialect.compiles_on_device
        self._use_compile_pool(bool(self._dialect.compiles) and in_pool)
        try:
            self._device = self._start(upcoming)
        except BaseException:
            self._use_compile_pool(False)
            raise
        return self._device

    def reserve(self) -> str | None:
        """Take the GPU's lock until `release`. Returns the reason if it is not free."""
        if not self._dialect.needs_gpu:
            return None
        with self._state:
            self._require_open()
            assert self._device is not None
            name = (self._device.uuid or self._gpu.place) + self._gpu.partition
            return None if self._gpu_lock.try_acquire(name, self._device) else ANOTHER_SWEEP

    def vacate(self) -> None:
        """End the worker and its compilers, so that their memory is free. The lock stays."""
        self._retire()
        self._use_compile_pool(False)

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
        return free, [self._ask(START_UP, Runner.memory_needed, shape) for shape in shapes]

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
        self.vacate()
        self.release()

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
