"""Reads the rows of chosen sweeps and imports out of a database, for a bundle.

A row is a mapping of plain values. Its references are the ids of the database that it came from.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, or_, select, true, union
from sqlalchemy.exc import IntegrityError

from moetune.db import bars, decisions, schema, selections, values
from moetune.db.arrivals import SIZE, Arrival, Loader, Row, Section
from moetune.db.changes import Action, Author, Cause
from moetune.db.imports import drop_abandoned
from moetune.db.records import Selection
from moetune.db.storage import Store
from moetune.kernels.errors import InputError

_sweeps, _imports, _decisions = schema.sweeps, schema.imports, schema.decisions
_LINEUPS = schema.labels.join(
    schema.release_rows, schema.release_rows.c.release_id == schema.labels.c.release_id
).join(_decisions)


class Bundles(Store):
    def holds_any(self, selection: Selection) -> bool:
        return any(map(self._scalar, _chosen(selection)))

    def read(self, selection: Selection) -> Iterator[Section]:
        """Every row of each selected sweep and import, from one snapshot."""
        chosen = _chosen(selection)
        with self._storage.reading() as connection:
            for table, query in _queries(*chosen, is_whole=selection == Selection()).items():
                rows = connection.execute(query.order_by(table.c.id)).mappings()
                yield table.name, map(dict, rows)
            yield "labels", _labels(connection, _is_owned(_decisions, *chosen), selection.label)

    def add(
        self, name: str, sections: Iterator[Section], user: str, *, has_releases: bool = True
    ) -> Arrival:
        """Store what is new, all or nothing. Raises InputError if the rows do not fit together."""
        cause = Cause(Action.BUNDLE, f"{name} arrived", Author(user))
        with self._storage.turn("import"), self._storage.writing() as connection:
            drop_abandoned(connection)
            loader = Loader(connection, values.storable(name))
            with bars.following(connection, cause) as effects:
                try:
                    for table, rows in sections:
                        loader.add(table, rows)
                except IntegrityError as error:
                    raise InputError(f"its rows contradict each other: {error.orig}") from None
                effects.rows = loader.finish(has_releases=has_releases)
            loader.arrival.moves = effects.moves
            loader.add_labels(cause, has_releases=has_releases)
        return loader.arrival


def _chosen(selection: Selection) -> tuple[Select[Any], Select[Any]]:
    """The ids of the selected sweeps, and of the selected imports."""
    others = selection.without_label()

    def ids(table: Table, name: str) -> Select[Any]:
        placed = table.join(schema.shapes).join(schema.targets)
        chosen = selections.selected(others, table)
        return select(table.c[name]).select_from(placed).where(*chosen).correlate(None)

    sweeps = select(_sweeps.c.id).where(_sweeps.c.id.in_(ids(schema.sweep_shapes, "sweep_id")))
    imported = _imports.c.id.in_(ids(_decisions, "import_id"))
    imports = select(_imports.c.id).where(_imports.c.complete, imported)
    if selection.label is not None:
        # The rows that gave way come too, so that their withdrawal or their bar is known there.
        rows = schema.release_rows
        wanted = rows.c.serves | decisions.WITHDRAWN | _decisions.c.failure.is_not(None)
        owners = (
            select(decisions.OWNER)
            .select_from(decisions.PLACED.join(rows))
            .join(schema.labels, schema.labels.c.release_id == rows.c.release_id)
            .where(schema.labels.c.name == selection.label, wanted)
            .correlate(None)
        )
        sweeps = sweeps.where(_sweeps.c.id.in_(owners))
        imports = imports.where(
            _imports.c.id.in_(owners.with_only_columns(_decisions.c.import_id))
        )
    return sweeps.correlate(None), imports.correlate(None)


def _is_owned(
    table: Table, sweep_ids: Select[Any], import_ids: Select[Any]
) -> ColumnElement[bool]:
    owners = {"sweep_id": sweep_ids, "kept_for": sweep_ids, "import_id": import_ids}
    return or_(*(table.c[name].in_(ids) for name, ids in owners.items() if name in table.c))


def _queries(
    sweep_ids: Select[Any], import_ids: Select[Any], *, is_whole: bool
) -> dict[Table, Select[Any]]:
    def owned(table: Table) -> Select[Any]:
        return select(table).where(_is_owned(table, sweep_ids, import_ids))

    def ids_in(queries: list[Select[Any]], name: str) -> Any:
        columns = ((query, query.selected_columns.get(name)) for query in queries)
        return union(*(q.with_only_columns(c) for q, c in columns if c is not None))

    users = [owned(table) for table in (schema.sweep_shapes, schema.trials, _decisions)]
    # Any run's check can bar these rows, so it comes along even if its sweep does not.
    concerns = true() if is_whole else bars.in_families_of(ids_in(users, "shape_id"))
    checks = (
        select(*schema.verdicts.c["run", "target_id", "shape_id", "candidate_id", "failure"])
        .add_columns(bars.IS_WITHDRAWN.label("withdrawn"))
        .select_from(schema.verdicts.join(schema.shapes).outerjoin(_sweeps))
        .where(concerns)
        .correlate(None)
    )

    def used(table: Table, name: str) -> Select[Any]:
        return select(table).where(table.c.id.in_(ids_in([*users, checks], name)))

    sweeps = select(_sweeps, SIZE.label("size")).where(_sweeps.c.id.in_(sweep_ids))
    shipped = schema.shipped_tables.c.id.in_(sweeps.with_only_columns(_sweeps.c.shipped_table_id))
    rechecks = select(schema.rechecks, schema.trials.c.sweep_id).join(schema.trials)
    return {
        schema.targets: used(schema.targets, "target_id"),
        schema.shapes: used(schema.shapes, "shape_id"),
        schema.candidates: used(schema.candidates, "candidate_id"),
        schema.shipped_tables: select(schema.shipped_tables).where(shipped),
        _sweeps: sweeps,
        _imports: select(_imports).where(_imports.c.id.in_(import_ids)),
        schema.sweep_shapes: owned(schema.sweep_shapes),
        schema.trials: owned(schema.trials),
        schema.rechecks: rechecks.where(schema.trials.c.sweep_id.in_(sweep_ids)),
        schema.verdicts: checks,
        _decisions: owned(_decisions),
        schema.events: owned(schema.events).where(schema.events.c.label.is_(None)),
        schema.benches: owned(schema.benches),
    }


def _labels(
    connection: Connection, is_bundled: ColumnElement[bool], named: str | None
) -> Iterator[Row]:
    """The `named` label, and each other that serves only bundled rows."""
    labels, rows = schema.labels.c, schema.release_rows.c
    query = (
        select(labels.name, labels.reviewed, rows.decision_id, rows.serves)
        .add_columns(is_bundled.label("is_bundled"))
        .select_from(_LINEUPS)
        .order_by(labels.name, rows.id)
    )
    for (name, reviewed), group in groupby(connection.execute(query), lambda row: row[:2]):
        entries = list(group)
        lineup = [entry.decision_id for entry in entries if entry.is_bundled]
        if lineup and (name == named or all(e.is_bundled for e in entries if e.serves)):
            yield {"name": name, "reviewed": reviewed, "lineup": lineup}
