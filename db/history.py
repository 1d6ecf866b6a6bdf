"""Promotions, withdrawals and restorations. Each is recorded, and none deletes anything."""

import time

from sqlalchemy import Connection, Row, Table, select, union

from moetune.db import values
from moetune.db.records import Action, Event, SweepStatus, UnknownSweep
from moetune.db.schema import events, imports, sweeps
from moetune.db.storage import Storage
from moetune.kernels.errors import InputError

_NOUNS = {sweeps: "sweep", imports: "import"}


class History:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def promote(self, sweep_id: int, label: str) -> bool:
        """Point a label at one finished sweep. False if it pointed at only that one already."""
        with self._storage.writing() as connection:
            sweep = _row(connection, sweeps, sweep_id)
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
        table = imports if is_import else sweeps
        with self._storage.writing() as connection:
            if _row(connection, table, number).withdrawn == withdrawn:
                return False
            connection.execute(table.update().filter_by(id=number).values(withdrawn=withdrawn))
            action = Action.WITHDRAW if withdrawn else Action.RESTORE
            _record(connection, action, **{f"{_NOUNS[table]}_id": number})
        return True

    def events(self) -> list[Event]:
        """Every recorded event, oldest first."""
        with self._storage.reading() as connection:
            return [
                Event(
                    Action(r.action), r.sweep_id, r.import_id, r.label, values.moment(r.created_at)
                )
                for r in connection.execute(select(events).order_by(events.c.id))
            ]

    def labels(self) -> dict[str, list[int]]:
        """Each label that has active sweeps, with their ids, newest first."""
        known = union(select(sweeps.c.label), select(events.c.label))
        with self._storage.reading() as connection:
            served = {
                label: sorted(connection.scalars(values.sweeps_of_label(label)), reverse=True)
                for label in sorted(filter(None, connection.scalars(known).all()))
            }
        return {label: ids for label, ids in served.items() if ids}


def _row(connection: Connection, table: Table, number: int) -> Row:
    if 0 < number <= values.LARGEST_INTEGER:
        row = connection.execute(select(table).filter_by(id=number)).first()
        if row is not None and getattr(row, "complete", True):
            return row
    raise UnknownSweep(f"there is no {_NOUNS[table]} {number}")


def _record(connection: Connection, action: Action, **subject: object) -> None:
    row = {"action": action.value, "created_at": time.time(), **subject}
    connection.execute(events.insert(), row)
