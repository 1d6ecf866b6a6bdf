"""Stores and finds winners, both measured and imported."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, exists, func, select

from moetune.db import values, verdicts
from moetune.db.records import Selection, ShapeState, SweepStatus, Target, Winner
from moetune.db.schema import (
    candidates,
    decisions,
    imports,
    layer_notes,
    shapes,
    sweep_shapes,
    sweeps,
    targets,
)
from moetune.db.storage import Store
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Baseline, BaselineKind, Decision
from moetune.kernels.shapes import SHAPE_KINDS

_MEASURED = decisions.c.import_id.is_(None)
_PLACED = decisions.join(shapes).join(targets).outerjoin(sweeps)
_DECISIONS = select(
    decisions,
    sweeps.c.label,
    verdicts.FAILURE.label("failure"),
    *values.SHAPE_COLUMNS,
    *values.TARGET_COLUMNS,
    values.CANDIDATE_COLUMN,
).select_from(_PLACED.join(candidates))
# The one rule for which decision is active: measured before imported, and then the newest.
_PRECEDENCE = (_MEASURED.desc(), decisions.c.decided_at.desc(), decisions.c.id.desc())
_RANK = func.row_number().over(
    partition_by=(decisions.c.shape_id, decisions.c.target_id, _MEASURED, decisions.c.patched),
    order_by=_PRECEDENCE[1:],
)
_NOTES = select(layer_notes.c.content).select_from(layer_notes.join(shapes).join(targets))
_LATEST = select(func.max(decisions.c.decided_at))
_IN_LIVE_IMPORT = decisions.c.import_id.in_(
    select(imports.c.id).where(imports.c.complete, ~imports.c.withdrawn)
)
_COUNTS = _IN_LIVE_IMPORT | (_MEASURED & decisions.c.sweep_id.not_in(values.WITHDRAWN_SWEEPS))
# A finished sweep that is resumed for its failed shapes keeps its earlier winners active.
_FINISHED = (sweeps.c.status == SweepStatus.DONE.value) | (
    decisions.c.decided_at <= sweeps.c.finished_at
)


class Tally(NamedTuple):
    """The number of stored decisions of one target, kind of shape and tier."""

    target: Target
    kind: str
    patched: bool
    decisions: int


class Winners(Store):
    def add(
        self, sweep_id: int, target: Target, decision: Decision, error: float | None = None
    ) -> None:
        """Store a sweep's decision in place of any that it made before, and finish the shape."""
        self.add_together(sweep_id, target, {decision: error})

    def add_together(
        self, sweep_id: int, target: Target, errors: Mapping[Decision, float | None]
    ) -> None:
        """Store several decisions in one transaction, so that no shape has only some of them."""
        with self._storage.writing() as connection:
            for decision, error in errors.items():
                _add_measured(connection, sweep_id, target, decision, error)

    def find(
        self, selection: Selection, *, patched: bool = False, limit: int | None = None
    ) -> list[Winner]:
        """Each selected target and shape's newest measured and newest imported decision.

        They come in order of precedence: measured before imported, newest first, and a
        table's rows as written. So the first one for a key is the active one. With
        `patched`, a sweep's patched decision takes the place of its stock one. A withdrawn
        decision, or one whose latest check failed, is passed over unless its sweep is named.
        """
        conditions = _selected(selection)
        if selection.sweep_id is None:
            conditions.append(verdicts.FAILURE.is_(None))
        return self._newest(conditions, patched, limit)

    def rivals(self, sweep_id: int, *, patched: bool = False) -> list[Winner]:
        """The measured winners of any sweep for this sweep's layers, in `find`'s order."""
        own, tuned = sweep_shapes.alias(), shapes.alias()
        layers = select(tuned.c.layer).join(own).where(own.c.sweep_id == sweep_id)
        conditions = [_MEASURED, _COUNTS, shapes.c.layer.in_(layers), verdicts.FAILURE.is_(None)]
        return self._newest(conditions, patched, None)

    def _newest(
        self, conditions: Iterable[ColumnElement[bool]], patched: bool, limit: int | None
    ) -> list[Winner]:
        if not patched:
            conditions = [*conditions, ~decisions.c.patched]
        ranked = (
            select(decisions.c.id, _RANK.label("rank"))
            .select_from(_PLACED)
            .where(decisions.c.serves, *conditions)
            .subquery()
        )
        newest = select(ranked.c.id).where(ranked.c.rank == 1)
        query = _DECISIONS.where(decisions.c.id.in_(newest)).order_by(*_PRECEDENCE).limit(limit)
        chosen: dict[tuple[int, int, bool], Winner] = {}
        with self._storage.reading() as connection:
            for row in connection.execute(query):
                place = (row.shape_id, row.target_id, row.import_id is None)
                if place not in chosen or (row.patched and row.sweep_id == chosen[place].sweep_id):
                    chosen[place] = _read_winner(row)
        return list(chosen.values())

    def tallies(self, selection: Selection) -> list[Tally]:
        """How many decisions are selected, superseded ones included. Reads no winner."""
        group = (decisions.c.target_id, shapes.c.kind, decisions.c.patched)
        counted = select(*group, func.count().label("decisions")).select_from(_PLACED)
        counts = counted.where(*_selected(selection)).group_by(*group).subquery()
        rows = self._rows(select(counts, *values.TARGET_COLUMNS).join(targets))
        return [Tally(values.read_target(r), r.kind, r.patched, r.decisions) for r in rows]

    def layer_sizes(self, kind: str) -> list[dict[str, int]]:
        """The sizes, token count aside, of each layer that has a winner. Reads no winner."""
        decided = exists().where(decisions.c.shape_id == shapes.c.id, decisions.c.serves, _COUNTS)
        query = select(shapes.c.layer).where(shapes.c.kind == kind, decided).distinct()
        names = [name for name in SHAPE_KINDS[kind].SIZE_COLUMNS if name != "token"]
        layers = [row.layer.split()[1:] for row in self._rows(query)]
        return [dict(zip(names, map(int, sizes), strict=True)) for sizes in layers]

    def imported_rows(self, selection: Selection) -> list[Winner]:
        """Every selected row, active or not: newest table first, and its rows as written."""
        query = _DECISIONS.where(_IN_LIVE_IMPORT, *values.selected(selection, decisions))
        with self._storage.reading() as connection:
            return [_read_winner(row) for row in connection.execute(query.order_by(*_PRECEDENCE))]


def _selected(selection: Selection) -> list[ColumnElement[bool]]:
    conditions = values.selected(selection, decisions)
    if selection.sweep_id is None:
        conditions.append(_COUNTS)
    if selection.label is not None:
        conditions.append(_FINISHED)
    return conditions


def _add_measured(
    connection: Connection, sweep_id: int, target: Target, decision: Decision, error: float | None
) -> None:
    place = {"sweep_id": sweep_id, "shape_id": values.shape_id(connection, decision.shape)}
    connection.execute(decisions.delete().filter_by(**place, patched=decision.patched))
    noted = [*values.is_shape(decision.shape.layer()), *values.is_target(target)]
    row = {
        **{name: value for name, value in vars(decision).items() if name in decisions.c},
        **place,
        "target_id": values.target_id(connection, target),
        "candidate_id": values.candidate_id(connection, decision.candidate),
        "error": error,
        "serves": True,
        "cells": [],
        "baseline": decision.baseline and _baseline_json(decision.baseline),
        "layer_notes": connection.scalar(_NOTES.where(*noted)),
        # It is the newest even if the clock has been set back.
        "decided_at": max(time.time(), connection.scalar(_LATEST) or 0),
    }
    connection.execute(decisions.insert(), row)
    verdicts.add(connection, row, failure=None)
    done = sweep_shapes.update().values(state=ShapeState.DONE.value, reason="")
    connection.execute(done.filter_by(**place))


def _read_winner(row: Row[Any]) -> Winner:
    return values.read_record(
        Winner,
        row,
        target=values.read_target(row),
        shape=values.read_shape(row),
        candidate=values.read_candidate(row),
        stage_us=tuple(row.stage_us),
        cells=dict(row.cells),
        baseline=row.baseline and _read_baseline(row.baseline),
    )


def _baseline_json(baseline: Baseline) -> dict[str, Any]:
    candidate = baseline.candidate.columns()
    return {"kind": baseline.kind.value, "candidate": candidate, "us": baseline.us}


def _read_baseline(stored: Mapping[str, Any]) -> Baseline:
    candidate = Candidate.from_columns(stored["candidate"])
    return Baseline(BaselineKind(stored["kind"]), candidate, stored["us"])
