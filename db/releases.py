"""Reads and stores releases inside a caller's transaction. Only `store` moves a label."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, func, select

from moetune.db import decisions, lineups, values
from moetune.db.changes import Action, Cause, HistoryEntry, Move, Subject
from moetune.db.records import Winner
from moetune.db.schema import decisions as decided
from moetune.db.schema import labels, release_rows, releases


class Release(NamedTuple):
    """A label's `rows` at one time, and their line-up. Release 0 is the state before the first.

    `rollback_id` is the release from before the latest promotion that is not yet undone.
    """

    label: str
    id: int | None = None
    number: int = 0
    rollback_id: int | None = None
    lineup: Sequence[Winner] = ()
    rows: Sequence[Winner] = ()


def current(connection: Connection, label: str) -> Release:
    """A label's newest release. That of a deleted label has no rows."""
    newest = select(func.max(releases.c.id)).filter_by(label=label)
    return read(connection, label, connection.scalar(newest))


def read(connection: Connection, label: str, release_id: int | None) -> Release:
    if release_id is None:
        return Release(label)
    own = select(*releases.c["number", "rollback_id"]).filter_by(id=release_id)
    query = (
        decisions.WINNERS.add_columns(release_rows.c.serves.label("is_served"))
        .join(release_rows, release_rows.c.decision_id == decided.c.id)
        .where(release_rows.c.release_id == release_id)
        .order_by(release_rows.c.id)
    )
    pairs = [(decisions.read_winner(row), row.is_served) for row in connection.execute(query)]
    number, rollback_id = connection.execute(own).one()
    lineup, rows = [row for row, _ in pairs], [row for row, serves in pairs if serves]
    return Release(label, release_id, number, rollback_id, lineup, rows)


def labels_ever(connection: Connection) -> set[str]:
    """Every label that has had a release, the deleted ones included."""
    return set(connection.scalars(select(releases.c.label).distinct()))


def preview(release: Release, lineup: Sequence[Winner]) -> Move:
    """What would change if this line-up followed the release."""
    rows = lineups.serving(lineup)
    is_same = {row.id for row in rows} == {row.id for row in release.rows}
    replaced = lineups.replacements(release.rows, rows)
    return Move(release.label, release.number, None, rows, replaced, is_same)


def store(
    connection: Connection,
    previous: Release,
    lineup: Sequence[Winner],
    cause: Cause,
    rollback_id: int | None,
    at: float | None = None,
) -> Move:
    """Store a label's next release, and point the label to it."""
    move = preview(previous, lineup)
    counts = Counter(change.kind for change in move.changes)
    row = {
        **cause_row(cause),
        "label": previous.label,
        "number": previous.number + 1,
        "rollback_id": rollback_id,
        "event_id": cause.event_id,
        "created_at": time.time() if at is None else at,
        "rows": move.row_count,
        **{kind: counts[kind] for kind in ("added", "changed", "dropped")},
    }
    release_id = connection.execute(releases.insert(), row).lastrowid
    served = {row.id for row in move.rows}
    if entries := [{"decision_id": row.id, "serves": row.id in served} for row in lineup]:
        connection.execute(release_rows.insert().values(release_id=release_id), entries)

    was_reviewed = connection.scalar(select(labels.c.reviewed).filter_by(name=previous.label))
    connection.execute(labels.delete().filter_by(name=previous.label))
    if cause.action is not Action.DELETE:
        reviewed = bool(was_reviewed) or cause.action is Action.PROMOTE
        pointer = {"name": previous.label, "release_id": release_id, "reviewed": reviewed}
        connection.execute(labels.insert(), pointer)
    return move._replace(release=previous.number + 1)


def follow(
    connection: Connection, changed: Iterable[int], cause: Cause, also: Collection[str] = ()
) -> list[Move]:
    """Give a release to each label that serves other rows, now that these are usable or not.

    The labels in `also` get one in any case.
    """
    holding = select(labels.c.name).where(
        labels.c.release_id.in_(
            select(release_rows.c.release_id).where(
                values.among(release_rows.c.decision_id, changed)
            )
        )
    )
    moves = []
    for label in sorted({*connection.scalars(holding), *also}):
        release = current(connection, label)
        if label in also or lineups.serving(release.lineup) != release.rows:
            moves.append(store(connection, release, release.lineup, cause, release.rollback_id))
    return moves


def cause_row(cause: Cause) -> dict[str, Any]:
    """The columns that a release and an event share."""
    texts = {"cause": cause.text, **cause.author._asdict()}
    kind, number = cause.subject or ("", 0)
    return {
        "action": cause.action.value,
        **{name: values.storable(text) for name, text in texts.items()},
        **{f"{name}_id": number if kind == name else None for name in ("sweep", "import")},
    }


def read_release(row: Row[Any]) -> HistoryEntry:
    return values.read_record(HistoryEntry, row, release=row.number)


def read_event(row: Row[Any]) -> HistoryEntry:
    # An event from before releases has no cause in words.
    cause = row.cause or f"{row.action} {Subject.of(row.sweep_id, row.import_id)}"
    counts = dict.fromkeys(("rows", "added", "changed", "dropped"), 0)
    return values.read_record(HistoryEntry, row, release=None, cause=cause, **counts)
