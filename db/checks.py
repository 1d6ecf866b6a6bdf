"""The checks that `verify` makes, and the bars that stand after all checks."""

from collections.abc import Callable, Sequence

from sqlalchemy import func, select

from moetune.db import bars
from moetune.db.bar_rules import BarSet, family_of
from moetune.db.bars import Recorded
from moetune.db.changes import Author, Subject
from moetune.db.records import Check, Target
from moetune.db.schema import verdicts
from moetune.db.storage import Store
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape


class Bars(Store):
    def record(self, checks: Sequence[Check], started_at: float, user: str) -> Recorded:
        """Store the checks of a run of `verify`. A run that is stored already adds nothing."""
        first = select(func.min(verdicts.c.id)).filter_by(run=started_at, sweep_id=None)
        failures = sum(bool(check.failure) for check in checks)
        with self._storage.writing() as connection:
            if known := connection.scalar(first):
                return Recorded(Subject("verify", known), failures, [])
            number = (connection.scalar(select(func.max(verdicts.c.id))) or 0) + 1
            subject = Subject("verify", number)
            moves = bars.add(connection, checks, subject, Author(user), started_at)
            return Recorded(subject if connection.scalar(first) else None, failures, moves)

    def standing(self, near: Shape | None = None) -> BarSet:
        """The bars that stand: all, or at least those that can reach a row of the shape `near`."""
        with self._storage.reading() as connection:
            return bars.standing(connection, [family_of(near)] if near else None)

    def lasting(self, target: Target, shape: Shape) -> Callable[[Candidate], str | None]:
        """Tells why a candidate is barred by other software, so that no pass here lifts that."""
        standing = self.standing(shape)
        return lambda each: standing.on_measured(target.row(shape, each), but_for=target)
