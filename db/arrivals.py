"""Stores a bundle's rows under this database's ids, and passes over what it has already.

A sweep or a run of `verify` is recognised by its start time, and an import by its digest.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

from sqlalchemy import Connection, Table, func, select

from moetune.db import bars, decisions, releases, schema, values
from moetune.db.changes import Action, Cause, Move, Subject
from moetune.db.records import Check, SweepStatus, Target
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.results import Device
from moetune.kernels.shapes import shape_of

Row = dict[str, Any]
# A table's name and its rows. A table comes after those that it refers to.
Section = tuple[str, Iterable[Row]]

BATCH = 2000
UNFINISHED = "it was not finished when it was bundled"

_sweeps, _imports, _decisions = schema.sweeps, schema.imports, schema.decisions
_TRIALS, _DECIDED = (
    select(func.count()).where(table.c.sweep_id == _sweeps.c.id).scalar_subquery()
    for table in (schema.trials, _decisions)
)
# A sweep's size shows whether it has grown since it was last bundled.
SIZE = _TRIALS + _DECIDED
_STARTS = select(*_sweeps.c["id", "created_at"]).order_by(_sweeps.c.id)
# The table that each kind of reference points to.
_REFERENCES = {
    **{f"{name}_id": f"{name}s" for name in ("target", "shape", "candidate", "shipped_table")},
    **{f"{name}_id": f"{name}s" for name in ("sweep", "import", "trial")},
    "kept_for": "sweeps",
}


@dataclass
class Arrival:
    """What a bundle brought. `sweeps` and `imports` map the ids of the new ones to those here.

    `grown` are earlier sweeps that were resumed since, and `known` counts those that were not.
    `unmoved` are the bundle's labels that exist here, and `moves` what its checks and withdrawals
    did to labels.
    """

    sweeps: dict[int, int] = field(default_factory=dict)
    imports: dict[int, int] = field(default_factory=dict)
    grown: list[int] = field(default_factory=list)
    known: int = 0
    withdrawn: list[Subject] = field(default_factory=list)
    failures: int = 0
    benches: int = 0
    backends: set[str] = field(default_factory=set)
    labels: list[str] = field(default_factory=list)
    unmoved: list[str] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


class Loader:
    def __init__(self, connection: Connection, name: str) -> None:
        self.arrival = Arrival()
        self._connection, self._name, self._now = connection, name, time.time()
        self._ids = defaultdict[str, dict[int, int]](dict)
        self._values: dict[tuple[str, int], Any] = {}
        self._last_sweep = self._last_id(_sweeps)
        self._trial_ids = count(self._last_id(schema.trials) + 1)
        self._decision_ids = count(self._last_id(_decisions) + 1)
        # Each sweep here whose trials the bundle brings, with its id in the bundle.
        self._filled: dict[int, int] = {}
        # What the bundle holds as withdrawn, of what was here before: all of it, or single rows.
        self._withdrawn = set[Subject]()
        self._withdrawn_rows = defaultdict[Subject, list[int]](list)
        self._changed_rows: set[int] = set()
        self._known_rows: dict[Subject, dict[Hashable, list[int]]] = {}
        self._labels: list[Row] = []
        self._taken = releases.labels_ever(connection)

    def add(self, name: str, rows: Iterable[Row]) -> None:
        if name == "labels":
            self._labels += rows
            return
        table = schema.metadata.tables[name]
        if table is schema.verdicts:
            return self._add_checks(rows)
        if table is schema.benches:
            return self._add_benches(rows)
        if name in _REFERENCES.values() and table is not schema.trials:
            # Other tables refer to these rows, so each is stored alone to learn its id.
            self._ids[name] = {row["id"]: self._add_one(table, row) for row in rows}
            return
        new = filter(None, (self._if_new(table, row) for row in rows))
        while batch := list(islice(new, BATCH)):
            self._connection.execute(table.insert(), batch)

    def finish(self, *, has_releases: bool) -> set[int]:
        """Refuse what is not whole, and return the rows that the bundle has withdrawn."""
        with_shapes, with_rows = (
            set(self._connection.scalars(select(owner).distinct()))
            for owner in (schema.sweep_shapes.c.sweep_id, _decisions.c.import_id)
        )
        imports = self.arrival.imports.values()
        if not (with_shapes.issuperset(self._filled) and with_rows.issuperset(imports)):
            raise InputError("has a sweep with no shapes, or an import with no rows")
        for sweep_id in () if has_releases else self._filled:
            decisions.keep_baselines(self._connection, sweep_id)
        return self._changed_rows

    def add_labels(self, cause: Cause, *, has_releases: bool) -> None:
        """Create the labels that this database has never had. No other label is touched."""
        connection, arrival = self._connection, self.arrival
        if not has_releases:
            from moetune.db.migrations import old_labels  # Alembic takes long to import.

            old_labels.adopt(connection, set(arrival.sweeps.values()))
        for label in self._labels:
            name, known = label["name"], self._ids["decisions"]
            ids = list(dict.fromkeys(known[old] for old in label["lineup"] if old in known))
            if name in self._taken:
                arrival.unmoved.append(name)
                continue
            read = decisions.read(connection, values.among(_decisions.c.id, ids))
            rows = {row.id: row for row in read}
            before = releases.current(connection, name)
            releases.store(connection, before, [rows[each] for each in ids], cause, None)
            pointer = schema.labels.update().filter_by(name=name)
            connection.execute(pointer.values(reviewed=label["reviewed"]))
        arrival.labels = sorted(releases.labels_ever(connection) - self._taken)

    def _add_one(self, table: Table, row: Row) -> int:
        """The row's id here."""
        connection, place = self._connection, (table.name, row["id"])
        if table is schema.targets:
            device = Device(row["arch"], row["cu_num"], row["name"], row["software"])
            self._values[place] = Target(row["backend"], device)
            self.arrival.backends.add(row["backend"])
            return values.target_id(connection, self._values[place])
        if table is schema.shapes:
            self._values[place] = shape_of(row["kind"], row["fields"])
            return values.shape_id(connection, self._values[place])
        if table is schema.candidates:
            self._values[place] = Candidate.from_columns(row["fields"])
            return values.candidate_id(connection, self._values[place])
        if table is schema.shipped_tables:
            return values.shipped_table_id(connection, row["content"])
        return self._sweep(row) if table is _sweeps else self._import(row)

    def _sweep(self, row: Row) -> int:
        stored = self._translated(_sweeps, row) | {"bundle": self._name, "cancel_requested": False}
        if not SweepStatus(row["status"]).ended:
            ending = {"message": UNFINISHED, "ended_at": row["created_at"]}
            stored |= {"status": SweepStatus.CANCELLED.value, **ending}
        same = select(*_sweeps.c["id", "bundle", "ended_at"], SIZE.label("size")).where(
            _sweeps.c.created_at == row["created_at"], _sweeps.c.id <= self._last_sweep
        )
        if not (earlier := self._connection.execute(same.order_by(_sweeps.c.id.desc())).first()):
            here = self.arrival.sweeps[row["id"]] = self._insert(_sweeps, row["id"], stored)
            self._filled[here] = row["id"]
            own_checks = schema.verdicts.update().filter_by(run=row["created_at"], sweep_id=None)
            self._connection.execute(own_checks.values(sweep_id=here, withdrawn=False))
            return here
        if stored.pop("withdrawn"):
            self._withdrawn.add(Subject("sweep", earlier.id))
        # A sweep that began here is never behind a copy of it.
        progress = row["size"], stored["ended_at"] or 0
        if earlier.bundle and progress > (earlier.size, earlier.ended_at or 0):
            self._connection.execute(_sweeps.update().filter_by(id=earlier.id).values(stored))
            trials = select(schema.trials.c.id).filter_by(sweep_id=earlier.id)
            of_trials = schema.rechecks.c.trial_id.in_(trials)
            self._connection.execute(schema.rechecks.delete().where(of_trials))
            for table in (schema.trials, schema.sweep_shapes):
                self._connection.execute(table.delete().filter_by(sweep_id=earlier.id))
            self._filled[earlier.id] = row["id"]
            self.arrival.grown.append(earlier.id)
        else:
            self.arrival.known += 1
        return earlier.id

    def _import(self, row: Row) -> int:
        same = select(_imports.c.id).filter_by(digest=row["digest"])
        if earlier := self._connection.scalar(same):
            self.arrival.known += 1
            if row["withdrawn"]:
                self._withdrawn.add(Subject("import", earlier))
            return earlier
        here = self._insert(_imports, row["id"], self._translated(_imports, row))
        self.arrival.imports[row["id"]] = here
        return here

    def _if_new(self, table: Table, row: Row) -> Row | None:
        """The row as it is to be stored, or None if it is here already."""
        if table is _decisions:
            return self._decision(row)
        if table is schema.events:
            return self._event(self._translated(table, row))
        if not self._is_filled(row["sweep_id"]):
            return None
        stored = self._translated(table, row)
        if table is schema.trials:
            stored["id"] = self._ids["trials"][row["id"]] = next(self._trial_ids)
        return stored

    def _decision(self, row: Row) -> Row | None:
        if sum(row[name] is not None for name in ("sweep_id", "import_id", "kept_for")) != 1:
            raise InputError("a decision must belong to either a sweep or an import")
        stored = self._translated(_decisions, row)
        subject = Subject.of(stored["sweep_id"] or stored["kept_for"], stored["import_id"])
        if self._is_known(subject):
            if same := self._rows_here(subject).get(_place(stored)):
                self._ids["decisions"][row["id"]] = here = same.pop()
                if row["withdrawn"]:
                    self._withdrawn_rows[subject].append(here)
                return None
            if row["import_id"] or not self._is_filled(row["sweep_id"] or row["kept_for"]):
                return None
        stored["id"] = self._ids["decisions"][row["id"]] = next(self._decision_ids)
        return stored

    def _event(self, stored: Row) -> Row | None:
        """Apply a withdrawal that is new here. A restoration is for this database's users."""
        if (stored["sweep_id"] is None) == (stored["import_id"] is None):
            raise InputError("an event must belong to either a sweep or an import")
        subject = Subject.of(stored["sweep_id"], stored["import_id"])
        if not self._is_known(subject):
            return None if stored["label"] in self._taken else stored
        same = {name: stored[name] for name in ("action", "sweep_id", "import_id", "created_at")}
        is_whole, rows = subject in self._withdrawn, self._withdrawn_rows[subject]
        if stored["action"] != Action.WITHDRAW.value or not (is_whole or rows):
            return None
        if self._connection.scalar(select(schema.events.c.id).filter_by(**same)):
            return None
        own = _decisions.update().where(values.among(_decisions.c.id, rows))
        self._connection.execute(own.values(withdrawn=True))
        if is_whole:
            table = _imports if subject.kind == "import" else _sweeps
            whole = table.update().filter_by(id=subject.number)
            self._connection.execute(whole.values(withdrawn=True))
        self._changed_rows.update(
            self._connection.scalars(select(_decisions.c.id).where(decisions.of(subject)))
        )
        if subject not in self.arrival.withdrawn:
            self.arrival.withdrawn.append(subject)
        return stored

    def _add_checks(self, rows: Iterable[Row]) -> None:
        """Store the new checks after those that are here, since no clock can order the two.

        A pass lifts only failures that its own database knew of, so any other pass is dropped.
        """
        connection, verdicts = self._connection, schema.verdicts
        here = Counter[Hashable]()
        unseen = Counter[Hashable]()
        for run, check in bars.stored_checks(connection):
            identity, subject = _identify(run, check)
            here[identity] += 1
            unseen[subject] += bool(check.failure)
        runs = {row.created_at: row.id for row in connection.execute(_STARTS)}
        new, withdrawn = [], set()
        for row in rows:
            stored = self._translated(verdicts, row) | {"sweep_id": runs.get(row["run"])}
            target, shape, candidate = (
                self._values[f"{name}s", row[f"{name}_id"]]
                for name in ("target", "shape", "candidate")
            )
            identity, subject = _identify(
                row["run"], Check(target, shape, candidate, row["failure"])
            )
            if stored.pop("withdrawn"):
                withdrawn.add(row["run"])
            if here[identity]:
                here[identity] -= 1
                unseen[subject] -= bool(row["failure"])
            elif row["failure"] or not unseen[subject]:
                new.append(stored)
                self.arrival.failures += bool(row["failure"])
        if new:
            connection.execute(verdicts.insert(), new)
        sweepless = verdicts.update().filter_by(sweep_id=None)
        for run in withdrawn:
            connection.execute(sweepless.filter_by(run=run).values(withdrawn=True))

    def _add_benches(self, rows: Iterable[Row]) -> None:
        """Store the new benches. Those that were stored here since then stay the latest."""
        connection, benches = self._connection, schema.benches
        last_here, later = self._last_id(benches), set[int]()
        for stored in (self._translated(benches, row) for row in rows):
            if stored["verdict"] != stored["content"]["verdict"]:
                raise InputError("a bench's verdict is not the one in its content")
            own = select(benches.c.id).filter_by(sweep_id=stored["sweep_id"])
            if not connection.scalar(own.filter_by(created_at=stored["created_at"])):
                is_later = benches.c.created_at > stored["created_at"]
                later.update(connection.scalars(own.where(is_later, benches.c.id <= last_here)))
                connection.execute(benches.insert(), stored)
                self.arrival.benches += 1
        for old_id, new_id in zip(sorted(later), count(self._last_id(benches) + 1)):
            connection.execute(benches.update().filter_by(id=old_id).values(id=new_id))

    def _is_known(self, subject: Subject) -> bool:
        new = self.arrival.imports if subject.kind == "import" else self.arrival.sweeps
        return subject.number not in new.values()

    def _is_filled(self, old_sweep_id: int) -> bool:
        if (here := self._ids["sweeps"].get(old_sweep_id)) is None:
            raise InputError("a row has an unknown sweep_id")
        return self._filled.get(here) == old_sweep_id

    def _rows_here(self, subject: Subject) -> dict[Hashable, list[int]]:
        """The ids of the rows that were here before and are not yet matched, the oldest last."""
        if subject not in self._known_rows:
            known = self._known_rows[subject] = defaultdict(list)
            query = (
                select(_decisions).where(decisions.of(subject)).order_by(_decisions.c.id.desc())
            )
            for row in self._connection.execute(query).mappings():
                known[_place(dict(row))].append(row["id"])
        return self._known_rows[subject]

    def _insert(self, table: Table, old_id: int, row: Row) -> int:
        """Insert a row under its old id, or under the next free one if that is higher."""
        new_id = max(old_id, self._last_id(table) + 1)
        self._connection.execute(table.insert(), {**row, "id": new_id})
        return new_id

    def _last_id(self, table: Table) -> int:
        return self._connection.scalar(select(func.max(table.c.id))) or 0

    def _translated(self, table: Table, row: Row) -> Row:
        stored = {name: row[name] for name in row if name in table.c and name != "id"}
        for name in stored.keys() & _REFERENCES.keys():
            if stored[name] is not None:
                if stored[name] not in (ids := self._ids[_REFERENCES[name]]):
                    raise InputError(f"a row of {table.name} has an unknown {name}")
                stored[name] = ids[stored[name]]
        # A clock that is ahead must not let a winner outrank what is measured here later.
        if stored.get("decided_at"):
            stored["decided_at"] = min(stored["decided_at"], self._now)
        return stored


def _place(decision: Row) -> Hashable:
    return decision["shape_id"], decision["target_id"], decision["patched"], decision["kept_for"]


def _identify(run: float, check: Check) -> tuple[Hashable, Hashable]:
    """What tells a check from all others, and what a pass shares with the failures it lifts."""
    rules = values.rules_of(check.target.backend)
    place = check.target, values.row_key(rules, check.shape)
    identity = run, place, check.candidate, bool(check.failure)
    return identity, (place, rules.in_fixed_order(check.candidate))
