"""The processes that compile ahead of the workers."""

import itertools
import os
import queue
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Runner, Settings
from moetune.kernels.errors import BuildFailed, InvalidCandidate, MoetuneError, WrongResult
from moetune.kernels.results import Device, Outcome, TrialStatus
from moetune.tuner.measure.rpc_client import START_TIMEOUT_S, ProcessFailed, RpcClient
from moetune.tuner.measure.rpc_server import RpcServer
from moetune.tuner.search.protocol import Proposal

MOST_COMPILERS = 64
# A compiler keeps every kernel that it has built, and a new one costs only a fork.
COMPILES_PER_PROCESS = 200
# Neither a thread pool nor a GPU context survives a fork, and a compiler needs neither.
NO_GPU = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}


@dataclass(frozen=True)
class CompileResult:
    """The result of one compile.

    With a `failure`, the candidate cannot be tried. With a `compiler_error`, the pool could not
    compile it, and the worker has to.
    """

    failure: Outcome | None = None
    compiler_error: str = ""


@dataclass
class _Job:
    """One compile: a `stage` of a candidate, or all of it. `kernels` name what it builds."""

    device: Device
    proposal: Proposal
    stage: int | None
    kernels: frozenset[Hashable]
    urgent: bool
    result: Future[CompileResult] = field(default_factory=Future)
    started: bool = False


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def outcome_of(failure: MoetuneError) -> Outcome:
    """A call's error as a trial's outcome."""
    if isinstance(failure, ProcessFailed):
        return failure.outcome
    status = TrialStatus.WRONG if isinstance(failure, WrongResult) else TrialStatus.INVALID
    return Outcome(status, reason=str(failure), transient=isinstance(failure, BuildFailed))


class CompilePool:
    """Up to `size` compilers for one backend, forked from a template that has imported it."""

    def __init__(self, backend: str, settings: Settings, size: int) -> None:
        self.serves = backend, settings
        self._dialect, self._size = dialect(backend), size
        self._state = threading.Lock()
        self._jobs: dict[frozenset[Hashable], _Job] = {}
        self._built: set[Hashable] = set()
        self._waiting: queue.PriorityQueue[tuple[Any, ...]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._processes: set[RpcClient] = set()
        self._closed = False
        self._forking = threading.Lock()
        self._template: RpcClient | None = None
        for work in [self._warm_up, *[self._work] * size]:
            threading.Thread(target=work, name="compiler", daemon=True).start()

    def submit(
        self, device: Device, proposal: Proposal, *, urgent: bool
    ) -> list[Future[CompileResult]]:
        """Queue what a proposal still needs. Equal compile keys share a job; urgent ones lead."""
        shape = proposal.shape
        keys = proposal.compile_keys or [(shape.token, proposal.candidate)]
        # A single key stands for the kernels of both stages.
        first, second = ((device, shape.layer(), *k) for k in enumerate([keys[0], keys[-1]]))
        parts: dict[int | None, frozenset[Hashable]] = {None: frozenset([first, second])}
        if self._dialect.compiles == "by_stage":
            parts = {1: frozenset([first]), 2: frozenset([second])}
        with self._state:
            return [
                self._enqueue(_Job(device, proposal, stage, built, urgent))
                for stage, built in parts.items()
                if not (self._closed or built <= self._built)
            ]

    def close(self) -> None:
        with self._state:
            self._closed = True
            processes = list(self._processes)
            for _ in range(self._size):
                self._waiting.put((False, [], next(self._arrivals), None))
        for process in processes:
            process.kill()

    def _enqueue(self, new: _Job) -> Future[CompileResult]:
        job = self._jobs.setdefault(new.kernels, new)
        if job is new or (new.urgent and not job.urgent):
            job.urgent = new.urgent
            # The longest chain leads: the layer with most waves to go, then its largest tiles.
            length = job.proposal.waves_left, job.proposal.candidate.block_m
            self._waiting.put((not job.urgent, [-n for n in length], next(self._arrivals), job))
        return job.result

    def _warm_up(self) -> None:
        with suppress(MoetuneError, OSError), self._forking:  # The first job will say why.
            self._loaded_template()

    def _work(self) -> None:
        compiler = None
        for count in itertools.count(1):
            if (job := self._waiting.get()[-1]) is None:
                return
            with self._state:
                taken, job.started = job.started, True
                needless = self._closed or job.kernels <= self._built
            if taken:
                continue
            result = CompileResult()
            try:
                if not needless:
                    compiler, result = self._compile(job, compiler)
            except Exception as error:
                result = CompileResult(compiler_error=str(error))
            if result == CompileResult():
                with self._state:
                    self._built |= job.kernels
                    del self._jobs[job.kernels]
            job.result.set_result(result)
            if compiler and count % COMPILES_PER_PROCESS == 0:
                compiler.kill()

    def _compile(self, job: _Job, compiler: RpcClient | None) -> tuple[RpcClient, CompileResult]:
        """The result, and the compiler that gave it: a new one if `compiler` is dead or dies."""
        device, shape, candidate = job.device, job.proposal.shape, job.proposal.candidate
        limit_s = self._dialect.compile_timeout_s
        stage = [job.stage] if job.stage else []  # A backend's `compile` need not take one.
        for _ in range(2):
            process = compiler if compiler and not compiler.killed else self._fork()
            try:
                process.call(limit_s, Runner.compile, device, shape, candidate, *stage)
                return process, CompileResult()
            except InvalidCandidate as error:
                return process, CompileResult(outcome_of(error))
            except MoetuneError as error:
                # What it raised is more likely a need for the device than the candidate's fault.
                if not isinstance(error, ProcessFailed) or error.raised:
                    return process, CompileResult(compiler_error=str(error))
                failure = error
        reason = f"while compiling: {failure}"
        return process, CompileResult(Outcome(failure.outcome.status, (), None, reason, True))

    def _fork(self) -> RpcClient:
        with self._forking:
            try:
                return self._adopt(self._loaded_template().fork())
            except ProcessFailed:
                return self._adopt(self._loaded_template().fork())

    def _loaded_template(self) -> RpcClient:
        if self._closed:
            raise MoetuneError("the compilers have been stopped")
        if self._template is None or self._template.killed:
            self._template = template = self._adopt(RpcClient.spawn(NO_GPU))
            try:
                template.call(START_TIMEOUT_S, RpcServer.load, *self.serves)
                template.call(START_TIMEOUT_S, Runner.prepare_to_compile)
            except MoetuneError:
                template.kill()
                raise
        return self._template

    def _adopt(self, process: RpcClient) -> RpcClient:
        with self._state:
            self._processes = {process, *(each for each in self._processes if not each.killed)}
            if self._closed:
                process.kill()
        return process


class CompilePools:
    """One machine's compile pools, one for each backend in use, which all its workers share."""

    def __init__(self, cores: int) -> None:
        self._size = min(max(cores, 1), MOST_COMPILERS)
        self._state = threading.Lock()
        self._borrowed: list[CompilePool] = []  # A pool is listed once for each borrower.

    def borrow(self, backend: str, settings: Settings) -> CompilePool:
        with self._state:
            shared = (pool for pool in self._borrowed if pool.serves == (backend, settings))
            pool = next(shared, None) or CompilePool(backend, settings, self._size)
            self._borrowed.append(pool)
            return pool

    def give_back(self, pool: CompilePool) -> None:
        with self._state:
            self._borrowed.remove(pool)
            if pool in self._borrowed:
                return
        pool.close()
