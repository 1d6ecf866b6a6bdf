"""A small model of one database's labels, for one layer on one card.

A row is known by its time in microseconds, which no other row has.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    source: str
    token: int
    kernel: str
    us: float


class Check(NamedTuple):
    run: str
    token: int
    kernel: str
    software: str
    failed: bool


@dataclass(frozen=True)
class State:
    """A label's rows, newest first, those that it served, and the state that a rollback gives."""

    lineup: tuple[Row, ...] = ()
    served: tuple[Row, ...] = ()
    before: "State | None" = None


@dataclass
class Model:
    """`ids` has the id that each source has in this database. `events` are its withdrawals."""

    ids: dict[str, int | str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    withdrawn: set[str | Row] = field(default_factory=set)
    events: set[tuple[str, int]] = field(default_factory=set)
    labels: dict[str, State] = field(default_factory=dict)
    reviewed: set[str] = field(default_factory=set)

    def is_barred(self, row):
        failing = set()
        for check in self.checks:
            if check[1:3] == (row.token, row.kernel) and check.run not in self.withdrawn:
                (failing.add if check.failed else failing.discard)(check.software)
        return bool(failing)

    def is_usable(self, row):
        return not (self.is_barred(row) or {row, row.source} & self.withdrawn)

    def serving(self, lineup):
        first = {row.token: row for row in reversed(lineup) if self.is_usable(row)}
        return tuple(first[token] for token in sorted(first))

    def check(self, check):
        if check.failed or any(each.failed for each in self.checks):
            self.checks.append(check)

    def promote(self, sources, label, *, replace=False, by_hand=True):
        old = self.labels.get(label, State())
        given = [row for source in reversed(sources) for row in self.rows if row.source == source]
        tokens = {row.token for row in given}
        kept = [r for r in old.lineup if r not in given and (r.token in tokens or not replace)]
        lineup = (*given, *kept)
        if self.serving(lineup) != old.served or (by_hand and label not in self.reviewed):
            self.labels[label] = State(lineup, self.serving(lineup), old)
        if by_hand:
            self.reviewed.add(label)

    def roll_back(self, label):
        """The state that the label goes back to, or None if no row would change."""
        target = self.labels[label].before or State()
        lineup = []
        for row in target.lineup:
            is_behind = any(ahead.token == row.token for ahead in set(lineup) & set(target.served))
            if row in target.served or is_behind or not self.is_usable(row):
                lineup.append(row)
        if self.serving(lineup) == self.labels[label].served:
            return None
        self.labels[label] = State(tuple(lineup), self.serving(lineup), target.before)
        return target

    def set_withdrawn(self, source, token, withdrawn, event):
        rows = {row for row in self.rows if row.source == source and token in (None, row.token)}
        before = set(self.withdrawn)
        if withdrawn:
            self.withdrawn |= rows if token else {source}
        else:
            self.withdrawn -= rows if token else {source, *rows}
        if withdrawn and self.withdrawn != before:
            self.events.add((source, event))

    def take_bundle(self, origin, ids):
        """`ids` are those that the new sources have here."""
        for source in origin.ids:
            own = {source, *(row for row in origin.rows if row.source == source)}
            events = {event for event in origin.events if event[0] == source}
            if source in ids or source.startswith("verify"):
                self.rows += [row for row in origin.rows if row.source == source]
            elif not (events - self.events and own & origin.withdrawn):
                continue
            self.events |= events
            self.withdrawn |= own & origin.withdrawn
        self.ids |= ids
        unseen = [check for check in self.checks if check.failed]
        for check in origin.checks:
            if check in unseen:
                unseen.remove(check)
            is_blocked = not check.failed and any(each[1:4] == check[1:4] for each in unseen)
            if check not in self.checks and not is_blocked:
                self.checks.append(check)
        for label, state in origin.labels.items():
            if label not in self.labels and state.lineup:
                self.labels[label] = State(state.lineup)
                self.reviewed |= origin.reviewed & {label}

    def follow(self):
        for label, state in self.labels.items():
            if (served := self.serving(state.lineup)) != state.served:
                self.labels[label] = State(state.lineup, served, state.before)
