"""Stores checks, and keeps each row's `failure` and each label in step with the bars they set."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, select, true

from moetune.db import engine_rows, releases, values
from moetune.db.bar_rules import BarSet, family_of
from moetune.db.changes import Action, Author, Cause, Move, Subject
from moetune.db.records import Check
from moetune.db.schema import (
    candidates,
    decisions,
    labels,
    release_rows,
    shapes,
    shipped_tables,
    sweeps,
    targets,
    verdicts,
)

# `family_of`, in SQL.
_FAMILY = func.json_extract(shapes.c.fields, "$.inter_dim", "$.expert")
_VALUES = (*values.SHAPE_COLUMNS, *values.TARGET_COLUMNS, values.CANDIDATE_COLUMN)
_FAILED_FAMILIES = (
    select(_FAMILY).select_from(verdicts.join(shapes)).where(verdicts.c.failure.is_not(None))
)
# A check with no sweep here is withdrawn by itself.
IS_WITHDRAWN = func.coalesce(sweeps.c.withdrawn, verdicts.c.withdrawn)
_CHECKS = (
    select(verdicts.c.run, verdicts.c.failure, *_VALUES)
    .select_from(verdicts.join(shapes).join(targets).join(candidates).outerjoin(sweeps))
    .order_by(verdicts.c.id)
)
_ROWS = select(
    *decisions.c["id", "import_id", "shape_id", "target_id", "serves", "failure"], *_VALUES
).select_from(decisions.join(shapes).join(targets).join(candidates))
_SERVED = select(labels.c.name.label("label")).select_from(
    labels.join(release_rows, release_rows.c.release_id == labels.c.release_id)
    .join(decisions)
    .join(targets)
    .join(shapes)
)
_ENGINE_NOTES = (
    _SERVED.add_columns(decisions.c.layer_notes, *values.SHAPE_COLUMNS, *values.TARGET_COLUMNS)
    .where(release_rows.c.serves, decisions.c.layer_notes.is_not(None))
    .distinct()
)
# Rows that do not serve count too, since an emptied label exports the table that came with them.
_ENGINE_TABLES = (
    _SERVED.add_columns(sweeps.c.shipped_table_id, targets.c.backend)
    .join(sweeps, sweeps.c.id == decisions.c.sweep_id)
    .where(sweeps.c.shipped_table_id.is_not(None))
    .distinct()
)
_MARK = decisions.update().where(decisions.c.id == bindparam("row"))


class Recorded(NamedTuple):
    """What became of a run of `verify`. One that neither sets nor lifts a bar has no `subject`."""

    subject: Subject | None
    failures: int
    moves: list[Move]


@dataclass
class Effects:
    """The rows that a change withdraws or restores, and afterwards the labels that it moved."""

    cause: Cause
    rows: set[int] = field(default_factory=set)
    moves: list[Move] = field(default_factory=list)


def add(
    connection: Connection,
    checks: Sequence[Check],
    run: Subject,
    author: Author,
    started_at: float | None = None,
) -> list[Move]:
    """Store a run's checks. A pass is stored only where there is a failure that it might lift."""
    failing = {family_of(check.shape) for check in checks if check.failure}
    passing = {family_of(check.shape) for check in checks} - failing
    doubted = _FAILED_FAMILIES.where(_FAMILY.in_(passing)).distinct()
    families = failing.union(connection.scalars(doubted) if passing else ())
    if not families:
        return []
    sweep_id = run.number if run.kind == "sweep" else None
    if sweep_id:
        started_at = connection.scalar(select(sweeps.c.created_at).filter_by(id=sweep_id))
    rows = [
        {
            "target_id": values.target_id(connection, check.target),
            "shape_id": values.shape_id(connection, check.shape),
            "candidate_id": values.candidate_id(connection, check.candidate),
            "failure": check.failure and values.storable(check.failure),
        }
        # Passes first, so that none lifts a bar that the same call sets.
        for check in sorted(checks, key=lambda check: bool(check.failure))
        if family_of(check.shape) in families
    ]
    with following(connection, _cause(checks, run, author), families) as effects:
        connection.execute(verdicts.insert().values(sweep_id=sweep_id, run=started_at), rows)
    return effects.moves


@contextmanager
def following(
    connection: Connection, cause: Cause, families: Collection[str] | None = None
) -> Iterator[Effects]:
    """Brings rows and labels up to date with the checks and withdrawals that a block stores."""
    effects = Effects(cause)
    before = _barred_engine_rows(connection, families)
    yield effects
    effects.rows |= mark(connection, families)
    after = _barred_engine_rows(connection, families)
    also = {label for label in {*before, *after} if before[label] != after[label]}
    effects.moves = releases.follow(connection, effects.rows, effects.cause, also)


def mark(
    connection: Connection,
    families: Collection[str] | None = None,
    only: ColumnElement[bool] | None = None,
) -> set[int]:
    """Set each row's `failure` by the bars that stand, and return the rows in which it changed."""
    if families is None and not (families := set(connection.scalars(_FAILED_FAMILIES.distinct()))):
        return set()
    bars = standing(connection, families)
    in_family = decisions.c.shape_id.in_(
        select(shapes.c.id).where(_is_in(families)).correlate(None)
    )
    query = _ROWS.where(in_family, true() if only is None else only)
    changes, serving = [], dict[Any, str | None]()
    for row in connection.execute(query.order_by(decisions.c.serves.desc())).all():
        table_row = values.read_target(row).row(values.read_shape(row), values.read_candidate(row))
        failure = bars.on_imported(table_row) if row.import_id else bars.on_measured(table_row)
        place = row.import_id, row.shape_id, row.target_id
        if row.serves:
            serving[place] = failure
        else:  # A duplicate must not start to serve because the row before it is barred.
            failure = failure or serving.get(place)
        if failure != row.failure:
            changes.append({"row": row.id, "failure": failure})
    if changes:
        connection.execute(_MARK, changes)
    return {change["row"] for change in changes}


def stored_checks(connection: Connection) -> list[tuple[float, Check]]:
    """Every check, withdrawn or not, with the start time of its run."""
    return [(row.run, _read_check(row)) for row in connection.execute(_CHECKS)]


def in_families_of(shape_ids: Any) -> ColumnElement[bool]:
    """The condition on `shapes` for a check that could bar a row of one of these shapes."""
    return _FAMILY.in_(select(_FAMILY).where(shapes.c.id.in_(shape_ids)).correlate(None))


def standing(connection: Connection, families: Collection[str] | None) -> BarSet:
    """The bars in some families of shapes, or with None in all."""
    query = _CHECKS.where(~IS_WITHDRAWN, true() if families is None else _is_in(families))
    return BarSet(map(_read_check, connection.execute(query)))


def _read_check(row: Row[Any]) -> Check:
    tried = values.read_target(row), values.read_shape(row), values.read_candidate(row)
    return Check(*tried, row.failure)


def _barred_engine_rows(
    connection: Connection, families: Collection[str] | None
) -> dict[str, set[Hashable]]:
    """For each label whose table includes barred rows of the engine's own, which they are."""
    barred = defaultdict[str, set[Hashable]](set)
    of_layers = _ENGINE_NOTES.where(true() if families is None else _is_in(families))
    noted, shipped = (connection.execute(query).all() for query in (of_layers, _ENGINE_TABLES))
    if not (noted or shipped) or not (bars := standing(connection, families)):
        return barred
    for row in noted:
        layer = values.read_target(row), values.read_shape(row).layer()
        for place, _ in engine_rows.in_notes(bars, *layer, row.layer_notes):
            barred[row.label].add((*layer, row.layer_notes, place))
    for label, table_id, backend in shipped:
        content = connection.scalar(select(shipped_tables.c.content).filter_by(id=table_id))
        for found, _, paths in engine_rows.in_shipped_table(bars, backend, content):
            barred[label].add((table_id, paths, found.line, found.shape))
    return barred


def _is_in(families: Collection[str]) -> ColumnElement[bool]:
    return values.among(_FAMILY, families)


def _cause(checks: Sequence[Check], run: Subject, author: Author) -> Cause:
    failed = [check for check in checks if check.failure]
    if not failed:
        return Cause(Action.LIFT, f"a barred kernel passed its check in {run.name}", author, run)
    first, more = failed[0], f"; and {len(failed) - 1} more" if failed[1:] else ""
    text = f"{first.candidate} failed in {run.name} on {first.shape} ({first.failure}){more}"
    return Cause(Action.BAR, text, author, run)
