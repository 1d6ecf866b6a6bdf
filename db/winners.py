"""Stores and finds winners, both measured and imported."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, exists, func, select

from moetune.db import bars, selections, values
from moetune.db.changes import Author, Subject
from moetune.db.decisions import MEASURED, PLACED, PRECEDENCE, WINNERS, WITHDRAWN, of, read_winner
from moetune.db.records import Check, Selection, ShapeState, Target, Winner
from moetune.db.schema import (
    decisions,
    imports,
    labels,
    layer_notes,
    release_rows,
    releases,
    shapes,
    sweep_shapes,
    targets,
)
from moetune.db.storage import Store
from moetune.kernels.results import Baseline, Decision
from moetune.kernels.shapes import SHAPE_KINDS

_UNBARRED = decisions.c.failure.is_(None)
# A barred row is ranked apart, so that it hides no older one.
_RANK = func.row_number().over(
    partition_by=(*decisions.c["shape_id", "target_id", "patched"], MEASURED, _UNBARRED),
    order_by=PRECEDENCE[1:],
)
_NOTES = select(layer_notes.c.content).select_from(layer_notes.join(shapes).join(targets))
_LATEST = select(func.max(decisions.c.decided_at))
_OF_RELEASE = releases.c.id == release_rows.c.release_id
# What counts where no label, sweep or import is named.
_COUNTS = ~WITHDRAWN & (MEASURED | imports.c.complete)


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
        passes = [Check(target, each.shape, each.candidate, None) for each in errors]
        with self._storage.writing() as connection:
            for decision, error in errors.items():
                _add_measured(connection, sweep_id, target, decision, error)
            bars.add(connection, passes, Subject("sweep", sweep_id), Author.here())

    def find(
        self, selection: Selection, *, patched: bool = False, limit: int | None = None
    ) -> list[Winner]:
        """The same as `usable`, but of a named sweep every winner, even if barred or withdrawn."""
        if selection.sweep_id is None:
            return self.usable(selection, patched=patched, limit=limit)
        return self._newest(selection, selections.selected(selection, decisions), patched, limit)

    def usable(
        self, selection: Selection, *, patched: bool = False, limit: int | None = None
    ) -> list[Winner]:
        """Each selected target and shape's newest measured and newest imported decision.

        They come in order of precedence, so the first one for a key is the active one. In a
        label, that is the order of its release. Elsewhere it is measured before imported, and
        newest first. With `patched`, a sweep's patched decision takes the place of its stock
        one. A decision that is barred or withdrawn is passed over.
        """
        return self._newest(selection, [*_selected(selection), _UNBARRED], patched, limit)

    def table_rows(self, selection: Selection) -> list[Winner]:
        """All that an export needs, from one snapshot and in order of precedence.

        That is both tiers, an import's every row, and the barred rows that would have served.
        """
        conditions = _selected(selection, with_barred=True)
        if selection.label is None:
            conditions.append(~MEASURED | _is_newest([*conditions, MEASURED]))
        return self._read(WINNERS.where(*conditions).order_by(*_order(selection)))

    def former_rows(self, selection: Selection) -> list[Winner]:
        """The row that a label has had last of each backend, in any release. Newest first."""
        assert selection.label is not None
        had = (
            select(func.max(decisions.c.id))
            .select_from(PLACED.join(release_rows).join(releases, _OF_RELEASE))
            .where(releases.c.label == selection.label)
            .where(*selections.selected(selection.without_label(), decisions))
            .group_by(targets.c.backend, shapes.c.kind, MEASURED)
        )
        query = WINNERS.where(decisions.c.id.in_(had.correlate(None)))
        return self._read(query.order_by(*PRECEDENCE))

    def rivals(self, sweep_id: int, *, patched: bool = False) -> list[Winner]:
        """The measured winners of any sweep for this sweep's layers, in `find`'s order."""
        own, tuned = sweep_shapes.alias(), shapes.alias()
        layers = select(tuned.c.layer).join(own).where(own.c.sweep_id == sweep_id)
        conditions = [MEASURED, _COUNTS, shapes.c.layer.in_(layers), _UNBARRED]
        return self._newest(Selection(), conditions, patched, None)

    def tallies(self, selection: Selection) -> list[Tally]:
        """How many decisions are selected, superseded ones included. Reads no winner."""
        group = (decisions.c.target_id, shapes.c.kind, decisions.c.patched)
        counted = select(*group, func.count().label("decisions")).select_from(PLACED)
        counts = counted.where(*_selected(selection)).group_by(*group).subquery()
        rows = self._rows(select(counts, *values.TARGET_COLUMNS).join(targets))
        return [Tally(values.read_target(r), r.kind, r.patched, r.decisions) for r in rows]

    def layer_sizes(self, kind: str) -> list[dict[str, int]]:
        """The sizes, token count aside, of each layer that has a winner. Reads no winner."""
        decided = exists().where(
            decisions.c.shape_id == shapes.c.id,
            decisions.c.serves,
            ~decisions.c.withdrawn,
            decisions.c.sweep_id.not_in(selections.WITHDRAWN_SWEEPS) & MEASURED
            | decisions.c.import_id.in_(selections.LIVE_IMPORTS),
        )
        query = select(shapes.c.layer).where(shapes.c.kind == kind, decided).distinct()
        names = [name for name in SHAPE_KINDS[kind].SIZE_COLUMNS if name != "token"]
        layers = [row.layer.split()[1:] for row in self._rows(query)]
        return [dict(zip(names, map(int, sizes), strict=True)) for sizes in layers]

    def imported_rows(self, selection: Selection) -> list[Winner]:
        """Every usable row, active or not: newest table first, and its rows as written."""
        conditions = [decisions.c.import_id.is_not(None), *_selected(selection), _UNBARRED]
        return self._read(WINNERS.where(*conditions).order_by(*_order(selection)))

    def _newest(
        self,
        selection: Selection,
        conditions: Iterable[ColumnElement[bool]],
        patched: bool,
        limit: int | None,
    ) -> list[Winner]:
        conditions = [
            *conditions,
            decisions.c.serves,
            *([] if patched else [~decisions.c.patched]),
        ]
        query = WINNERS.where(_is_newest(conditions)).order_by(*_order(selection))
        return top_rows(self._read(query.limit(limit)), patched=patched)

    def _read(self, query: Select[Any]) -> list[Winner]:
        with self._storage.reading() as connection:
            return [read_winner(row) for row in connection.execute(query)]


def top_rows(rows: Iterable[Winner], *, patched: bool) -> list[Winner]:
    """Of rows in order of precedence, the first of each target, shape and origin in one tier."""
    chosen: dict[tuple[object, ...], Winner] = {}
    for row in rows:
        if row.serves and (patched or not row.patched):
            first = chosen.setdefault(place := (row.shape, row.target, row.sweep_id is None), row)
            if row.patched and row.sweep_id == first.sweep_id:
                chosen[place] = row
    return list(chosen.values())


def _is_newest(conditions: Iterable[ColumnElement[bool]]) -> ColumnElement[bool]:
    ranks = select(decisions.c.id, _RANK.label("rank")).select_from(PLACED)
    ranked = ranks.where(*conditions).subquery()
    return decisions.c.id.in_(select(ranked.c.id).where(ranked.c.rank == 1))


def _selected(selection: Selection, *, with_barred: bool = False) -> list[ColumnElement[bool]]:
    conditions = selections.selected(selection.without_label(), decisions, with_sweep=False)
    if selection.sweep_id is not None:
        # A sweep that is withdrawn as a whole can still be asked for by its id.
        conditions += [of(Subject("sweep", selection.sweep_id)), ~decisions.c.withdrawn]
    if selection.label is not None:
        serves = release_rows.c.serves
        wanted = serves | ~(_UNBARRED | WITHDRAWN) if with_barred else serves
        conditions.append(_place_in(selection.label).where(wanted).exists())
    elif selection.import_id is not None:
        conditions += [imports.c.complete, ~decisions.c.withdrawn]
    elif selection.sweep_id is None:
        conditions.append(_COUNTS)
    return conditions


def _order(selection: Selection) -> tuple[Any, ...]:
    return (
        PRECEDENCE if selection.label is None else (_place_in(selection.label).scalar_subquery(),)
    )


def _place_in(label: str) -> Select[Any]:
    """A decision's place in the line-up of a label's release."""
    release_id = select(labels.c.release_id).filter_by(name=label).scalar_subquery()
    return (
        select(release_rows.c.id)
        .where(release_rows.c.decision_id == decisions.c.id)
        .where(release_rows.c.release_id == release_id)
        .correlate_except(release_rows)
    )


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
    done = sweep_shapes.update().values(state=ShapeState.DONE.value, reason="")
    connection.execute(done.filter_by(**place))


def _baseline_json(baseline: Baseline) -> dict[str, Any]:
    candidate = baseline.candidate.columns()
    return {"kind": baseline.kind.value, "candidate": candidate, "us": baseline.us}
