"""Measures candidates on one device, and decides which one caused a failure."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from moetune.kernels.backends.protocol import Runner
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate, MoetuneError, WrongResult
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.compile_pool import CompilePools, outcome_of
from moetune.tuner.measure.rpc_client import ProcessFailed
from moetune.tuner.measure.worker import Gpu, Worker, WorkerLost
from moetune.tuner.search.protocol import Proposal

TIMINGS = 3
# A call may take this many times the slowest good call so far before it counts as hung.
SLOWNESS_ALLOWED = 10
# Until a shape has had a good call, nothing says how long its weights and reference take.
FIRST_CALL_ALLOWANCE = 20
# An engine keeps every kernel that it has loaded, and only the end of a process frees them.
TRIALS_PER_PROCESS = 1000
# Where nothing has passed on a layer, this many wrong results are repeated in a fresh worker.
UNCONTROLLED_REPEATS = 2

_P = ParamSpec("_P")
_R = TypeVar("_R")


class DeviceSession(Worker):
    """Checks and times candidates on one device, in a worker that it replaces when it fails.

    Whatever fails is repeated once in a fresh worker, and only a second failure counts. If the
    repeat passes, the first worker was corrupt: each candidate that ran just before is then run
    alone, to find the culprit.

    It takes and returns plain values, so that a Ray actor can wrap it. One thread calls it. Any
    thread may close it, after which calls raise WorkerLost.
    """

    def __init__(self, gpu: Gpu, compile_pools: CompilePools) -> None:
        super().__init__(gpu, compile_pools)
        self._slowest_s = 0.0
        self._has_run: set[Shape] = set()
        self._built_on_device: set[tuple[Shape, Candidate]] = set()
        self._peer: Candidate | None = None
        self._last_good: dict[Hashable, Proposal] = {}
        self._uncontrolled = self._trials = 0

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
        """Time the candidates in interleaved rounds, so that drift affects them all alike.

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

    def _trial(self, proposal: Proposal) -> Outcome:
        with self._ledger.spending("checking"):
            error = self._check(proposal)
        self._last_good[self._layer_of(proposal)] = proposal
        with self._ledger.spending("timing"):
            timings, bar = self._time(proposal, 1), proposal.give_up_above_us
            if bar is None or timings[0].us <= bar:
                timings += self._time(proposal, TIMINGS - 1)
        return Outcome(TrialStatus.OK, tuple(timings), error)

    def _timing(self, proposal: Proposal) -> Outcome:
        return Outcome(TrialStatus.OK, tuple(self._time(proposal, 1)))

    def _confirmation(self, control: Proposal | None, proposal: Proposal) -> Outcome:
        """A thorough check, a timing, and then checks that the worker was not corrupted."""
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
        """Run `steps`. After a failure, repeat them in a fresh worker, and seek the culprit."""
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
        """Run `steps` once. With `alone`, in a fresh worker that is ended if they fail."""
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
                if self._last_good.get(self._layer_of(proposal)) == proposal:
                    del self._last_good[self._layer_of(proposal)]
            return outcome_of(failure)

    def _is_sound(self, failed: Proposal, suspects: Sequence[Proposal]) -> bool:
        """Whether the worker's data is intact, as the layer's last good candidate shows."""
        if control := self._last_good.get(self._layer_of(failed)):
            try:
                self._check(control)
            except (ProcessFailed, InvalidCandidate, WrongResult):
                return False
            return True
        self._uncontrolled += bool(suspects)
        return not suspects or self._uncontrolled > UNCONTROLLED_REPEATS

    def _layer_of(self, proposal: Proposal) -> Hashable:
        return self._dialect.name, self._device, proposal.shape.layer()

    def _check(self, proposal: Proposal, *, thorough: bool = False) -> float | None:
        # A thorough check has a token count of its own, which may need other machine code.
        limit_s = self._prepare(proposal, may_compile=thorough and bool(self._dialect.compiles))
        error = self._launch(limit_s, proposal, Runner.check, thorough=thorough)
        self._ran_last = {proposal: None}
        return error

    def _time(self, proposal: Proposal, count: int) -> list[Timing]:
        return self._launch(self._prepare(proposal), proposal, Runner.time, count)

    def _prepare(self, proposal: Proposal, *, may_compile: bool = False) -> float:
        """Compile what must be compiled on the device, and return the next call's time-out."""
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
        if candidate != self._peer:  # Its first call loads and builds it.
            self._slowest_s = max(self._slowest_s, time.perf_counter() - start)
        self._has_run.add(shape)
        return result
