"""The rows of chosen sweeps and imports, read out of one database and stored in another.

A row is a mapping of plain values. Its references are the ids of the database that it came from.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Select, Table, func, or_, select, union
from sqlalchemy.exc import IntegrityError

from moetune.db import schema, values
from moetune.db.imports import drop_abandoned
from moetune.db.records import Selection, SweepStatus
from moetune.db.storage import Store
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import shape_of

Row = dict[str, Any]
# A table's name and its rows. A table comes after those that it refers to.
Section = tuple[str, Iterable[Row]]

BATCH = 2000
UNFINISHED = "it was not finished when it was bundled"

_sweeps, _imports, _decisions = schema.sweeps, schema.imports, schema.decisions
# A sweep is recognised by its start time. Its size shows whether it has grown since.
_TRIALS, _DECIDED = (
    select(func.count()).where(table.c.sweep_id == _sweeps.c.id).scalar_subquery()
    for table in (schema.trials, _decisions)
)
_SIZE = _TRIALS + _DECIDED


@dataclass
class ImportedIds:
    """Maps a bundle's ids to this database's. The `known` ones had been imported before."""

    sweeps: dict[int, int] = field(default_factory=dict)
    imports: dict[int, int] = field(default_factory=dict)
    known_sweeps: set[int] = field(default_factory=set)
    known_imports: set[int] = field(default_factory=set)


class Bundles(Store):
    def holds_any(self, selection: Selection) -> bool:
        return any(map(self._scalar, _chosen(selection)))

    def read(self, selection: Selection) -> Iterator[Section]:
        """Every row of each selected sweep and import, from one snapshot."""
        with self._storage.reading() as connection:
            for table, query in _queries(*_chosen(selection)).items():
                rows = connection.execute(query.order_by(table.c.id)).mappings()
                yield table.name, map(dict, rows)

    def add(self, name: str, sections: Iterable[Section]) -> ImportedIds:
        """Store what is new, all or nothing. Raises InputError if the rows do not fit together."""
        with self._storage.turn("import"), self._storage.writing() as connection:
            drop_abandoned(connection)
            loader = _Loader(connection, values.storable(name))
            try:
                for table, rows in sections:
                    loader.add(schema.metadata.tables[table], rows)
            except IntegrityError as error:
                raise InputError(f"its rows contradict each other: {error.orig}") from None
            loader.require_whole()
        return loader.imported


def _chosen(selection: Selection) -> tuple[Select[Any], Select[Any]]:
    """The ids of the selected sweeps, and of the selected imports."""

    def ids(table: Table, name: str) -> Select[Any]:
        placed = table.join(schema.shapes).join(schema.targets)
        chosen = values.selected(selection, table)
        return select(table.c[name]).select_from(placed).where(*chosen).correlate(None)

    imported = _imports.c.id.in_(ids(_decisions, "import_id"))
    return ids(schema.sweep_shapes, "sweep_id"), select(_imports.c.id).where(
        _imports.c.complete, imported
    )


def _queries(sweep_ids: Select[Any], import_ids: Select[Any]) -> dict[Table, Select[Any]]:
    def owned(table: Table) -> Select[Any]:
        owners = {"sweep_id": sweep_ids, "import_id": import_ids}
        return select(table).where(
            or_(*(table.c[n].in_(owners[n]) for n in owners if n in table.c))
        )

    def used(table: Table, name: str) -> Select[Any]:
        users = (schema.sweep_shapes, schema.trials, schema.verdicts, _decisions)
        ids = [owned(user).with_only_columns(user.c[name]) for user in users if name in user.c]
        return select(table).where(table.c.id.in_(union(*ids)))

    sweeps = select(_sweeps, _SIZE.label("size")).where(_sweeps.c.id.in_(sweep_ids))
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
        schema.verdicts: owned(schema.verdicts),
        _decisions: owned(_decisions),
        schema.events: owned(schema.events),
    }


class _Loader:
    """Stores a bundle's rows under this database's ids, and passes over what it has already."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.imported = ImportedIds()
        self._connection, self._name, self._now = connection, name, time.time()
        self._ids: dict[str, dict[int, int]] = {
            **{name: {} for name in ("target_id", "shape_id", "candidate_id", "shipped_table_id")},
            "sweep_id": self.imported.sweeps,
            "import_id": self.imported.imports,
        }
        self._started: dict[int, float] = {}
        self._last_trial, self._last_verdict = map(self._last_id, (schema.trials, schema.verdicts))
        self._labels = set(connection.scalars(values.LABELS)) - {None}

    def add(self, table: Table, rows: Iterable[Row]) -> None:
        if (ids := self._ids.get(f"{table.name.removesuffix('s')}_id")) is not None:
            # Other tables refer to these rows, so each is stored alone to learn its id.
            for row in rows:
                if (here := self._add_one(table, row)) is not None:
                    ids[row["id"]] = here
            return
        wanted = (self._translated(table, row) for row in rows if self._is_new(row))
        kept = (row for row in wanted if self._should_store(table, row))
        while batch := list(islice(kept, BATCH)):
            self._connection.execute(table.insert(), batch)

    def require_whole(self) -> None:
        with_shapes, with_rows = (
            set(self._connection.scalars(select(owner).distinct()))
            for owner in (schema.sweep_shapes.c.sweep_id, _decisions.c.import_id)
        )
        sweeps, imports = self.imported.sweeps.values(), self.imported.imports.values()
        if not (with_shapes.issuperset(sweeps) and with_rows.issuperset(imports)):
            raise InputError("has a sweep with no shapes, or an import with no rows")

    def _add_one(self, table: Table, row: Row) -> int | None:
        """The row's id here, or None for a sweep or an import that was imported before."""
        if table is schema.targets:
            return values.intern(self._connection, table, self._translated(table, row))
        if table is schema.shapes:
            return values.shape_id(self._connection, shape_of(row["kind"], row["fields"]))
        if table is schema.candidates:
            return values.candidate_id(self._connection, Candidate.from_columns(row["fields"]))
        if table is schema.shipped_tables:
            return values.shipped_table_id(self._connection, row["content"])
        return self._sweep(row) if table is _sweeps else self._import(row)

    def _sweep(self, row: Row) -> int | None:
        same = select(_sweeps.c.id).where(
            _sweeps.c.created_at == row["created_at"], row["size"] <= _SIZE
        )
        if self._connection.scalar(same):
            self.imported.known_sweeps.add(row["id"])
            return None
        stored = self._translated(_sweeps, row) | {"bundle": self._name, "cancel_requested": False}
        if not SweepStatus(row["status"]).ended:
            stored |= {
                "status": SweepStatus.CANCELLED.value,
                "message": UNFINISHED,
                "ended_at": row["created_at"],
            }
        here = self._insert(_sweeps, row["id"], stored)
        self._started[here] = row["created_at"]
        return here

    def _import(self, row: Row) -> int | None:
        if self._connection.scalar(select(_imports.c.id).filter_by(digest=row["digest"])):
            self.imported.known_imports.add(row["id"])
            return None
        return self._insert(_imports, row["id"], self._translated(_imports, row))

    def _insert(self, table: Table, old_id: int, row: Row) -> int:
        """Insert a row under its old id, or under the next free one if that is higher."""
        new_id = max(old_id, self._last_id(table) + 1)
        self._connection.execute(table.insert(), {**row, "id": new_id})
        return new_id

    def _last_id(self, table: Table) -> int:
        return self._connection.scalar(select(func.max(table.c.id))) or 0

    def _is_new(self, row: Row) -> bool:
        known = self.imported.known_sweeps, self.imported.known_imports
        return row.get("sweep_id") not in known[0] and row.get("import_id") not in known[1]

    def _translated(self, table: Table, row: Row) -> Row:
        stored = {name: row[name] for name in row if name in table.c and name != "id"}
        for name in stored.keys() & self._ids.keys():
            if stored[name] is not None:
                if stored[name] not in self._ids[name]:
                    raise InputError(f"a row of {table.name} has an unknown {name}")
                stored[name] = self._ids[name][stored[name]]
        if table is schema.trials:
            stored["id"] = row["id"] + self._last_trial
        if table is schema.rechecks:
            stored["trial_id"] += self._last_trial
        # A clock that is ahead must not let a row outrank what is done here later.
        for name in ("decided_at", "finished_at"):
            if stored.get(name):
                stored[name] = min(stored[name], self._now)
        return stored

    def _should_store(self, table: Table, row: Row) -> bool:
        """False for a promotion to a label in use here, and for a check with a later one here."""
        if table is schema.events:
            return row["label"] not in self._labels
        if table is _decisions and (row["sweep_id"] is None) == (row["import_id"] is None):
            raise InputError("a decision must belong to either a sweep or an import")
        if table is not schema.verdicts or not self._last_verdict:
            return True
        same = {name: row[name] for name in ("candidate_id", "key", "target_id")}
        later = (
            select(table.c.id)
            .filter_by(**same)
            .join(_sweeps)
            .where(
                table.c.id <= self._last_verdict,
                _sweeps.c.created_at > self._started[row["sweep_id"]],
            )
        )
        return self._connection.scalar(later) is None
