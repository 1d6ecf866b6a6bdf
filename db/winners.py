"""Decisions, measured and imported."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, exists, func, select

from moetune.db import values, verdicts
from moetune.db.records import ImportedRow, Selection, ShapeState, Target, Winner
from moetune.db.schema import candidates, decisions, imports, shapes, sweep_shapes, sweeps, targets
from moetune.db.storage import Storage
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Baseline, BaselineKind, Decision, Device
from moetune.kernels.shapes import SHAPE_KINDS

_MEASURED = decisions.c.import_id.is_(None)
_DECISIONS = select(
    decisions,
    sweeps.c.label,
    verdicts.FAILURE.label("failure"),
    *values.SHAPE_COLUMNS,
    *values.TARGET_COLUMNS,
    values.CANDIDATE_COLUMN,
).select_from(decisions.join(shapes).join(targets).join(candidates).outerjoin(sweeps))
_NEWEST = (
    select(func.max(decisions.c.id))
    .select_from(decisions.join(shapes).join(targets))
    .where(decisions.c.serves)
    .group_by(decisions.c.shape_id, decisions.c.target_id, _MEASURED, decisions.c.patched)
    .correlate(None)
)
_NEWEST_STOCK = _NEWEST.where(~decisions.c.patched)
_PRECEDENCE = (_MEASURED.desc(), decisions.c.id.desc())


class Winners:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def add(
        self, sweep_id: int, target: Target, decision: Decision, error: float | None = None
    ) -> None:
        """Store a sweep's decision in place of any that it made before, and finish the shape."""
        self.add_together(sweep_id, target, {decision: error})

    def add_together(
        self, sweep_id: int, target: Target, errors: Mapping[Decision, float | None]
    ) -> None:
        """As `add`, all or nothing, so that no shape is left with half of its decisions."""
        with self._storage.writing() as connection:
            for decision, error in errors.items():
                _add_measured(connection, sweep_id, target, decision, error)

    def add_import(self, backend: str, name: str, rows: Sequence[ImportedRow]) -> bool:
        """Store a table as the newest import, all or nothing. False if it was stored before.

        Among its rows for one device and shape, the first that serves wins.
        """
        content = [backend, *((row.arch, row.cu_num, row.serves, dict(row.cells)) for row in rows)]
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        with self._storage.writing() as connection:
            earlier = connection.scalar(select(imports.c.id).where(imports.c.digest == digest))
            if earlier is not None:
                if earlier == connection.scalar(select(func.max(imports.c.id))):
                    return False
                connection.execute(decisions.delete().filter_by(import_id=earlier))
                connection.execute(imports.delete().filter_by(id=earlier))
            table = {"name": values.storable(name), "digest": digest, "created_at": time.time()}
            import_id = connection.execute(imports.insert(), table).lastrowid
            # Last row first: then the newest decision wins, within a table as between tables.
            stored = [_imported(connection, backend, import_id, row) for row in reversed(rows)]
            if stored:
                connection.execute(decisions.insert(), stored)
        return earlier is None

    def find(self, selection: Selection, *, patched: bool = False) -> list[Winner]:
        """Each selected target and shape's newest measured and newest imported decision.

        They come in order of precedence: measured before imported, newest first, and a
        table's rows as written. So the first one for a key is the one that serves. With
        `patched`, a sweep's patched decision takes the place of its stock one. A candidate whose
        latest check failed is passed over, unless the selection names its sweep.
        """
        newest = (_NEWEST if patched else _NEWEST_STOCK).where(
            *values.selected(selection, decisions)
        )
        if selection.sweep_id is None:
            newest = newest.where(verdicts.FAILURE.is_(None))
        query = _DECISIONS.where(decisions.c.id.in_(newest)).order_by(*_PRECEDENCE)
        chosen: dict[tuple[int, int, bool], Winner] = {}
        with self._storage.reading() as connection:
            for row in connection.execute(query):
                place = (row.shape_id, row.target_id, row.import_id is None)
                if place not in chosen or (row.patched and row.sweep_id == chosen[place].sweep_id):
                    chosen[place] = _read_winner(row)
        return list(chosen.values())

    def layer_sizes(self, kind: str) -> list[dict[str, int]]:
        """The sizes, token count aside, of each layer that has a winner. Reads no winner."""
        decided = exists().where(decisions.c.shape_id == shapes.c.id, decisions.c.serves)
        query = select(shapes.c.layer).where(shapes.c.kind == kind, decided).distinct()
        names = [name for name in SHAPE_KINDS[kind].SIZE_COLUMNS if name != "token"]
        with self._storage.reading() as connection:
            layers = [layer.split()[1:] for layer in connection.scalars(query)]
        return [dict(zip(names, map(int, sizes), strict=True)) for sizes in layers]

    def imported_rows(self, selection: Selection) -> list[Winner]:
        """Every selected row, serving or not: newest table first, and its rows as written."""
        query = _DECISIONS.where(~_MEASURED, *values.selected(selection, decisions))
        with self._storage.reading() as connection:
            return [_read_winner(row) for row in connection.execute(query.order_by(*_PRECEDENCE))]


def _add_measured(
    connection: Connection, sweep_id: int, target: Target, decision: Decision, error: float | None
) -> None:
    place = {"sweep_id": sweep_id, "shape_id": values.shape_id(connection, decision.shape)}
    connection.execute(decisions.delete().filter_by(**place, patched=decision.patched))
    row = {
        **place,
        "target_id": values.target_id(connection, target),
        "candidate_id": values.candidate_id(connection, decision.candidate),
        "us": decision.us,
        "default_us": decision.default_us,
        "is_default": decision.is_default,
        "stage_us": list(decision.stage_us),
        "error": error,
        "patched": decision.patched,
        "serves": True,
        "cells": [],
        "baseline": decision.baseline and _baseline_json(decision.baseline),
        "noise": decision.noise,
        "peer": decision.peer,
        "peer_us": decision.peer_us,
    }
    connection.execute(decisions.insert(), row)
    verdicts.add(connection, row, failure=None)
    done = sweep_shapes.update().values(state=ShapeState.DONE.value, reason="")
    connection.execute(done.filter_by(**place))


def _imported(
    connection: Connection, backend: str, import_id: int, row: ImportedRow
) -> dict[str, Any]:
    target = Target(backend, Device(row.arch, row.cu_num, name="", software=""))
    return {
        "import_id": import_id,
        "shape_id": values.shape_id(connection, row.shape),
        "target_id": values.target_id(connection, target),
        "candidate_id": values.candidate_id(connection, row.candidate),
        "us": row.us,
        "is_default": False,
        "stage_us": [],
        "patched": False,
        "serves": row.serves,
        "line": row.line,
        "cells": list(row.cells.items()),
    }


def _read_winner(row: Row[Any]) -> Winner:
    return Winner(
        id=row.id,
        target=values.read_target(row),
        shape=values.read_shape(row),
        candidate=values.read_candidate(row),
        us=row.us,
        default_us=row.default_us,
        is_default=row.is_default,
        stage_us=tuple(row.stage_us),
        error=row.error,
        patched=row.patched,
        sweep_id=row.sweep_id,
        label=row.label,
        import_id=row.import_id,
        line=row.line,
        cells=dict(row.cells),
        baseline=row.baseline and _read_baseline(row.baseline),
        noise=row.noise,
        peer=row.peer,
        peer_us=row.peer_us,
        failure=row.failure,
    )


def _baseline_json(baseline: Baseline) -> dict[str, Any]:
    candidate = baseline.candidate.columns()
    return {"kind": baseline.kind.value, "candidate": candidate, "us": baseline.us}


def _read_baseline(stored: Mapping[str, Any]) -> Baseline:
    candidate = Candidate.from_columns(stored["candidate"])
    return Baseline(BaselineKind(stored["kind"]), candidate, stored["us"])
