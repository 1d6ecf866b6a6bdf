"""Sweeps and their progress."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, select

from moetune.db import claims, values
from moetune.db.claims import Claim
from moetune.db.overviews import Overview, overviews
from moetune.db.records import ShapeProgress, ShapeState, Sweep, SweepStatus, Target, UnknownSweep
from moetune.db.schema import layer_notes, shapes, shipped_tables, sweep_shapes, sweeps, targets
from moetune.db.storage import Storage
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape

UNFINISHED = (SweepStatus.QUEUED.value, SweepStatus.RUNNING.value)
INTERRUPTED = "its process ended; `moetune resume` or a server carries on with it"


class Sweeps:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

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
        self._column(sweep_id, sweeps.c.id)
        return Claim(self._storage, sweep_id, patience_s)

    def get(self, sweep_id: int) -> Sweep:
        """Raises UnknownSweep."""
        self._column(sweep_id, sweeps.c.id)
        return self._with_true_status(self._stored(sweeps.c.id == sweep_id)[0])

    def newest_first(self) -> list[Sweep]:
        return [self._with_true_status(sweep) for sweep in self._stored()]

    def unfinished(self) -> list[Sweep]:
        """The queued and running sweeps, oldest first."""
        found = map(
            self._with_true_status, reversed(self._stored(sweeps.c.status.in_(UNFINISHED)))
        )
        return [sweep for sweep in found if not sweep.status.ended]

    def overviews(self, oldest: int, newest: int) -> dict[int, Overview]:
        return overviews(self._storage, oldest, newest)

    def launched_by(self, request_key: str) -> int | None:
        with self._storage.reading() as connection:
            return connection.scalar(select(sweeps.c.id).filter_by(request_key=request_key))

    def options(self, sweep_id: int) -> dict[str, Any]:
        return self._column(sweep_id, sweeps.c.options)

    def in_fixed_order(self) -> set[int]:
        """The ids of the sweeps that searched only among sums in a fixed order."""
        with self._storage.reading() as connection:
            return set(connection.scalars(values.FIXED_ORDER_SWEEPS))

    def progress(self, sweep_id: int) -> list[ShapeProgress]:
        """Each shape of a sweep, in the order in which they were asked for."""
        query = (
            select(sweep_shapes, *values.SHAPE_COLUMNS, *values.TARGET_COLUMNS)
            .select_from(sweep_shapes.join(shapes).join(targets))
            .where(sweep_shapes.c.sweep_id == sweep_id)
            .order_by(sweep_shapes.c.id)
        )
        with self._storage.reading() as connection:
            return [_read_progress(row) for row in connection.execute(query)]

    def targets(self, sweep_id: int) -> list[Target]:
        used = select(sweep_shapes.c.target_id).where(sweep_shapes.c.sweep_id == sweep_id)
        query = select(*values.TARGET_COLUMNS).where(targets.c.id.in_(used))
        with self._storage.reading() as connection:
            return [values.read_target(row) for row in connection.execute(query)]

    def requeue(self, sweep_id: int) -> bool:
        """Queue a claimed sweep again, failed shapes included. False if nothing is left to do."""
        failed = sweep_shapes.update().filter_by(sweep_id=sweep_id, state=ShapeState.FAILED.value)
        done = self._column(sweep_id, sweeps.c.status) == SweepStatus.DONE.value
        with self._storage.writing() as connection:
            retried = connection.execute(failed.values(state=ShapeState.PENDING.value, reason=""))
            if done and not retried.rowcount:
                return False
            # Its options are another machine's, and may name that machine's files.
            if bundle := connection.scalar(select(sweeps.c.bundle).filter_by(id=sweep_id)):
                raise InputError(f"sweep {sweep_id} came in {bundle}; resume it where it began")
            queued = sweeps.update().filter_by(id=sweep_id).values(status=SweepStatus.QUEUED.value)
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
            connection.execute(sweeps.update().filter_by(id=sweep_id).values(warnings=warnings))

    def set_status(self, sweep_id: int, status: SweepStatus, message: str = "") -> None:
        """Set a claimed sweep's status. Ending it also clears any request to cancel it."""
        changes: dict[str, Any] = {"ended_at": None}
        if status.ended:
            changes = {"ended_at": time.time(), "cancel_requested": False}
        if status is SweepStatus.DONE:
            changes["finished_at"] = func.coalesce(sweeps.c.finished_at, changes["ended_at"])
        self._update(sweep_id, status=status.value, message=values.storable(message), **changes)

    def set_seconds(self, sweep_id: int, seconds: Mapping[str, float]) -> None:
        self._update(sweep_id, seconds=dict(seconds))

    def request_cancel(self, sweep_id: int) -> None:
        """Ask whoever runs the sweep to stop. Does nothing to one that has ended."""
        unfinished = sweeps.update().where(
            sweeps.c.id == sweep_id, sweeps.c.status.in_(UNFINISHED)
        )
        with self._storage.writing() as connection:
            connection.execute(unfinished.values(cancel_requested=True))

    def cancel_requested(self, sweep_id: int) -> bool:
        return self._column(sweep_id, sweeps.c.cancel_requested)

    def fail_shape(self, sweep_id: int, shape: Shape, reason: str) -> None:
        with self._storage.writing() as connection:
            shape_id = values.shape_id(connection, shape)
            connection.execute(
                sweep_shapes.update()
                .where(sweep_shapes.c.sweep_id == sweep_id, sweep_shapes.c.shape_id == shape_id)
                .values(state=ShapeState.FAILED.value, reason=values.storable(reason))
            )

    def keep_shipped_table(self, sweep_id: int, content: str) -> None:
        """Store the table that came with the engine which a sweep measures."""
        with self._storage.writing() as connection:
            table_id = values.shipped_table_id(connection, content)
            sweep = sweeps.update().filter_by(id=sweep_id)
            connection.execute(sweep.values(shipped_table_id=table_id))

    def shipped_table(self, sweep_id: int) -> str | None:
        query = select(shipped_tables.c.content).join(sweeps).where(sweeps.c.id == sweep_id)
        with self._storage.reading() as connection:
            return connection.scalar(query)

    def keep_layer_notes(self, target: Target, layer: Shape, content: str) -> None:
        """Store a backend's notes on how its engine runs a layer, replacing earlier ones."""
        with self._storage.writing() as connection:
            row = {
                "target_id": values.target_id(connection, target),
                "shape_id": values.shape_id(connection, layer.layer()),
                "content": content,
            }
            connection.execute(layer_notes.insert().prefix_with("OR REPLACE"), row)

    def layer_notes(self, target: Target, layer: Shape) -> str | None:
        query = (
            select(layer_notes.c.content)
            .select_from(layer_notes.join(shapes).join(targets))
            .where(*values.is_shape(layer.layer()), *values.is_target(target))
        )
        with self._storage.reading() as connection:
            return connection.scalar(query)

    def _column(self, sweep_id: int, column: ColumnElement[Any]) -> Any:
        if 0 < sweep_id <= values.LARGEST_INTEGER:
            with self._storage.reading() as connection:
                if row := connection.execute(
                    select(column).where(sweeps.c.id == sweep_id)
                ).first():
                    return row[0]
        raise UnknownSweep(f"there is no sweep {sweep_id}")

    def _update(self, sweep_id: int, **changes: Any) -> None:
        with self._storage.writing() as connection:
            connection.execute(sweeps.update().where(sweeps.c.id == sweep_id).values(changes))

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
        with self._storage.reading() as connection:
            return [_read_sweep(row) for row in connection.execute(query)]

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
        Sweep,
        row,
        status=SweepStatus(row.status),
        created_at=values.moment(row.created_at),
        ended_at=row.ended_at and values.moment(row.ended_at),
        warnings=tuple(row.warnings),
    )


def _read_progress(row: Row[Any]) -> ShapeProgress:
    shape, target, state = values.read_shape(row), values.read_target(row), ShapeState(row.state)
    return values.read_record(ShapeProgress, row, shape=shape, target=target, state=state)
