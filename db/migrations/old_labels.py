"""Turns the labels of a database or a bundle from before releases into releases.

Such a label served the sweep last promoted to it, and those that had finished under it since,
by the clock. That rule is applied once, here, and must stay as it is.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection, select

from moetune.db import bars, decisions, lineups, releases
from moetune.db.changes import UNKNOWN_AUTHOR, Action, Cause, Subject
from moetune.db.records import Winner
from moetune.db.schema import decisions as decided
from moetune.db.schema import events, sweeps

# A finished sweep that was being resumed served only its earlier winners.
_FINISHED = (
    (sweeps.c.status == "done")
    | (decided.c.decided_at <= sweeps.c.finished_at)
    | decided.c.kept_for.is_not(None)
)


class _Step(NamedTuple):
    """A promotion, which has an event, or the end of a sweep that ran under the label."""

    at: float
    label: str
    sweep_id: int
    withdrawn: bool
    event_id: int | None = None


def upgrade(connection: Connection) -> None:
    """Complete a database that has just been given the tables for releases."""
    sweep_ids = set(connection.scalars(select(sweeps.c.id)))
    for sweep_id in sweep_ids:
        decisions.keep_baselines(connection, sweep_id)
    bars.mark(connection)
    adopt(connection, sweep_ids)


def adopt(connection: Connection, sweep_ids: Collection[int]) -> None:
    """Make a release of each step that these sweeps took, for the labels that have none."""
    taken = releases.labels_ever(connection)
    steps = defaultdict[str, list[_Step]](list)
    for step in _steps(connection):
        if step.sweep_id in sweep_ids and step.label not in taken:
            steps[step.label].append(step)
            _replay(connection, step)
    for label, own in steps.items():
        _conclude(connection, label, own)


def _steps(connection: Connection) -> list[_Step]:
    own = (sweeps.c.id, sweeps.c.withdrawn)
    promotions = (
        select(events.c.created_at, events.c.label, *own, events.c.id)
        .join(sweeps)
        .where(events.c.label.is_not(None))
        .order_by(events.c.id)
    )
    ends = (
        select(sweeps.c.finished_at, sweeps.c.label, *own)
        .where(sweeps.c.label != "", sweeps.c.finished_at.is_not(None))
        .order_by(sweeps.c.finished_at)
    )
    both = ([_Step(*row) for row in connection.execute(query)] for query in (ends, promotions))
    return list(heapq.merge(*both, key=lambda step: step.at))


def _replay(connection: Connection, step: _Step) -> None:
    """Store a step's release as it was then, before any withdrawal or failed check."""
    by_hand, subject = step.event_id is not None, Subject("sweep", step.sweep_id)
    current = releases.current(connection, step.label)
    given = _rows(connection, [step.sweep_id])
    lineup = lineups.promoted(current.lineup, given, replace=by_hand)
    if by_hand:
        cause = Cause(
            Action.PROMOTE, f"promoted {subject.name}", UNKNOWN_AUTHOR, subject, step.event_id
        )
    else:
        cause = Cause(Action.SWEEP, f"{subject.name} ended", UNKNOWN_AUTHOR, subject)
    trusted = [replace(row, failure=None, withdrawn=False) for row in lineup]
    releases.store(connection, current, trusted, cause, current.id, at=step.at)


def _conclude(connection: Connection, label: str, steps: list[_Step]) -> None:
    """End on exactly the rows that the old rule gave, less the barred ones."""
    live = [step for step in steps if not step.withdrawn]
    promotions = [step for step in live if step.event_id][-1:]
    since = promotions[0].at if promotions else 0
    members = [*promotions, *(step for step in live if not step.event_id and step.at > since)]
    exact = _rows(connection, [step.sweep_id for step in members])
    wanted = lineups.serving(exact)
    current = releases.current(connection, label)
    if _ids(current.rows) != _ids(wanted):
        is_same = _ids(lineups.serving(current.lineup)) == _ids(wanted)
        cause = Cause(Action.UPGRADE, "earlier withdrawals and failed checks", UNKNOWN_AUTHOR)
        lineup = current.lineup if is_same else exact
        releases.store(connection, current, lineup, cause, current.rollback_id)


def _rows(connection: Connection, sweep_ids: list[int]) -> list[Winner]:
    return decisions.read(connection, decisions.OWNER.in_(sweep_ids), _FINISHED)


def _ids(rows: Sequence[Winner]) -> list[int]:
    return [row.id for row in rows]
