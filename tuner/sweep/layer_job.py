"""One layer of a sweep: its search, the proposals that wait for a GPU, and its shapes' finals."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from queue import SimpleQueue

from moetune.db import StorageError
from moetune.kernels.backends import dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Outcome, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools.probe import shortages
from moetune.tuner.search.finals import Confirmation, Finals, Heat, NoWinner
from moetune.tuner.search.layer import LayerSearch
from moetune.tuner.search.protocol import Proposal, ShapeTask
from moetune.tuner.sweep import history
from moetune.tuner.sweep.recorder import Recorder

NOT_TRIED = Outcome(TrialStatus.INVALID, reason="not tried")
CUT_SHORT = "the time limit cut the search short, so faster candidates may not have been tried"
ROWS_LEFT_ALONE = "some baselines are wrong or could not be built, so their keys get no new row"
STILL_BARRED = (
    "some candidates pass now, but cannot win, since they failed under other software; "
    "withdrawing the run that barred them lifts that"
)
NO_PEER = "the engine's own kernels could not be timed, so some winners may be slower than those"


class LayerJob:
    """A layer's work, from listing its spaces to storing its winners.

    The scheduler's own thread calls `advance`, and is the only one to ask or tell the search.
    Each shape's GPU thread takes that shape's proposals from `waiting`, and then runs its
    finals. `deadline` is on the scheduler's clock.
    """

    def __init__(self, shapes: Sequence[Shape], recorder: Recorder, was_searched: bool) -> None:
        self.undecided = sorted(shapes, key=lambda shape: shape.token)
        self.deadline = math.inf
        self.searched = False
        self._recorder, self._was_searched = recorder, was_searched
        self._tasks: dict[Shape, ShapeTask] = {}
        self._search: LayerSearch | None = None
        self._waiting: dict[Shape, list[Proposal]] = {}
        self._results: SimpleQueue[tuple[Proposal, Outcome]] = SimpleQueue()
        self._seen: set[Proposal] = set()
        self._outstanding = 0
        self._asked = self._cut_short = self._peer_failed = False

    @property
    def is_listed(self) -> bool:
        return self._search is not None

    def list_spaces(self, session: DeviceSession) -> None:
        """Make the search. What the backend refuses fails those shapes, and the sweep goes on."""
        recorder, options = self._recorder, self._recorder.options
        layer, hints = self.undecided[0].layer(), recorder.hints.near(self.undecided)
        with self._failing(self.undecided):
            if dialect(recorder.target.backend).needs_gpu:  # Planning may have found it in use.
                lacking = shortages(session, recorder.target.device, self.undecided)
                for shape, shortage in lacking.items():
                    self._fail(shape, shortage)
            if (notes := session.layer_notes(layer)) is not None:
                recorder.database.sweeps.keep_layer_notes(recorder.target, layer, notes)
        tasks = []
        for shape in list(self.undecided):
            with self._failing([shape]):
                tasks.append(recorder.task(shape, session.space(shape), hints[shape]))
        self._report_spaces(tasks)
        # A layer that was interrupted in its finals has spent its budget.
        is_spent = self._was_searched and all(recorder.records[t.shape].best_us for t in tasks)
        exempt = {task.shape: recorder.records[task.shape].exempt for task in tasks}
        self._tasks = {t.shape: t for t in history.charged(tasks, options.budget, exempt)}
        self._waiting = {shape: [] for shape in self._tasks}
        self._search = LayerSearch(
            list(self._tasks.values()),
            budget=0 if is_spent else options.budget,
            seed=options.seed,
            sampler=options.sampler,
        )

    def advance(self, now: float) -> bool:
        """Tell the search what was measured, and ask for one batch. False if nothing is new."""
        if (search := self._search) is None or self.searched:
            return False
        while not self._results.empty():
            search.tell(*self._results.get())
            self._outstanding -= 1
        if self._tasks and not (self._cut_short or search.finished):
            batch = search.ask()
            if batch and self._asked and now >= self.deadline:
                self._cut_short = True
            elif batch:
                self._asked = True
                search.update_hints(self._recorder.hints.near([*self._tasks], others_only=True))
                self._outstanding += len(batch)
                for proposal in batch:
                    self._waiting[proposal.shape].append(proposal)
                return True
        self.searched = not self._outstanding
        if self.searched and self._cut_short:
            self._recorder.warn(CUT_SHORT)
        return self.searched

    def waiting(self, shape: Shape, now: float) -> list[Proposal]:
        """A shape's proposals, less those that are no longer worth a trial.

        Past the deadline, challengers are compiled and tried only if every incumbent has failed.
        """
        record, queued = self._recorder.records.get(shape), list(self._waiting.get(shape, ()))
        if not (record and queued and (record.is_hopeless or now >= self.deadline)):
            return queued
        incumbents = [each for each in queued if each.candidate in self._tasks[shape].incumbents]
        if not (record.is_hopeless or record.best_us):
            return incumbents or queued
        for challenger in (each for each in queued if each not in incumbents):
            if not record.is_hopeless:
                self._cut_short = True
            self._finish(challenger, NOT_TRIED)
        return incumbents

    def has_waiting(self, shapes: Sequence[Shape]) -> bool:
        return any(self._waiting.get(shape) for shape in shapes)

    def first_seen(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """The proposals whose compiles have not been started yet. Each is returned once."""
        new = [proposal for proposal in proposals if proposal not in self._seen]
        self._seen.update(new)
        return new

    def add_trial(self, proposal: Proposal, outcome: Outcome) -> None:
        self._recorder.add_trial(proposal.shape, proposal.candidate, outcome)
        self._finish(proposal, outcome)

    def decide(self, shape: Shape, session: DeviceSession, settle: Callable[[], None]) -> None:
        """Re-time a shape's best candidates and store its winner.

        `settle` is called after each measurement, to record the session's report.
        """
        search, recorder, record = self._search, self._recorder, self._recorder.records[shape]
        assert search is not None
        task = self._tasks[shape]
        # Another sweep may have stored a winner since the search began.
        task = replace(task, active=recorder.serving(shape, task.space))
        if self._peer_failed:  # Each try may cost minutes, if it hangs in its compiler.
            task = replace(task, space=replace(task.space, peer=None))
        for candidate in task.active:
            if candidate not in record.outcomes:
                outcome = session.try_one(search.proposal_for(shape, candidate))
                recorder.add_trial(shape, candidate, outcome)
        # An earlier sweep may have had other settings, and with them other candidates.
        offered = {*record.trial_ids, *task.incumbents, *task.space.starts}
        for candidate in record.outcomes.keys() - offered:
            if not search.is_listed(shape, candidate):
                del record.outcomes[candidate]
        bar_on = cache(recorder.database.bars.lasting(recorder.target, shape))
        for candidate in (c for c, outcome in record.outcomes.items() if outcome.ok and bar_on(c)):
            reason = f"it failed under other software ({bar_on(candidate)})"
            recorder.notice(f"warning: {candidate} cannot win {shape}: {reason}")
            recorder.warn(STILL_BARRED)
        finals = Finals(task, record.outcomes, recorder.options.min_gain / 100, bar_on)
        steps = finals.run(lambda candidate: search.is_stock(shape, candidate))
        try:
            request = next(steps)
            while True:
                outcomes = self._measure(task, request, session)
                settle()
                request = steps.send(outcomes)
        except NoWinner as error:
            recorder.notice(f"warning: {shape} gets no new row: {error}")
            recorder.warn(ROWS_LEFT_ALONE)
            self._fail(shape, str(error))
        except StopIteration as end:
            if end.value:
                recorder.decide(task, end.value)
                self.undecided.remove(shape)
            else:
                self._fail(shape, record.why_no_winner())

    @contextmanager
    def _failing(self, shapes: Sequence[Shape]) -> Iterator[None]:
        """Mark these shapes as failed if the block raises a backend's error."""
        try:
            yield
        except (WorkerLost, StorageError):
            raise
        except MoetuneError as error:
            for shape in [shape for shape in shapes if shape in self.undecided]:
                self._fail(shape, str(error))

    def _measure(
        self, task: ShapeTask, request: Heat | Confirmation, session: DeviceSession
    ) -> Sequence[Outcome]:
        recorder, shape, peer = self._recorder, task.shape, task.space.peer

        def proposal(candidate: Candidate, token: int | None = None) -> Proposal:
            assert self._search is not None
            own = self._search.proposal_for(shape, candidate)
            # Another token count may need other machine code than the shape's keys name.
            return replace(own, shape=shape.with_token(token), compile_keys=()) if token else own

        if isinstance(request, Confirmation):
            candidate, control = request
            outcome = session.confirm(proposal(candidate), proposal(control) if control else None)
            recorder.records[shape].errors[candidate] = outcome.error
            if not outcome.ok:
                recorder.add_trial(shape, candidate, outcome)
            return [outcome]
        racers = [proposal(candidate, request.token) for candidate in request.candidates]
        outcomes = session.retime(racers, request.rounds, peer)
        own = dict(zip(request.candidates, outcomes, strict=True))
        if peer and peer in own and not (theirs := own.pop(peer)).ok:
            self._peer_failed = True
            recorder.notice(f"warning: {peer.kernel_name1} failed on {shape}: {theirs.reason}")
            recorder.warn(NO_PEER)
        # A time at another token count says nothing about this shape, but a failure does.
        recorder.add_retimings(
            shape, {c: each for c, each in own.items() if not (request.token and each.ok)}
        )
        return outcomes

    def _finish(self, proposal: Proposal, outcome: Outcome) -> None:
        self._waiting[proposal.shape].remove(proposal)
        self._seen.discard(proposal)
        self._results.put((proposal, outcome))

    def _fail(self, shape: Shape, reason: str) -> None:
        self._recorder.fail(shape, reason)
        self.undecided.remove(shape)

    def _report_spaces(self, tasks: Sequence[ShapeTask]) -> None:
        for warning in (warning for task in tasks for warning in task.space.warnings):
            self._recorder.say_once(f"warning: {warning}")
        if tasks:
            widest = max(tasks, key=lambda task: len(task.space))
            self._recorder.notice(f"candidates for {widest.shape}: {widest.space.family_counts()}")
