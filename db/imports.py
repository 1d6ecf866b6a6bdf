"""Imported tables. Each is stored in short transactions, and shows to readers all at once."""

import hashlib
import json
import time
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, func, select

from moetune.db import bars, values
from moetune.db.records import StoredImport, Target
from moetune.db.schema import candidates, decisions, imports, shapes, targets
from moetune.db.storage import Store
from moetune.kernels.results import Device
from moetune.kernels.table import TableRow

ROWS_PER_TRANSACTION = 4000

# A table's row, and whether it serves calls.
_Entry = tuple[TableRow, bool]


def _id_in(table: Table) -> Any:
    """The id of the row whose columns are bound as `TABLE_COLUMN`."""
    named = (c == bindparam(f"{table.name}_{c.name}") for c in table.c if c.name != "id")
    return select(table.c.id).where(*named).scalar_subquery()


_INSERT = decisions.insert().values(
    is_default=False,
    patched=False,
    stage_us=[],
    shape_id=_id_in(shapes),
    target_id=_id_in(targets),
    candidate_id=_id_in(candidates),
)


class Imports(Store):
    def add(
        self, backend: str, name: str, rows: Sequence[TableRow], idle: Collection[int] = ()
    ) -> tuple[StoredImport, bool]:
        """Store a table as the newest import, and say whether it is new.

        One that was stored before stays as it is. Among a table's rows for one device and shape,
        the first that serves wins. Those whose places are in `idle` are kept for export alone.
        """
        entries = [(row, place not in idle) for place, row in enumerate(rows)]
        digest = _digest(backend, entries)
        # With imports taking turns, their decisions' ids are in order.
        with self._storage.turn("import"):
            if earlier := self._stored(imports.c.digest == digest):
                return earlier[0], False
            with self._storage.writing() as connection:
                drop_abandoned(connection)
                table = imports.insert().values(name=values.storable(name), digest=digest)
                started = table.values(created_at=time.time(), complete=False)
                import_id = connection.execute(started).lastrowid
            # Last row first: then the newest decision wins, within a table as between tables.
            backwards = entries[::-1]
            for start in range(0, len(rows), ROWS_PER_TRANSACTION):
                self._add_rows(backend, import_id, backwards[start : start + ROWS_PER_TRANSACTION])
            with self._storage.writing() as connection:
                bars.mark(connection, only=decisions.c.import_id == import_id)
                connection.execute(imports.update().filter_by(id=import_id).values(complete=True))
        return self._stored(imports.c.id == import_id)[0], True

    def newest_first(self) -> list[StoredImport]:
        return self._stored()

    def _add_rows(self, backend: str, import_id: int, entries: Sequence[_Entry]) -> None:
        """Store a batch. It is converted before the transaction, so that others can write."""
        rows = [row for row, _ in entries]
        spelled = {
            shapes: [values.shape_row(row.shape) for row in rows],
            candidates: [values.candidate_row(row.candidate) for row in rows],
            targets: [
                values.target_row(Target(backend, Device(r.gfx, r.cu_num, r.device_name, "")))
                for r in rows
            ],
        }
        stored: list[dict[str, Any]] = [
            {"us": row.us, "serves": serves, "line": row.line, "cells": [*row.cells.items()]}
            for row, serves in entries
        ]
        distinct = {}
        for table, own in spelled.items():
            distinct[table] = list({tuple(row.values()): row for row in own}.values())
            for decision, row in zip(stored, own, strict=True):
                decision.update({f"{table.name}_{name}": cell for name, cell in row.items()})
        with self._storage.writing() as connection:
            for table, own in distinct.items():
                connection.execute(table.insert().prefix_with("OR IGNORE"), own)
            connection.execute(_INSERT.values(import_id=import_id), stored)

    def _stored(self, *conditions: ColumnElement[bool]) -> list[StoredImport]:
        own = select(func.count()).where(decisions.c.import_id == imports.c.id)
        backend = own.with_only_columns(targets.c.backend).select_from(decisions.join(targets))
        query = (
            select(imports, own.label("rows"), backend.limit(1).label("backend"))
            .add_columns(own.where(decisions.c.withdrawn).label("withdrawn_rows"))
            .where(imports.c.complete, *conditions)
            .order_by(imports.c.id.desc())
        )
        return [values.read_record(StoredImport, row) for row in self._rows(query)]


def drop_abandoned(connection: Connection) -> None:
    """Delete incomplete imports. The caller holds the import lock, so none is under way."""
    abandoned = select(imports.c.id).where(~imports.c.complete)
    connection.execute(decisions.delete().where(decisions.c.import_id.in_(abandoned)))
    connection.execute(imports.delete().where(~imports.c.complete))


def _digest(backend: str, entries: Sequence[_Entry]) -> str:
    """A table's SHA-256. A CSV's rows are hashed by their cells, which say everything."""
    digest = hashlib.sha256(f"[{json.dumps(backend)}".encode())
    for row, serves in entries:
        content: list[Any] = [row.gfx, row.cu_num, serves, dict(row.cells)]
        if "token" not in row.cells:
            content += [row.device_name, row.shape.columns(), row.candidate.columns()]
        digest.update(f", {json.dumps(content)}".encode())
    digest.update(b"]")
    return digest.hexdigest()
