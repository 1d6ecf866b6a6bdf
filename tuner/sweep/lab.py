"""Runs one job: measures for the search on a station, and stores what comes of it."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from moetune.db import Database, ShapeState, StorageError, Target, Trial
from moetune.kernels.backends import dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Decision, Outcome, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.station import Station
from moetune.tuner.measure.worker import Ledger, WorkerLost
from moetune.tuner.pools import Pool
from moetune.tuner.search.protocol import Proposal, ShapeTask
from moetune.tuner.sweep.backlog import Job
from moetune.tuner.sweep.hints import Hints
from moetune.tuner.sweep.options import Notice, Options

# Each crash or hang costs two workers. This many alike, with no success, are the shape's fault.
HOPELESS_FAILURES = 4
REASONS_SHOWN = 3
FATAL = (TrialStatus.CRASHED, TrialStatus.TIMEOUT)
AT_THE_STATION = "measuring"  # which the station breaks down itself
NOT_TRIED = Outcome(TrialStatus.INVALID, reason="not tried")


@dataclass(frozen=True)
class Assignment:
    """What all the jobs of one sweep on one target share. `states` follows the database."""

    database: Database
    sweep_id: int
    target: Target
    options: Options
    states: dict[Shape, ShapeState]
    hints: Hints
    notice: Notice
    stopping: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Record:
    """What is known of one shape, from this sweep and from those that it reuses."""

    outcomes: dict[Candidate, Outcome] = field(default_factory=dict)
    trial_ids: dict[Candidate, int] = field(default_factory=dict)
    compile_keys: dict[Candidate, tuple[str, ...]] = field(default_factory=dict)
    incumbents: tuple[Candidate | None, ...] = ()
    confirmed_errors: dict[Candidate, float | None] = field(default_factory=dict)
    fatal_reasons: Counter[str] = field(default_factory=Counter)
    has_passed: bool = False
    awaits_patched: bool = False
    decisions: list[Decision] = field(default_factory=list)

    def note(self, candidate: Candidate, trial_id: int, outcome: Outcome) -> None:
        self.outcomes[candidate], self.trial_ids[candidate] = outcome, trial_id
        self.has_passed |= outcome.ok

    def why_no_winner(self) -> str:
        failures = Counter(
            f"{outcome.status.value}: {outcome.reason}"
            for outcome in self.outcomes.values()
            if not outcome.ok
        )
        reasons = [f"{count} {reason}" for reason, count in failures.most_common(REASONS_SHOWN)]
        return "; ".join([f"none of {len(self.outcomes)} candidates passed", *reasons])


class StationLab:
    """The search's Lab. Raises WorkerLost once the station is gone or the sweep is stopping."""

    def __init__(self, assignment: Assignment, station: Station, deadline: float) -> None:
        self._work = assignment
        self._station = station
        self._deadline = deadline
        self._records: dict[Shape, _Record] = {}
        self._ledger = Ledger()
        self.seconds: Counter[str] = Counter()
        self.new_trials = 0

    def tune(self, job: Job, pool: Pool) -> None:
        """Leaves each shape of the job done or failed."""
        work = self._work
        if any(work.states[shape] is ShapeState.DONE for shape in job):
            self._deadline = 0  # It was interrupted in the finals, so the budget is spent.
        with self._failing(job):
            if dialect(work.target.backend).needs_gpu:  # Planning may have found it in use.
                for shape, shortage in self._station.shortages(self._pending(job)).items():
                    self._fail(shape, shortage)
            self._keep_layer_notes(job[0])
            hints, tasks = work.hints.near(job), []
            for shape in self._pending(job):
                with self._failing([shape]):
                    tasks.append(self._task(shape, hints[shape]))
            tasks = _charged(tasks, work.options.budget)
            with self._ledger.spending("search"):
                pool.tune_layer(tasks, self, budget=work.options.budget, seed=work.options.seed)
        for shape in self._pending(job):
            if self._records[shape].decisions:
                self._store_decisions(shape)
            else:
                self._fail(shape, self._records[shape].why_no_winner())
        self._settle()

    def compile_ahead(self, proposals: Sequence[Proposal]) -> None:
        with self._measuring():
            self._station.compile_ahead(proposals)

    def try_out(self, proposals: Sequence[Proposal]) -> list[Outcome]:
        waiting = list({(each.shape, each.candidate): each for each in proposals}.values())
        while waiting := [proposal for proposal in waiting if self._is_worth_trying(proposal)]:
            with self._measuring():
                index, outcome = self._station.try_first(waiting)
            self._store(waiting.pop(index), outcome)
        self._settle()
        return [self._records[p.shape].outcomes.get(p.candidate, NOT_TRIED) for p in proposals]

    def retime(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[Outcome]:
        with self._measuring():
            outcomes = self._station.retime([self._again(shape, c) for c in candidates], rounds)
        timings = {}
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            if outcome.ok:
                if trial_id := self._records[shape].trial_ids[candidate]:
                    timings[trial_id] = outcome.timings
            else:
                self._overturn(shape, candidate, outcome)
        with self._storing():
            self._work.database.trials.add_retimings(timings)
        return outcomes

    def confirm(self, shape: Shape, candidate: Candidate) -> bool:
        with self._measuring():
            outcome = self._station.confirm(self._again(shape, candidate))
        if outcome.ok:
            self._records[shape].confirmed_errors[candidate] = outcome.error
        else:
            self._overturn(shape, candidate, outcome)
        return outcome.ok

    def decide(self, decision: Decision) -> None:
        record = self._records[decision.shape]
        record.decisions.append(decision)
        if decision.patched or not record.awaits_patched:
            self._store_decisions(decision.shape)

    def out_of_time(self) -> bool:
        self._require_running()
        return time.monotonic() >= self._deadline

    def _pending(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shape for shape in shapes if self._work.states[shape] is ShapeState.PENDING]

    def _keep_layer_notes(self, shape: Shape) -> None:
        if (notes := self._station.layer_notes(shape.layer())) is not None:
            with self._storing():
                self._work.database.sweeps.keep_layer_notes(self._work.target, shape, notes)

    def _task(self, shape: Shape, hints: tuple[Candidate, ...]) -> ShapeTask:
        work = self._work
        space = self._station.space(shape)
        requested = work.options.requested.get(shape, ())
        record = self._records[shape] = _Record(
            incumbents=(space.default, space.shipped, *requested),
            awaits_patched=not all(group.stock for group in space.groups),
        )
        stored = work.database.trials.of_shape(work.target, shape)
        own = [trial for trial in stored if trial.sweep_id == work.sweep_id]
        earlier = [trial for trial in stored if trial.sweep_id != work.sweep_id]
        for trial in own if work.options.fresh else [*_reusable(earlier, record.incumbents), *own]:
            record.note(trial.candidate, trial.id * (trial in own), trial.outcome)
        spent = {trial.candidate: trial.outcome for trial in own}
        reused = {key: outcome for key, outcome in record.outcomes.items() if key not in spent}
        return ShapeTask(shape, space, spent, reused, requested, hints)

    def _again(self, shape: Shape, candidate: Candidate) -> Proposal:
        """With the keys under which it was compiled, so that it is not compiled again."""
        return Proposal(shape, candidate, self._records[shape].compile_keys.get(candidate, ()))

    def _is_worth_trying(self, proposal: Proposal) -> bool:
        record = self._records[proposal.shape]
        if proposal.candidate in record.outcomes:
            return False
        if proposal.candidate in record.incumbents:
            return True
        if record.has_passed:
            return time.monotonic() < self._deadline
        return max(record.fatal_reasons.values(), default=0) < HOPELESS_FAILURES

    def _store(self, proposal: Proposal, outcome: Outcome) -> None:
        work, shape, candidate = self._work, proposal.shape, proposal.candidate
        with self._storing():
            trial_id = work.database.trials.add(
                work.sweep_id, work.target, shape, candidate, outcome
            )
        self.new_trials += 1
        self._records[shape].note(candidate, trial_id, outcome)
        self._records[shape].compile_keys[candidate] = proposal.compile_keys
        if outcome.status in FATAL:
            self._records[shape].fatal_reasons[outcome.reason] += 1
            work.notice(f"{outcome.status.value}: {candidate} on {shape}: {outcome.reason}")

    def _store_decisions(self, shape: Shape) -> None:
        work, record = self._work, self._records[shape]
        errors = {each: record.confirmed_errors.get(each.candidate) for each in record.decisions}
        with self._storing():
            work.database.winners.add_together(work.sweep_id, work.target, errors)
        work.states[shape] = ShapeState.DONE
        work.hints.add(shape, record.decisions[0].candidate)

    def _overturn(self, shape: Shape, candidate: Candidate, failure: Outcome) -> None:
        record = self._records[shape]
        with self._storing():
            work = self._work
            work.database.trials.add(work.sweep_id, work.target, shape, candidate, failure)
        record.outcomes[candidate] = failure

    def _fail(self, shape: Shape, reason: str) -> None:
        with self._storing():
            self._work.database.sweeps.fail_shape(self._work.sweep_id, shape, reason)
        self._work.states[shape] = ShapeState.FAILED

    def _settle(self) -> None:
        """Collect the seconds and the warnings that the station has gathered."""
        seconds, warnings = self._station.report()
        own = self._ledger.settle()
        own.pop(AT_THE_STATION, None)
        self.seconds.update(seconds)
        self.seconds.update(own)
        for warning in warnings:
            self._work.notice(f"warning: {warning}")

    @contextmanager
    def _failing(self, shapes: Sequence[Shape]) -> Iterator[None]:
        """What a backend refuses fails these shapes, and the sweep goes on."""
        try:
            yield
        except (WorkerLost, StorageError):
            raise
        except MoetuneError as error:
            for shape in self._pending(shapes):
                self._fail(shape, str(error))

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        self._require_running()
        with self._ledger.spending(AT_THE_STATION):
            yield

    @contextmanager
    def _storing(self) -> Iterator[None]:
        self._require_running()
        with self._ledger.spending("storing"):
            yield

    def _require_running(self) -> None:
        if self._work.stopping.is_set():
            raise WorkerLost("the sweep was stopped")


def _reusable(trials: Sequence[Trial], incumbents: Sequence[Candidate | None]) -> list[Trial]:
    """Less the failures that suggest a broken machine, which may have been mended since."""
    if not any(trial.outcome.ok for trial in trials):
        return []
    return [trial for trial in trials if trial.outcome.ok or trial.candidate not in incumbents]


def _charged(tasks: Sequence[ShapeTask], budget: int | None) -> list[ShapeTask]:
    """Counts earlier sweeps' trials as spent, so that a repeated sweep only holds its finals.

    They use up the budget of their own shapes at most, and none of a new token count's.
    """
    owed = (budget or 0) * sum(bool(task.reused) for task in tasks)
    charged = []
    for task in tasks:
        earlier = list(task.reused.items())
        counted, free = dict(earlier[:owed]), dict(earlier[owed:])
        owed -= len(counted)
        charged.append(replace(task, spent={**counted, **task.spent}, reused=free))
    return charged
