"""Withdrawals and restorations, which delete nothing, and the record of every change."""

import heapq
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection, select

from moetune.db import bars, decisions, values
from moetune.db.changes import Action, Author, Cause, HistoryEntry, Move, Subject
from moetune.db.records import UnknownSweep, Winner
from moetune.db.releases import cause_row, read_event, read_release
from moetune.db.schema import decisions as decided
from moetune.db.schema import events, imports, releases, sweeps, verdicts
from moetune.db.storage import Store
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound


class Part(NamedTuple):
    """Some of the rows of a sweep or an import, and the filters that chose them, in words."""

    includes: Callable[[Winner], bool]
    spelled: str


class Withdrawal(NamedTuple):
    """How many rows a withdrawal or a restoration changed, and the labels that it moved."""

    rows: int
    moves: list[Move]


class _DryRun(Exception):
    """Ends a transaction without committing it."""


class History(Store):
    def set_withdrawn(
        self,
        subject: Subject,
        withdrawn: bool,
        author: Author | None = None,
        part: Part | None = None,
        *,
        dry_run: bool = False,
    ) -> Withdrawal:
        """Withdraw or restore a sweep, an import or a run of `verify`, or `part` of its rows.

        Only the withdrawal of a whole run lifts its bars. Nothing is recorded if nothing changes.
        """
        action, verb = (Action.WITHDRAW, "withdrew") if withdrawn else (Action.RESTORE, "restored")
        text = f"{verb} {subject.name}" + (f" where {part.spelled}" if part else "")
        cause = Cause(action, text, author or Author.here(), subject)
        with suppress(_DryRun), self._storage.writing() as connection:
            with bars.following(connection, cause) as effects:
                if subject.kind == "verify":
                    is_changed = _set_checks(connection, subject, withdrawn, part)
                else:
                    is_changed, effects.rows = _set_rows(connection, subject, withdrawn, part)
                rows = len(effects.rows)
                if is_changed:
                    row = {**cause_row(cause), "created_at": time.time()}
                    event_id = connection.execute(events.insert(), row).lastrowid
                    effects.cause = cause._replace(event_id=event_id)
            if dry_run:
                effects.moves = [move._replace(release=None) for move in effects.moves]
                raise _DryRun
        return Withdrawal(rows, effects.moves)

    def entries(self, label: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        """The releases, and the withdrawals that moved no label: the newest `limit`, in order."""
        released = select(releases).order_by(releases.c.id.desc()).limit(limit)
        explained = select(releases.c.event_id).where(releases.c.event_id.is_not(None))
        lone = select(events).where(events.c.id.not_in(explained)).order_by(events.c.id.desc())
        with self._storage.reading() as connection:
            if label is not None:
                own = connection.execute(released.filter_by(label=label))
                return [read_release(row) for row in own][::-1]
            both = (
                [read_release(row) for row in connection.execute(released)],
                [read_event(row) for row in connection.execute(lone.limit(limit))],
            )
        # Each list keeps its own order, whatever the clock said.
        newest_first = heapq.merge(*both, key=lambda entry: entry.created_at, reverse=True)
        return list(newest_first)[:limit][::-1]


def _set_rows(
    connection: Connection, subject: Subject, withdrawn: bool, part: Part | None
) -> tuple[bool, set[int]]:
    """Whether anything changed, and the rows that this withdraws or restores."""
    table = imports if subject.kind == "import" else sweeps
    was_whole = values.numbered(connection, table, subject.number, "withdrawn").withdrawn
    rows = decisions.read(connection, decisions.of(subject))
    if part:
        if was_whole:
            raise InputError(f"all of {subject.name} is withdrawn; restore it without filters")
        if not (rows := [row for row in rows if part.includes(row)]):
            raise NothingFound(f"{subject.name} has no row with {part.spelled}")
    else:
        connection.execute(table.update().filter_by(id=subject.number).values(withdrawn=withdrawn))
    changed = {row.id for row in rows if row.withdrawn != withdrawn}
    if part or not withdrawn:
        own = decided.update().where(values.among(decided.c.id, changed))
        connection.execute(own.values(withdrawn=withdrawn))
    return bool(changed) or (not part and was_whole != withdrawn), changed


def _set_checks(
    connection: Connection, subject: Subject, withdrawn: bool, part: Part | None
) -> bool:
    if part:
        raise InputError(f"{subject.name} has no rows to choose among", "ID")
    query = select(verdicts.c.run).filter_by(id=subject.number, sweep_id=None)
    if subject.number > values.LARGEST_INTEGER or (run := connection.scalar(query)) is None:
        raise UnknownSweep(f"there is no {subject.name}")
    own = verdicts.update().filter_by(run=run, sweep_id=None, withdrawn=not withdrawn)
    return bool(connection.execute(own.values(withdrawn=withdrawn)).rowcount)
