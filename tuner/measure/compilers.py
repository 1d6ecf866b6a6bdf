"""The processes that compile ahead of the workers."""

import itertools
import json
import os
import queue
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.errors import InvalidCandidate, MoetuneError
from moetune.kernels.results import Device, Outcome, TrialStatus
from moetune.tuner.measure.process import Child, ChildFailed
from moetune.tuner.search.protocol import Proposal

MOST_COMPILERS = 64
# A compiler keeps every kernel that it has built, and a new one costs only a fork.
COMPILES_PER_PROCESS = 200
# Neither a thread pool nor a GPU context survives a fork, and a compiler needs neither.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}


@dataclass(frozen=True)
class Compiled:
    """With a `failure`, the candidate is to blame. With an `excuse`, the compilers are."""

    failure: Outcome | None = None
    excuse: str = ""


@dataclass
class _Job:
    device: Device
    proposal: Proposal
    result: Future[Compiled] = field(default_factory=Future)
    urgent: bool = False
    started: bool = False

    @cached_property
    def kernels(self) -> frozenset[Hashable]:
        layer = self.proposal.shape.layer()
        names = self.proposal.compile_keys or [(self.proposal.shape, self.proposal.candidate)]
        return frozenset((self.device, layer, *named) for named in enumerate(names))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


class Compilers:
    """Up to `size` processes for one backend, forked from one that has imported its runner."""

    def __init__(self, backend: str, settings: Settings, size: int) -> None:
        self._runner = (backend, settings)
        self._timeout_s = dialect(backend).compile_timeout_s
        self._size = size
        self._state = threading.Lock()
        self._jobs: dict[frozenset[Hashable], _Job] = {}
        self._built: set[Hashable] = set()
        self._waiting: queue.PriorityQueue[tuple[bool, int, _Job | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._children: set[Child] = set()
        self._closed = False
        self._forking = threading.Lock()
        self._template: Child | None = None
        for _ in range(size):
            threading.Thread(target=self._work, name="compiler", daemon=True).start()
        threading.Thread(target=self._warm_up, name="compiler", daemon=True).start()

    def submit(self, device: Device, proposal: Proposal, *, urgent: bool) -> Future[Compiled]:
        """Proposals with the same compile keys share a job. Urgent ones go first."""
        new = _Job(device, proposal, urgent=urgent)
        with self._state:
            if self._closed or new.kernels <= self._built:
                new.result.set_result(Compiled())
                return new.result
            job = self._jobs.setdefault(new.kernels, new)
            if job is new or (urgent and not job.urgent):
                job.urgent = urgent
                self._waiting.put((not urgent, next(self._arrivals), job))
            return job.result

    def close(self) -> None:
        with self._state:
            self._closed = True
            children = list(self._children)
            for _ in range(self._size):
                self._waiting.put((True, next(self._arrivals), None))
        for child in children:
            child.kill()

    def _warm_up(self) -> None:
        with suppress(MoetuneError, OSError), self._forking:  # The first job will say why.
            self._loaded_template()

    def _work(self) -> None:
        compiler = _Seat()
        while job := self._waiting.get()[2]:
            with self._state:
                taken, job.started = job.started, True
                needless = self._closed or job.kernels <= self._built
            if taken:
                continue
            try:
                compiled = Compiled() if needless else self._compile(job, compiler)
            except Exception as error:
                compiled = Compiled(excuse=str(error))
            if compiled == Compiled():
                with self._state:
                    self._built |= job.kernels
                    del self._jobs[job.kernels]
            job.result.set_result(compiled)

    def _compile(self, job: _Job, seat: "_Seat") -> Compiled:
        arguments = (job.device, job.proposal.shape, job.proposal.candidate)
        for _ in range(2):
            child = self._occupant(seat)
            try:
                child.call("compile", *arguments, timeout_s=self._timeout_s)
                return Compiled()
            except InvalidCandidate as error:
                return Compiled(Outcome(TrialStatus.INVALID, reason=str(error)))
            except ChildFailed as error:
                failure = error
            if failure.raised:
                # More likely a compile that needs the device than a fault of the candidate.
                return Compiled(excuse=str(failure))
        return Compiled(Outcome(failure.outcome.status, reason=f"while compiling: {failure}"))

    def _occupant(self, seat: "_Seat") -> Child:
        if seat.child is not None and seat.compiles >= COMPILES_PER_PROCESS:
            seat.child.kill()
        if seat.child is None or seat.child.killed:
            with self._forking:
                try:
                    child = self._loaded_template().fork()
                except ChildFailed:
                    child = self._loaded_template().fork()
            seat.child, seat.compiles = self._adopt(child), 0
        seat.compiles += 1
        return seat.child

    def _loaded_template(self) -> Child:
        if self._closed:
            raise MoetuneError("the compilers have been stopped")
        if self._template is None or self._template.killed:
            self._template = self._adopt(Child.spawn(ENVIRONMENT))
            try:
                self._template.call("load", *self._runner)
                self._template.call("prepare_to_compile")
            except MoetuneError:
                self._template.kill()
                raise
        return self._template

    def _adopt(self, child: Child) -> Child:
        with self._state:
            self._children = {child, *(other for other in self._children if not other.killed)}
            if self._closed:
                child.kill()
        return child


@dataclass
class _Seat:
    """One thread's compiler process."""

    child: Child | None = None
    compiles: int = 0


class SharedCompilers:
    """Lets the workers of one machine share its cores, and each other's compiles."""

    def __init__(self, size: int) -> None:
        self._size = min(max(size, 1), MOST_COMPILERS)
        self._state = threading.Lock()
        self._open: dict[str, Compilers] = {}
        self._users: list[Compilers] = []

    def borrow(self, backend: str, settings: Settings) -> Compilers:
        key = json.dumps([backend, dict(settings)], sort_keys=True)
        with self._state:
            if key not in self._open:
                self._open[key] = Compilers(backend, settings, self._size)
            self._users.append(self._open[key])
            return self._open[key]

    def give_back(self, compilers: Compilers) -> None:
        with self._state:
            self._users.remove(compilers)
            if compilers in self._users:
                return
            self._open = {
                key: other for key, other in self._open.items() if other is not compilers
            }
        compilers.close()
