"""All that measures on one device: its worker, its lock, and the compilers that feed it."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from moetune.kernels.backends import dialect
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.results import Device, Outcome, Timing, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.compilers import Compiled, Compilers, SharedCompilers
from moetune.tuner.measure.gpu_lock import GpuLock
from moetune.tuner.measure.process import ChildFailed
from moetune.tuner.measure.worker import START_UP, Ledger, Worker, WorkerLost
from moetune.tuner.search.protocol import Proposal

GIB = 2**30
FIRST_TIMINGS = 1
TIMINGS = 3
# A call may take this many times its shape's slowest good call before it counts as hung.
SLOWNESS_ALLOWED = 10
# Until a shape has had a good call, nothing says how long its weights and reference take.
FIRST_CALL_ALLOWANCE = 20
# An engine keeps every kernel that it has loaded, and only the end of a process frees them.
TRIALS_PER_PROCESS = 1000

_FAILURES = (ChildFailed, InvalidCandidate, WrongResult)


class Station:
    """Takes and returns plain values, so that a Ray actor can wrap it.

    One thread calls it. Any thread may close it, after which calls raise WorkerLost.
    """

    def __init__(self, environment: Mapping[str, str], compilers: SharedCompilers) -> None:
        self._environment = environment
        self._shared_compilers = compilers
        self._ledger = Ledger()
        self._worker = Worker(environment, self._ledger)
        self._state = threading.Lock()
        self._closing: Future[Compiled] = Future()
        self._compilers: Compilers | None = None
        self._gpu_lock: GpuLock | None = None
        self._loaded: tuple[str, Settings] | None = None
        self._dialect: Dialect
        self._device: Device
        self._slowest_s: dict[Shape, float] = {}
        self._witness: Proposal | None = None
        self._built_on_device: set[tuple[Shape, Candidate]] = set()
        self._trials = 0
        self._warnings: list[str] = []
        self._has_warned = False

    def load(self, backend: str, settings: Settings, reuse: bool = False) -> Device:
        """Turn to a backend, or `reuse` it if it is loaded. Raises BackendUnavailable."""
        if reuse and self._loaded == (backend, settings):
            return self._device
        self._dialect, self._loaded, self._witness = dialect(backend), None, None
        # The compilers import the engine while the worker does.
        ahead = self._dialect.compiles and not self._dialect.compiles_on_device
        self._use_compilers((backend, settings) if ahead else None)
        try:
            self._device = self._worker.load(backend, settings)
        except BaseException:
            self._use_compilers(None)
            raise
        self._loaded = (backend, settings)
        return self._device

    def reserve(self) -> str | None:
        """Become the device's only timer until released, or say what there is to wait for."""
        if not self._dialect.needs_gpu:
            return None
        with self._state:
            self._require_open()
            if self._gpu_lock is None:
                index = {**os.environ, **self._environment}.get("CUDA_VISIBLE_DEVICES", "0")
                self._gpu_lock = GpuLock(self._device.uuid or index)
            return None if self._gpu_lock.try_acquire() else "another sweep is timing on it"

    def release(self) -> None:
        """Let another sweep time on the device."""
        with self._state:
            if self._gpu_lock is not None:
                self._gpu_lock.release()

    def foreign_load(self) -> str | None:
        with self._ledger.spending(START_UP):
            return self._worker.call("foreign_load")

    def shortages(self, shapes: Sequence[Shape]) -> dict[Shape, str]:
        """The shapes that do not fit in the memory that is free now, found without allocating."""
        free = self._worker.call("device").memory_bytes
        room = f"{self._device.name} has {free / GIB:,.1f} GiB free"
        needs = zip(shapes, self._worker.call("memory_needed", shapes), strict=True)
        return {
            shape: f"needs {needed / GIB:,.1f} GiB of memory, and {room}"
            for shape, needed in needs
            if 0 < free < needed
        }

    def shipped_table(self) -> str | None:
        return self._worker.call("shipped_table")

    def layer_notes(self, layer: Shape) -> str | None:
        with self._ledger.spending(START_UP):
            return self._worker.call("layer_notes", layer)

    def space(self, shape: Shape) -> Space:
        with self._ledger.spending("listing"):
            return self._worker.call("space", shape)

    def compile_ahead(self, proposals: Sequence[Proposal]) -> None:
        for proposal in proposals:
            self._compile(proposal, urgent=False)

    def try_first(self, proposals: Sequence[Proposal]) -> tuple[int, Outcome]:
        """Check and time whichever proposal compiles first. Returns its index too."""
        index, compiled = self._first_compiled(proposals)
        return index, compiled.failure or self._try(proposals[index], compiled)

    def retime(self, proposals: Sequence[Proposal], rounds: int) -> list[Outcome]:
        """One timing of each in every round, so that drift touches them all alike."""
        self.compile_ahead(proposals)
        builds = [self._first_compiled([proposal])[1] for proposal in proposals]
        failures = [build.failure for build in builds]
        timings: list[list[Timing]] = [[] for _ in proposals]
        with self._ledger.spending("re-timing"):
            for first in range(rounds):
                for step in range(len(proposals)):
                    index = (first + step) % len(proposals)
                    if failures[index] is not None:
                        continue
                    try:
                        timings[index] += self._run("time", proposals[index], builds[index], 1)
                    except _FAILURES as error:
                        failures[index] = _outcome_of(error)
        return [
            failure or Outcome(TrialStatus.OK, tuple(taken))
            for failure, taken in zip(failures, timings, strict=True)
        ]

    def confirm(self, proposal: Proposal) -> Outcome:
        """The checks that a winner must pass."""
        _, compiled = self._first_compiled([proposal])
        try:
            with self._ledger.spending("confirming"):
                return compiled.failure or Outcome(
                    TrialStatus.OK, error=self._check("check_thoroughly", proposal, compiled)
                )
        except _FAILURES as error:
            return _outcome_of(error)

    def report(self) -> tuple[dict[str, float], list[str]]:
        """The seconds by activity, and the warnings, since the last report."""
        warnings, self._warnings = self._warnings, []
        return self._ledger.settle(), warnings

    @property
    def closed(self) -> bool:
        return self._closing.done()

    def close(self) -> None:
        with self._state:
            if self.closed:
                return
            self._closing.set_result(Compiled())
        self._worker.close()
        self._use_compilers(None)
        self.release()

    def _try(self, proposal: Proposal, compiled: Compiled) -> Outcome:
        self._trials += 1
        if self._dialect.compiles and self._trials % TRIALS_PER_PROCESS == 0:
            self._worker.retire()
        try:
            with self._ledger.spending("checking"):
                error = self._check("check", proposal, compiled)
            with self._ledger.spending("timing"):
                timings = self._run("time", proposal, compiled, FIRST_TIMINGS)
                bar = proposal.give_up_above_us
                if bar is None or min(timing.us for timing in timings) <= bar:
                    timings += self._run("time", proposal, compiled, TIMINGS - FIRST_TIMINGS)
        except _FAILURES as failure:
            return _outcome_of(failure)
        return Outcome(TrialStatus.OK, tuple(timings), error)

    def _check(self, check: str, proposal: Proposal, compiled: Compiled) -> float | None:
        try:
            error = self._run(check, proposal, compiled)
        except WrongResult:
            if self._worker_is_sound(proposal.shape):
                raise
            self._worker.retire()
            try:
                error = self._run(check, proposal, compiled)
            except WrongResult:
                self._worker.retire()  # It may be this candidate that does the damage.
                raise
        self._witness = proposal
        return error

    def _worker_is_sound(self, shape: Shape) -> bool:
        """Whether the last good candidate is still right, or a stray write has spoilt the data."""
        if self._witness is None or self._witness.shape.layer() != shape.layer():
            return True
        try:
            self._run("check", self._witness, Compiled())
        except _FAILURES:
            return False
        return True

    def _run(self, name: str, proposal: Proposal, compiled: Compiled, *more: Any) -> Any:
        shape, least = proposal.shape, self._dialect.run_timeout_s
        built = (shape, proposal.candidate) in self._built_on_device
        if self._dialect.compiles_on_device and not built:
            self._build_on_device(proposal)
        if shape in self._slowest_s:
            timeout_s = least + SLOWNESS_ALLOWED * self._slowest_s[shape]
        else:
            timeout_s = FIRST_CALL_ALLOWANCE * least
        # A thorough check has a token count of its own, which may need other machine code.
        if compiled.excuse or (name == "check_thoroughly" and self._dialect.compiles):
            timeout_s += self._dialect.compile_timeout_s
        result = self._worker.call(name, shape, proposal.candidate, *more, timeout_s=timeout_s)
        self._slowest_s[shape] = max(self._slowest_s.get(shape, 0), self._worker.last_call_s)
        return result

    def _build_on_device(self, proposal: Proposal) -> None:
        arguments = (self._device, proposal.shape, proposal.candidate)
        with self._ledger.spending("compiling"):
            self._worker.call("compile", *arguments, timeout_s=self._dialect.compile_timeout_s)
        self._built_on_device.add((proposal.shape, proposal.candidate))

    def _compile(self, proposal: Proposal, *, urgent: bool = True) -> Future[Compiled]:
        compilers = self._compilers
        if compilers is None:
            return _NOTHING_TO_COMPILE
        return compilers.submit(self._device, proposal, urgent=urgent)

    def _first_compiled(self, proposals: Sequence[Proposal]) -> tuple[int, Compiled]:
        jobs = []
        for proposal in proposals:
            jobs.append(self._compile(proposal))
            if jobs[-1].done():
                break
        else:
            self._worker.ready()
            with self._ledger.spending("waiting for compiles"):
                wait([*jobs, self._closing], return_when=FIRST_COMPLETED)
        self._require_open()
        index = next(index for index, job in enumerate(jobs) if job.done())
        compiled = jobs[index].result()
        if compiled.excuse and not self._has_warned:
            self._has_warned = True
            self._warnings.append(f"the worker had to compile for itself: {compiled.excuse}")
        return index, compiled

    def _use_compilers(self, runner: tuple[str, Settings] | None) -> None:
        with self._state:
            former = self._compilers
            wanted = runner is not None and not self.closed
            self._compilers = self._shared_compilers.borrow(*runner) if runner and wanted else None
        if former is not None:
            self._shared_compilers.give_back(former)

    def _require_open(self) -> None:
        if self.closed:
            raise WorkerLost("it was stopped")


_NOTHING_TO_COMPILE: Future[Compiled] = Future()
_NOTHING_TO_COMPILE.set_result(Compiled())


def _outcome_of(failure: Exception) -> Outcome:
    if isinstance(failure, ChildFailed):
        return failure.outcome
    status = TrialStatus.WRONG if isinstance(failure, WrongResult) else TrialStatus.INVALID
    return Outcome(status, reason=str(failure))
