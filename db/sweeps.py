"""Sweeps and their progress."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Update, func, select

from moetune.db import bars, claims, schema, selections, values
from moetune.db.claims import Claim
from moetune.db.decisions import keep_baselines
from moetune.db.gains import gain_from, mean_gain
from moetune.db.records import ShapeProgress, ShapeState, Sweep, SweepStatus, Target
from moetune.db.schema import decisions, layer_notes, shapes, sweep_shapes, sweeps, targets
from moetune.db.storage import Store
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import GATE, Shape

UNFINISHED = (SweepStatus.QUEUED.value, SweepStatus.RUNNING.value)
INTERRUPTED = "its process ended; `moetune resume` or a server carries on with it"

# These are the shapes of `gains.counts_in_mean`.
_IS_NO_GATE = func.json_extract(shapes.c.fields, "$.grounded").is_distinct_from(GATE)
_TIMES = (
    select(
        *decisions.c["sweep_id", "us", "noise"],
        *(func.json_extract(decisions.c.baseline, path) for path in ("$.kind", "$.us")),
        *decisions.c["peer_us", "default_us"],
    )
    .join(shapes)
    .where(~decisions.c.patched, _IS_NO_GATE)
)


class Sweeps(Store):
    def add(
        self,
        planned: Mapping[Shape, Target],
        options: Mapping[str, Any],
        label: str | None = None,
        seconds: Mapping[str, float] | None = None,
        warnings: Sequence[str] = (),
        request_key: str | None = None,
    ) -> Claim:
        """Queue a sweep. It is claimed before any other process can see it."""
        with ExitStack() as on_error:
            with self._storage.writing() as connection:
                row = {
                    "status": SweepStatus.QUEUED.value,
                    "label": label,
                    "message": "",
                    "cancel_requested": False,
                    "created_at": time.time(),
                    "seconds": dict(seconds or {}),
                    "options": dict(options),
                    "warnings": list(warnings),
                    "request_key": request_key,
                }
                sweep_id = connection.execute(sweeps.insert(), row).lastrowid
                _add_shapes(connection, sweep_id, planned)
                claim = on_error.enter_context(Claim(self._storage, sweep_id))
            on_error.pop_all()
        return claim

    def claim(self, sweep_id: int, patience_s: float = claims.PATIENCE_S) -> Claim:
        """Take the right to run a sweep. Raises SweepBusy."""
        self._column(sweep_id, "id")
        return Claim(self._storage, sweep_id, patience_s)

    def get(self, sweep_id: int) -> Sweep:
        """Raises UnknownSweep."""
        self._column(sweep_id, "id")
        return self._with_true_status(self._stored(sweeps.c.id == sweep_id)[0])

    def newest_first(
        self,
        label: str | None = None,
        *,
        own_label: bool = False,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[Sweep]:
        """A `label` keeps the sweeps run under it and, unless `own_label`, those it serves."""
        wanted = select(sweeps.c.id).order_by(sweeps.c.id.desc()).limit(limit).correlate(None)
        if before:
            wanted = wanted.where(sweeps.c.id < before)
        if label is not None:
            own, served = (
                sweeps.c.label == label,
                sweeps.c.id.in_(selections.sweeps_of_label(label)),
            )
            wanted = wanted.where(own if own_label else own | served)
        return [self._with_true_status(sweep) for sweep in self._stored(sweeps.c.id.in_(wanted))]

    def unfinished(self) -> list[Sweep]:
        """The queued and running sweeps, oldest first."""
        stored = self._stored(sweeps.c.status.in_(UNFINISHED))
        found = map(self._with_true_status, reversed(stored))
        return [sweep for sweep in found if not sweep.status.ended]

    def overviews(self, oldest: int, newest: int) -> dict[int, tuple[Target, float | None]]:
        """The first shape's target and the mean gain of each sweep whose id lies in a range.

        The gain is the geometric mean on the stock engine, over all but gates.
        """
        own = sweep_shapes.c.sweep_id
        firsts = select(func.min(sweep_shapes.c.id)).where(own.between(oldest, newest))
        is_first = sweep_shapes.c.id.in_(firsts.group_by(own).correlate(None))
        gains = defaultdict(list)
        for sweep_id, *times in self._rows(
            _TIMES.where(decisions.c.sweep_id.between(oldest, newest))
        ):
            gains[sweep_id].append(gain_from(*times))
        rows = self._rows(select(own, *values.TARGET_COLUMNS).join(targets).where(is_first))
        return {r.sweep_id: (values.read_target(r), mean_gain(gains[r.sweep_id])) for r in rows}

    def launched_by(self, request_key: str) -> int | None:
        return self._scalar(select(sweeps.c.id).filter_by(request_key=request_key))

    def options(self, sweep_id: int) -> dict[str, Any]:
        return self._column(sweep_id, "options")

    def in_fixed_order(self) -> set[int]:
        """The ids of the sweeps that searched only among sums in a fixed order."""
        return {row.id for row in self._rows(selections.FIXED_ORDER_SWEEPS)}

    def budgets(self, sweep_ids: Iterable[int]) -> dict[int, int | None]:
        """Each sweep's trials per shape, or None where it has no limit."""
        budget = func.json_extract(sweeps.c.options, "$.budget")
        query = select(sweeps.c.id, budget).where(values.among(sweeps.c.id, sweep_ids))
        return dict(self._rows(query))

    def progress(self, sweep_id: int) -> list[ShapeProgress]:
        """Each shape of a sweep, in the order in which they were asked for."""
        return self.progress_of([sweep_id])[sweep_id]

    def progress_of(self, sweep_ids: Iterable[int]) -> Mapping[int, list[ShapeProgress]]:
        query = (
            select(sweep_shapes, *values.SHAPE_COLUMNS, *values.TARGET_COLUMNS)
            .select_from(sweep_shapes.join(shapes).join(targets))
            .where(values.among(sweep_shapes.c.sweep_id, sweep_ids))
            .order_by(sweep_shapes.c.id)
        )
        parts = defaultdict[int, list[ShapeProgress]](list)
        for row in self._rows(query):
            parts[row.sweep_id].append(_read_progress(row))
        return parts

    def targets(self, sweep_id: int) -> list[Target]:
        used = select(sweep_shapes.c.target_id).where(sweep_shapes.c.sweep_id == sweep_id)
        query = select(*values.TARGET_COLUMNS).where(targets.c.id.in_(used))
        return [values.read_target(row) for row in self._rows(query)]

    def requeue(self, sweep_id: int) -> bool:
        """Queue a claimed sweep again, failed shapes included. False if nothing is left to do."""
        failed = sweep_shapes.update().filter_by(sweep_id=sweep_id, state=ShapeState.FAILED.value)
        done = self._column(sweep_id, "status") == SweepStatus.DONE.value
        with self._storage.writing() as connection:
            retried = connection.execute(failed.values(state=ShapeState.PENDING.value, reason=""))
            if done and not retried.rowcount:
                return False
            # Its options are another machine's, and may name that machine's files.
            if bundle := connection.scalar(select(sweeps.c.bundle).filter_by(id=sweep_id)):
                raise InputError(f"sweep {sweep_id} came in {bundle}; resume it where it began")
            queued = _update(sweep_id, status=SweepStatus.QUEUED.value)
            connection.execute(queued.values(message="", ended_at=None, cancel_requested=False))
        return True

    def retarget(self, sweep_id: int, planned: Target, actual: Target) -> None:
        """Move a claimed sweep's undecided shapes to the target that it really runs on."""
        with self._storage.writing() as connection:
            planned_id, actual_id = (values.target_id(connection, t) for t in (planned, actual))
            own = sweep_shapes.update().filter_by(sweep_id=sweep_id, target_id=planned_id)
            undecided = own.where(sweep_shapes.c.state != ShapeState.DONE.value)
            connection.execute(undecided.values(target_id=actual_id))

    def warn(self, sweep_id: int, warning: str) -> None:
        """Add a warning to a claimed sweep, unless it has it already."""
        with self._storage.writing() as connection:
            known = connection.scalar(select(sweeps.c.warnings).filter_by(id=sweep_id))
            warnings = list(dict.fromkeys([*known, values.storable(warning)]))
            connection.execute(_update(sweep_id, warnings=warnings))

    def set_status(self, sweep_id: int, status: SweepStatus, message: str = "") -> None:
        """Set a claimed sweep's status. Ending it also clears any request to cancel it."""
        changes: dict[str, Any] = {"ended_at": None}
        if status.ended:
            changes = {"ended_at": time.time(), "cancel_requested": False}
        said = values.storable(message)
        self._write(_update(sweep_id, status=status.value, message=said, **changes))

    def set_seconds(self, sweep_id: int, seconds: Mapping[str, float]) -> None:
        self._write(_update(sweep_id, seconds=dict(seconds)))

    def request_cancel(self, sweep_id: int) -> None:
        """Ask whoever runs the sweep to stop. Does nothing to one that has ended."""
        unfinished = sweeps.c.status.in_(UNFINISHED)
        self._write(_update(sweep_id, cancel_requested=True).where(unfinished))

    def cancel_requested(self, sweep_id: int) -> bool:
        return self._column(sweep_id, "cancel_requested")

    def fail_shape(self, sweep_id: int, shape: Shape, reason: str) -> None:
        with self._storage.writing() as connection:
            shape_id = values.shape_id(connection, shape)
            own = sweep_shapes.update().filter_by(sweep_id=sweep_id, shape_id=shape_id)
            failed = own.values(state=ShapeState.FAILED.value, reason=values.storable(reason))
            connection.execute(failed)
            if keep_baselines(connection, sweep_id):
                bars.mark(connection, only=decisions.c.kept_for == sweep_id)

    def keep_shipped_table(self, sweep_id: int, content: str) -> None:
        """Store the table that came with the engine which a sweep measures."""
        with self._storage.writing() as connection:
            table_id = values.shipped_table_id(connection, content)
            connection.execute(_update(sweep_id, shipped_table_id=table_id))

    def shipped_table(self, sweep_id: int) -> str | None:
        contents = select(schema.shipped_tables.c.content).join(sweeps)
        return self._scalar(contents.where(sweeps.c.id == sweep_id))

    def newest_shipped_table(self, backend: str) -> str | None:
        contents = select(schema.shipped_tables.c.content).join(sweeps).join(sweep_shapes)
        of_backend = contents.join(targets).where(targets.c.backend == backend)
        return self._scalar(of_backend.order_by(sweeps.c.id.desc()).limit(1))

    def keep_layer_notes(self, target: Target, layer: Shape, content: str) -> None:
        """Store a backend's notes on how its engine runs a layer, replacing earlier ones."""
        with self._storage.writing() as connection:
            row = {
                "target_id": values.target_id(connection, target),
                "shape_id": values.shape_id(connection, layer.layer()),
                "content": content,
            }
            connection.execute(layer_notes.insert().prefix_with("OR REPLACE"), row)

    def _column(self, sweep_id: int, name: str) -> Any:
        with self._storage.reading() as connection:
            return values.numbered(connection, sweeps, sweep_id, name)[0]

    def _stored(self, *conditions: ColumnElement[bool]) -> list[Sweep]:
        part = sweep_shapes.c
        query = (
            select(
                *(column for column in sweeps.c if column is not sweeps.c.options),
                func.sum(part.trials).label("trials"),
                func.sum(part.failed_trials).label("failed_trials"),
                func.sum(part.reused_trials).label("reused_trials"),
                func.count().label("shapes"),
                func.count().filter(part.state == ShapeState.DONE.value).label("done_shapes"),
                func.count().filter(part.state == ShapeState.FAILED.value).label("failed_shapes"),
            )
            .join(sweep_shapes)
            .where(*conditions)
            .group_by(sweeps.c.id)
            .order_by(sweeps.c.id.desc())
        )
        return [_read_sweep(row) for row in self._rows(query)]

    def _with_true_status(self, sweep: Sweep) -> Sweep:
        """Corrects the status of a sweep whose process could not record its own end."""
        if sweep.status.ended:
            return sweep
        if failure := claims.noted_failure(self._storage, sweep.id):
            return replace(sweep, status=SweepStatus.FAILED, message=failure)
        if sweep.status is SweepStatus.RUNNING and not claims.is_claimed(self._storage, sweep.id):
            # It may have ended properly since it was read.
            (sweep,) = self._stored(sweeps.c.id == sweep.id)
            if sweep.status is SweepStatus.RUNNING:
                return replace(sweep, status=SweepStatus.QUEUED, message=INTERRUPTED)
        return sweep


def _update(sweep_id: int, **changes: Any) -> Update:
    return sweeps.update().filter_by(id=sweep_id).values(changes)


def _add_shapes(connection: Connection, sweep_id: int, planned: Mapping[Shape, Target]) -> None:
    target_ids = {target: values.target_id(connection, target) for target in {*planned.values()}}
    rows = [
        {"shape_id": values.shape_id(connection, shape), "target_id": target_ids[target]}
        for shape, target in planned.items()
    ]
    blank = {"state": ShapeState.PENDING.value, "reason": "", "trials": 0, "failed_trials": 0}
    connection.execute(sweep_shapes.insert().values(sweep_id=sweep_id, **blank), rows)


def _read_sweep(row: Any) -> Sweep:
    return values.read_record(
        Sweep, row, status=SweepStatus(row.status), warnings=tuple(row.warnings)
    )


def _read_progress(row: Row[Any]) -> ShapeProgress:
    shape, target, state = values.read_shape(row), values.read_target(row), ShapeState(row.state)
    return values.read_record(ShapeProgress, row, shape=shape, target=target, state=state)
