"""Promotions, withdrawals and restorations. Each is recorded, and none deletes anything."""

import time

from sqlalchemy import Connection, select

from moetune.db import values
from moetune.db.records import Action, EventView, SweepStatus
from moetune.db.schema import events, imports, sweeps
from moetune.db.storage import Store
from moetune.kernels.errors import InputError


class History(Store):
    def promote(self, sweep_id: int, label: str) -> bool:
        """Point a label at one finished sweep. False if it pointed at only that one already."""
        with self._storage.writing() as connection:
            sweep = values.numbered(connection, sweeps, sweep_id, "status", "withdrawn")
            if sweep.status != SweepStatus.DONE.value:
                raise InputError(f"sweep {sweep_id} is {sweep.status}; promote one that is done")
            if sweep.withdrawn:
                raise InputError(f"sweep {sweep_id} is withdrawn; restore it first")
            promoted = (
                select(events.c.sweep_id).filter_by(label=label).order_by(events.c.id.desc())
            )
            served = connection.scalars(values.sweeps_of_label(label)).all()
            if served == [sweep_id] and connection.scalar(promoted) == sweep_id:
                return False
            _record(connection, Action.PROMOTE, sweep_id=sweep_id, label=label)
        return True

    def set_withdrawn(self, number: int, withdrawn: bool, *, is_import: bool = False) -> bool:
        """Withdraw or restore a sweep or an import. False if it was so already."""
        table, subject = (imports, "import_id") if is_import else (sweeps, "sweep_id")
        with self._storage.writing() as connection:
            if values.numbered(connection, table, number, "withdrawn").withdrawn == withdrawn:
                return False
            connection.execute(table.update().filter_by(id=number).values(withdrawn=withdrawn))
            action = Action.WITHDRAW if withdrawn else Action.RESTORE
            _record(connection, action, **{subject: number})
        return True

    def events(self) -> list[EventView]:
        """Every recorded event, oldest first."""
        rows = self._rows(select(events).order_by(events.c.id))
        return [values.read_record(EventView, row) for row in rows]

    def labels(self) -> dict[str, list[int]]:
        """Each label that has active sweeps, with their ids, newest first."""
        with self._storage.reading() as connection:
            served = {
                label: sorted(connection.scalars(values.sweeps_of_label(label)), reverse=True)
                for label in sorted(filter(None, connection.scalars(values.LABELS).all()))
            }
        return {label: ids for label, ids in served.items() if ids}


def _record(connection: Connection, action: Action, **subject: object) -> None:
    row = {"action": action.value, "created_at": time.time(), **subject}
    connection.execute(events.insert(), row)
