"""The benches of sweeps. The latest to be stored counts, unless it measured nothing."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, select

from moetune.db import values
from moetune.db.schema import benches, sweeps
from moetune.db.storage import Store

NOT_USED = "not used"


@dataclass(frozen=True)
class StoredBench:
    """`content` is the bench as JSON values, which the database does not look into."""

    id: int
    sweep_id: int
    content: dict[str, Any]


class Benches(Store):
    def add(self, sweep_id: int, verdict: str, content: Mapping[str, Any]) -> StoredBench:
        """Store a bench. One that is sent again keeps its place. Raises UnknownSweep."""
        with self._storage.writing() as connection:
            for stored in _of_sweep(connection, sweep_id):
                if stored.content == content:
                    return stored
            row = {"sweep_id": sweep_id, "verdict": verdict, "content": content}
            added = connection.execute(benches.insert().values(created_at=time.time(), **row))
            return StoredBench(added.lastrowid, sweep_id, dict(content))

    def of_sweep(self, sweep_id: int) -> list[StoredBench]:
        """A sweep's benches, newest first. Raises UnknownSweep."""
        with self._storage.reading() as connection:
            return _of_sweep(connection, sweep_id)

    def verdict_of(self, sweep_id: int) -> str | None:
        """The verdict of a sweep's latest bench in which the server used its table."""
        query = (
            select(benches.c.verdict).filter_by(sweep_id=sweep_id).order_by(benches.c.id.desc())
        )
        return self._scalar(query.where(benches.c.verdict != NOT_USED).limit(1))

    def latest_verdicts(self) -> dict[int, str]:
        """The verdict of each benched sweep, by the sweep's id."""
        latest = select(func.max(benches.c.id)).group_by(benches.c.sweep_id)
        query = select(benches.c.sweep_id, benches.c.verdict).where(benches.c.id.in_(latest))
        return {row.sweep_id: row.verdict for row in self._rows(query)}


def _of_sweep(connection: Connection, sweep_id: int) -> list[StoredBench]:
    values.numbered(connection, sweeps, sweep_id, "id")
    query = select(benches).filter_by(sweep_id=sweep_id).order_by(benches.c.id.desc())
    return [values.read_record(StoredBench, row) for row in connection.execute(query)]
