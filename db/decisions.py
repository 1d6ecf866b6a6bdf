"""Reads decisions, which are the rows of every table: measured, imported or kept."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from moetune.db import values
from moetune.db.changes import Subject
from moetune.db.records import ShapeState, Winner
from moetune.db.schema import candidates, decisions, imports, shapes, sweep_shapes, sweeps, targets
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.results import Baseline, BaselineKind
from moetune.kernels.table import parse_row

MEASURED = decisions.c.sweep_id.is_not(None)
# The sweep that measured a row, or that kept it from its baseline.
OWNER = func.coalesce(decisions.c.sweep_id, decisions.c.kept_for)
PLACED = (
    decisions.join(shapes)
    .join(targets)
    .outerjoin(sweeps, sweeps.c.id == OWNER)
    .outerjoin(imports, imports.c.id == decisions.c.import_id)
)
WITHDRAWN = decisions.c.withdrawn | func.coalesce(sweeps.c.withdrawn, imports.c.withdrawn)
# Measured before imported before kept, and then the newest. A table's first row is its newest.
PRECEDENCE = (
    MEASURED.desc(),
    decisions.c.kept_for.is_(None).desc(),
    decisions.c.decided_at.desc(),
    decisions.c.id.desc(),
)
WINNERS = select(
    *(column for column in decisions.c if column.name != "withdrawn"),
    WITHDRAWN.label("withdrawn"),
    sweeps.c.label,
    *values.SHAPE_COLUMNS,
    *values.TARGET_COLUMNS,
    values.CANDIDATE_COLUMN,
).select_from(PLACED.join(candidates))


def read(connection: Connection, *conditions: ColumnElement[bool]) -> list[Winner]:
    """The rows that meet the conditions, in order of precedence."""
    query = WINNERS.where(*conditions).order_by(*PRECEDENCE)
    return [read_winner(row) for row in connection.execute(query)]


def of(subject: Subject) -> ColumnElement[bool]:
    """The condition for the rows of an import, or those that a sweep measured or kept."""
    if subject.kind == "import":
        return decisions.c.import_id == subject.number
    return (decisions.c.sweep_id == subject.number) | (decisions.c.kept_for == subject.number)


def read_winner(row: Any) -> Winner:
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


def keep_baselines(connection: Connection, sweep_id: int) -> bool:
    """Store the `--baseline` rows of a sweep's failed shapes, and say whether there are new ones.

    They stand in for the missing winners, so that the sweep's table loses no deployed key.
    """
    kept = select(decisions.c.shape_id).filter_by(kept_for=sweep_id)
    failed = connection.execute(
        select(sweep_shapes, *values.SHAPE_COLUMNS, targets.c.backend)
        .select_from(sweep_shapes.join(shapes).join(targets))
        .where(sweep_shapes.c.sweep_id == sweep_id, sweep_shapes.c.shape_id.not_in(kept))
        .where(sweep_shapes.c.state == ShapeState.FAILED.value)
    ).all()
    if not failed:
        return False
    options = connection.scalar(select(sweeps.c.options).filter_by(id=sweep_id))
    stored = []
    # Last row first, as for an import.
    for cells in reversed(options.get("baseline_cells", ())):
        try:
            row = parse_row(cells, line=0)
        except InputError:  # An earlier version may have stored it, and must still open.
            continue
        for part in failed:
            rules = values.rules_of(part.backend)
            if values.row_key(rules, values.read_shape(part)) == values.row_key(rules, row.shape):
                candidate = rules.candidate_of(row) or row.candidate
                stored.append(
                    {
                        "shape_id": part.shape_id,
                        "target_id": part.target_id,
                        "candidate_id": values.candidate_id(connection, candidate),
                        "us": row.us,
                        "cells": [*cells.items()],
                    }
                )
    if stored:
        same = {"is_default": False, "patched": False, "serves": True, "stage_us": []}
        connection.execute(decisions.insert().values(kept_for=sweep_id, **same), stored)
    return bool(stored)


def _read_baseline(stored: Mapping[str, Any]) -> Baseline:
    candidate = Candidate.from_columns(stored["candidate"])
    return Baseline(BaselineKind(stored["kind"]), candidate, stored["us"])
