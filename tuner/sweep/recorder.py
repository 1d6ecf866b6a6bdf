"""Writes one sweep's trials and decisions on one target, and remembers them for its searches."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moetune.db import Database, Selection, Target, Trial
from moetune.kernels.backends import dialect
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.results import Decision, Device, Outcome, TrialStatus
from moetune.kernels.shapes import Shape, counted
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.search.protocol import ShapeTask
from moetune.tuner.sources import Notice
from moetune.tuner.sweep import history
from moetune.tuner.sweep.hints import Hints
from moetune.tuner.sweep.request import StoredRequest

# Each crash or hang costs two workers, so a shape with no success is given up after this many
# with the same reason.
HOPELESS_FAILURES = 4
REASONS_SHOWN = 3
BASELINES_NAMED = 5


@dataclass
class ShapeRecord:
    """What is known of one shape. `trial_ids` are this sweep's; other `outcomes` are reused.

    The `exempt` ones among those do not count against the budget.
    """

    outcomes: dict[Candidate, Outcome]
    trial_ids: dict[Candidate, int]
    errors: dict[Candidate, float | None] = field(default_factory=dict)
    fatal_reasons: Counter[str] = field(default_factory=Counter)
    best_us: float | None = None
    exempt: set[Candidate] = field(default_factory=set)

    @property
    def is_hopeless(self) -> bool:
        most = max(self.fatal_reasons.values(), default=0)
        return self.best_us is None and most >= HOPELESS_FAILURES

    def why_no_winner(self) -> str:
        failures = Counter(
            f"{outcome.status.value}: {outcome.reason}"
            for outcome in self.outcomes.values()
            if not outcome.ok
        )
        reasons = [f"{count} {reason}" for reason, count in failures.most_common(REASONS_SHOWN)]
        tried = counted(len(self.outcomes), "candidate")
        is_barred = any(outcome.ok for outcome in self.outcomes.values())
        return "; ".join([f"none of {tried} {'may win' if is_barred else 'passed'}", *reasons])


class Recorder:
    """The only writer of trials. Threads share it, each with shapes of its own.

    Once `stopping` is set it writes nothing more, and raises WorkerLost.
    """

    def __init__(
        self,
        database: Database,
        sweep_id: int,
        target: Target,
        request: StoredRequest,
        notice: Notice,
    ) -> None:
        self.database, self.sweep_id, self.target = database, sweep_id, target
        self.request, self.options, self.notice = request, request.options, notice
        self.stopping = threading.Event()
        self.records: dict[Shape, ShapeRecord] = {}
        similar = Selection(backend=target.backend, device=target.device.arch)
        winners = () if self.options.fresh else database.winners.find(similar)
        self.hints = Hints(target.device, winners, self._as_run)
        self._backend = dialect(target.backend)
        self._said: set[str] = set()
        self._failed_baselines = 0

    def retarget(self, device: Device) -> None:
        """Move the sweep to the software that its workers have, before anything is measured."""
        actual = replace(self.target, device=device)
        self.database.sweeps.retarget(self.sweep_id, self.target, actual)
        self.target = actual

    def task(self, shape: Shape, space: Space, hints: tuple[Candidate, ...]) -> ShapeTask:
        """The search's input for one shape, with its stored trials and winners."""
        request, options = self.request, self.options
        rows = request.baseline.get(shape, ())
        requested = self._all_as_run(request.requested.get(shape, ()))
        task = ShapeTask(
            shape,
            space,
            requested=requested,
            hints=hints,
            table_row=next(iter(self._all_as_run(rows)), None),
            active=self.serving(shape, space),
            baseline_holds=request.has_baseline or bool(rows),
        )
        stored = self.database.trials.of_shape(self.target, shape)
        trials = [trial for trial in stored if self._as_run(trial.candidate) == trial.candidate]
        own = [trial for trial in trials if trial.sweep_id == self.sweep_id]
        outcomes, retries = history.recall(
            own if options.fresh else trials, task.incumbents, self.sweep_id
        )
        times = [outcome.us for outcome in outcomes.values() if outcome.ok and outcome.us]
        trial_ids = {trial.candidate: trial.id for trial in own}
        self.records[shape] = ShapeRecord(
            outcomes, trial_ids, best_us=min(times, default=None), exempt=self._exempt(trials)
        )
        paid = {trial.candidate for trial in own if not trial.reused}
        return replace(
            task,
            spent={c: outcome for c, outcome in outcomes.items() if c in paid},
            reused={c: outcome for c, outcome in outcomes.items() if c not in paid},
            requested=(*requested, *retries[: options.budget]),
        )

    def serving(self, shape: Shape, space: Space) -> tuple[Candidate, ...]:
        """The stored winners that a new one would displace. The sweep's label comes first."""
        patched = _has_patched_tier(space)
        newest = history.serving_candidates(self.database, self.target, shape, patched=patched)
        label = self.options.label
        own = label and history.label_row(
            self.database, label, self.target, shape, patched=patched
        )
        return self._all_as_run([own, *newest] if own else newest)

    def add_trial(
        self, shape: Shape, candidate: Candidate, outcome: Outcome, *, reused: bool = False
    ) -> None:
        """Store a trial, or a re-check that overturns one."""
        self._require_running()
        record = self.records[shape]
        record.trial_ids[candidate] = self.database.trials.add(
            self.sweep_id, self.target, shape, candidate, outcome, reused=reused
        )
        record.outcomes[candidate] = outcome
        if outcome.ok and outcome.us and outcome.us < (record.best_us or float("inf")):
            record.best_us = outcome.us
            self.hints.add(shape, candidate)
        elif outcome.status in history.FATAL:
            record.fatal_reasons[outcome.reason] += 1
            self.notice(f"{outcome.status.value}: {candidate} on {shape}: {outcome.reason}")
        elif outcome.transient:
            self.say_once(f"warning: a build failed, and will be tried again: {outcome.reason}")

    def add_retimings(self, shape: Shape, outcomes: Mapping[Candidate, Outcome]) -> None:
        """Store a round of re-timing. A reused candidate gets a trial in this sweep too."""
        record, timings = self.records[shape], {}
        for candidate, outcome in outcomes.items():
            if not outcome.ok:
                self.add_trial(shape, candidate, outcome)
            elif candidate in record.trial_ids:
                timings[record.trial_ids[candidate]] = outcome.timings
            elif (earlier := record.outcomes[candidate]).ok:
                self.add_trial(
                    shape, candidate, replace(outcome, error=earlier.error), reused=True
                )
        self._require_running()
        self.database.trials.add_retimings(timings)

    def decide(self, task: ShapeTask, decisions: Sequence[Decision]) -> None:
        self._require_running()
        record = self.records[task.shape]
        for kind, candidate in task.baselines.items():
            if (outcome := record.outcomes.get(candidate)) is None or outcome.ok:
                break
            self._warn_of_baseline(
                f"the {kind.value} baseline of {task.shape} could not be timed, so no gain is "
                f"measured over it ({outcome.status.value}: {outcome.reason})"
            )
            if outcome.status is not TrialStatus.INVALID:
                break
        errors = {each: record.errors.get(each.candidate) for each in decisions}
        self.database.winners.add_together(self.sweep_id, self.target, errors)
        self.hints.add(task.shape, decisions[0].candidate)

    def fail(self, shape: Shape, reason: str) -> None:
        self._require_running()
        self.database.sweeps.fail_shape(self.sweep_id, shape, reason)

    def warn(self, warning: str) -> None:
        """Add a warning to the sweep, which its summary and its JSON then show."""
        self.database.sweeps.warn(self.sweep_id, warning)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.notice(text)

    def _warn_of_baseline(self, warning: str) -> None:
        self._failed_baselines += 1
        if self._failed_baselines <= BASELINES_NAMED:
            self.warn(warning)
        else:
            self.notice(f"warning: {warning}")
            self.warn("more baselines could not be timed; the sweep's log names them")

    def _as_run(self, candidate: Candidate) -> Candidate:
        """The candidate as it is launched: without atomics, if the sweep is in fixed order."""
        if not self.request.in_fixed_order:
            return candidate
        return self._backend.in_fixed_order(candidate)

    def _all_as_run(self, candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
        return tuple(dict.fromkeys(map(self._as_run, candidates)))

    def _exempt(self, trials: Sequence[Trial]) -> set[Candidate]:
        """The stored trials that do not count against this sweep's budget.

        In an any-order sweep, these are the trials of fixed-order sweeps. They never included an
        atomic kernel, so charging them would leave no budget for those.
        """
        if self.request.in_fixed_order or not self._backend.can_be_deterministic:
            return set()
        narrower = self.database.sweeps.in_fixed_order()
        charged = {t.candidate for t in trials if not (t.sweep_id in narrower or t.reused)}
        return {trial.candidate for trial in trials} - charged

    def _require_running(self) -> None:
        if self.stopping.is_set():
            raise WorkerLost("the sweep was stopped")


def _has_patched_tier(space: Space) -> bool:
    return not all(group.stock for group in space.groups)
