"""Trials, each committed as it ends. No sweep ever changes another's."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Row, Text, bindparam, case, func, select, type_coerce

from moetune.db import bars, selections, values
from moetune.db.changes import Author, Subject
from moetune.db.records import Check, Selection, Target, Trial
from moetune.db.schema import candidates, rechecks, shapes, sweep_shapes, targets, trials
from moetune.db.storage import Storage, Store
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.kernels.shapes import Shape

BATCH = 2000
KEPT_IDS = 4096

_T = TypeVar("_T")
_later = rechecks.alias()
_LATEST_RECHECK = select(func.max(_later.c.id)).filter_by(trial_id=trials.c.id).correlate(trials)
_RECHECKED = trials.outerjoin(rechecks, rechecks.c.id == _LATEST_RECHECK.scalar_subquery())
_STATUS, _ERROR, _REASON, _TIMINGS, _TRANSIENT = (
    case((rechecks.c.id.is_(None), trials.c[name]), else_=rechecks.c[name]).label(name)
    for name in ("status", "error", "reason", "timings", "transient")
)
_REUSED = (trials.c.reused & rechecks.c.id.is_(None)).label("reused")
_VALUE_COLUMNS = (*values.SHAPE_COLUMNS, *values.TARGET_COLUMNS, values.CANDIDATE_COLUMN)
_TRIALS = (
    select(*trials.c["id", "sweep_id", "retimings"], _REUSED, *_VALUE_COLUMNS)
    .add_columns(_STATUS, _ERROR, _REASON, _TIMINGS, _TRANSIENT)
    .select_from(_RECHECKED.join(shapes).join(targets).join(candidates))
    .order_by(trials.c.id)
)
_SUMMARY_COLUMNS = (
    *trials.c["shape_id", "target_id", "candidate_id", "sweep_id"],
    _STATUS,
    _ERROR,
    _REASON,
    # Left as text: a whole batch of decoded lists would keep the garbage collector busy.
    type_coerce(_TIMINGS, Text),
)
_SUMMARIES = _TRIALS.with_only_columns(*_SUMMARY_COLUMNS, trials.c.id, *_VALUE_COLUMNS)
_STANDING = (
    select(trials.c.id, trials.c.target_id, _STATUS, _REUSED)
    .select_from(_RECHECKED)
    .where(*(trials.c[n] == bindparam(n) for n in ("shape_id", "candidate_id", "sweep_id")))
)
_INSERT = trials.insert()
_RETIMINGS = select(trials.c.retimings).where(trials.c.id == bindparam("trial"))
_UPDATE = trials.update().where(trials.c.id == bindparam("trial"))
_COUNT = (
    sweep_shapes.update()
    .where(sweep_shapes.c.sweep_id == bindparam("sweep"))
    .where(sweep_shapes.c.shape_id == bindparam("shape"))
    .values(
        trials=sweep_shapes.c.trials + bindparam("more"),
        failed_trials=sweep_shapes.c.failed_trials + bindparam("more_failed"),
        reused_trials=sweep_shapes.c.reused_trials + bindparam("more_reused"),
    )
)


class TrialSummary(NamedTuple):
    sweep_id: int
    target: Target
    shape: Shape
    candidate: Candidate
    status: str
    us: float | None
    error: float | None
    reason: str


class Trials(Store):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._ids = lru_cache(KEPT_IDS)(self._find_ids)

    def add(
        self,
        sweep_id: int,
        target: Target,
        shape: Shape,
        candidate: Candidate,
        outcome: Outcome,
        *,
        reused: bool = False,
    ) -> int:
        """Store what a sweep found of a candidate, and return the id of its trial.

        A sweep has one trial for a candidate on a shape: a second outcome is added to it as a
        re-check. An unsafe outcome also bars the candidate for the shape's key.
        """
        shape_id, target_id = self._ids(shape, target)
        result = {
            "status": outcome.status.value,
            "error": outcome.error,
            "reason": values.storable(outcome.reason),
            "timings": values.timing_lists(outcome.timings),
            "transient": outcome.transient,
        }
        with self._storage.writing() as connection:
            ids = {
                "sweep_id": sweep_id,
                "shape_id": shape_id,
                "target_id": target_id,
                "candidate_id": values.candidate_id(connection, candidate),
            }
            if earlier := connection.execute(_STANDING, ids).first():
                trial_id, had_failed = earlier.id, earlier.status != TrialStatus.OK.value
                connection.execute(rechecks.insert(), {"trial_id": trial_id, **result})
                if earlier.target_id != target_id:
                    # Its sweep was resumed under other software, whose times do not compare.
                    moved = {"trial": trial_id, "target_id": target_id, "retimings": []}
                    connection.execute(_UPDATE, moved)
                more, more_reused = int(earlier.reused), -int(earlier.reused)
            else:
                row = {**ids, **result, "retimings": [], "reused": reused}
                trial_id, had_failed = connection.execute(_INSERT, row).lastrowid, False
                more, more_reused = int(not reused), int(reused)
            more_failed = (not outcome.ok) - had_failed
            counts = {"more": more, "more_failed": more_failed, "more_reused": more_reused}
            connection.execute(_COUNT, {"sweep": sweep_id, "shape": shape_id, **counts})
            if outcome.unsafe:
                check = Check(target, shape, candidate, f"{result['status']}: {result['reason']}")
                bars.add(connection, [check], Subject("sweep", sweep_id), Author.here())
        return trial_id

    def add_retimings(self, timings_by_trial: Mapping[int, Sequence[Timing]]) -> None:
        with self._storage.writing() as connection:
            for trial_id, timings in timings_by_trial.items():
                earlier = connection.execute(_RETIMINGS, {"trial": trial_id}).scalar_one()
                retimings = earlier + values.timing_lists(timings)
                connection.execute(_UPDATE, {"trial": trial_id, "retimings": retimings})

    def of_shape(self, target: Target, shape: Shape) -> list[Trial]:
        """The trials of one shape, oldest first, of every sweep that is not withdrawn."""
        counts = trials.c.sweep_id.not_in(selections.WITHDRAWN_SWEEPS)
        query = _TRIALS.where(*values.is_shape(shape), *values.is_target(target), counts)
        return [_read_trial(row) for row in self._rows(query)]

    def final_timings(self, sweep_id: int, shape: Shape) -> dict[Candidate, list[float]]:
        """The times of the candidates that a sweep timed in turns, to pick a shape's winner."""
        query = _TRIALS.where(trials.c.sweep_id == sweep_id, *values.is_shape(shape))
        is_final = trials.c.reused | (func.json_array_length(trials.c.retimings) > 0)
        finalists = map(_read_trial, self._rows(query.where(is_final)))
        return {
            each.candidate: [timing.us for timing in each.retimings or each.outcome.timings]
            for each in finalists
            if each.outcome.ok and (each.retimings or each.outcome.timings)
        }

    def page(
        self, selection: Selection, *, limit: int, after: int = 0, offset: int = 0
    ) -> list[Trial]:
        """Up to `limit` trials with ids above `after`, oldest first, less the first `offset`."""
        query = _TRIALS.where(*selections.selected(selection, trials), trials.c.id > after)
        return [_read_trial(row) for row in self._rows(query.limit(limit).offset(offset))]

    def summaries(self, selection: Selection) -> Iterator[TrialSummary]:
        """The selected trials, oldest first, in bounded memory. Any thread may iterate."""
        query = _SUMMARIES.where(*selections.selected(selection, trials)).limit(BATCH)
        after = 0
        while rows := self._rows(query.where(trials.c.id > after)):
            yield from _read_summaries(rows)
            after = rows[-1].id

    def targets(self, selection: Selection) -> list[Target]:
        """The targets of the selected trials."""
        query = (
            select(*values.TARGET_COLUMNS)
            .select_from(sweep_shapes.join(shapes).join(targets))
            .where(sweep_shapes.c.trials + sweep_shapes.c.reused_trials > 0)
            .where(*selections.selected(selection, sweep_shapes))
            .distinct()
            .order_by(*values.TARGET_COLUMNS)
        )
        return [values.read_target(row) for row in self._rows(query)]

    def _find_ids(self, shape: Shape, target: Target) -> tuple[int, int]:
        """The ids, in a transaction of their own, so that a cached one is never rolled back."""
        with self._storage.writing() as connection:
            return values.shape_id(connection, shape), values.target_id(connection, target)


def _read_trial(row: Row[Any]) -> Trial:
    timings = values.read_timings(row.timings)
    return Trial(
        row.id,
        row.sweep_id,
        values.read_target(row),
        values.read_shape(row),
        values.read_candidate(row),
        Outcome(TrialStatus(row.status), timings, row.error, row.reason, row.transient),
        values.read_timings(row.retimings),
        row.reused,
    )


def _read_summaries(rows: Sequence[Row[Any]]) -> Iterator[TrialSummary]:
    """Reads columns by position, since reading them by name costs more than the query."""
    shapes_by_id = _each_once(rows, 0, values.read_shape)
    targets_by_id = _each_once(rows, 1, values.read_target)
    candidates_by_id = _each_once(rows, 2, values.read_candidate)
    width = len(_SUMMARY_COLUMNS)
    for row in rows:
        shape, target, candidate, sweep_id, status, error, reason, timings = row[:width]
        us = median(wholes) if (wholes := [timing[0] for timing in json.loads(timings)]) else None
        tried = (targets_by_id[target], shapes_by_id[shape], candidates_by_id[candidate])
        yield TrialSummary(sweep_id, *tried, status, us, error, reason)


def _each_once(
    rows: Sequence[Row[Any]], place: int, read: Callable[[Row[Any]], _T]
) -> dict[int, _T]:
    return {key: read(row) for key, row in {row[place]: row for row in rows}.items()}
