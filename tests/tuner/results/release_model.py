"""A small model of one database's labels, for one layer on two cards that share its keys.

A row is known by its time in microseconds, which no other row has. An import names no card.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    source: str
    token: int
    kernel: str
    us: float
    card: str


class Check(NamedTuple):
    run: str
    token: int
    kernel: str
    card: str
    software: str
    failed: bool


def cards_of(rows):
    return sorted({row.card for row in rows} - {""})


def share_a_key(ours, theirs):
    return ours.token == theirs.token and len(cards_of([ours, theirs])) < 2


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
                (failing.add if check.failed else failing.discard)((check.card, check.software))
        return any(row.card in ("", card) for card, _ in failing)

    def is_usable(self, row):
        return not (self.is_barred(row) or {row, row.source} & self.withdrawn)

    def serving(self, lineup):
        served = []
        for row in filter(self.is_usable, lineup):
            if not any(share_a_key(row, ahead) for ahead in served):
                served.append(row)
        return tuple(sorted(served))

    def check(self, check):
        if check.failed or any(each.failed for each in self.checks):
            self.checks.append(check)

    def promote(self, sources, label, *, replace=False, by_hand=True):
        """False if the label refuses, since its export would come to need a card's name."""
        old = self.labels.get(label, State())
        given = [row for source in reversed(sources) for row in self.rows if row.source == source]
        kept = [
            row
            for row in old.lineup
            if row not in given and (not replace or any(share_a_key(row, new) for new in given))
        ]
        while revived := set(self.serving([*given, *kept])) - {*given, *old.served}:
            kept = [row for row in kept if row not in revived]
        cards = cards_of(served := self.serving([*given, *kept]))
        if old.served and len(cards_of(old.served)) < len(cards) == 2:
            return False
        lineup = tuple(r for r in (*given, *kept) if len(cards) != 1 or r.card in ("", *cards))
        if served != old.served or (by_hand and label not in self.reviewed):
            self.labels[label] = State(lineup, served, old)
        if by_hand:
            self.reviewed.add(label)
        return True

    def roll_back(self, label):
        """The state that the label goes back to, or None if no row would change."""
        target = self.labels[label].before or State()
        lineup = []
        for row in target.lineup:
            is_behind = any(share_a_key(ahead, row) for ahead in set(lineup) & set(target.served))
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
            is_blocked = not check.failed and any(each[1:5] == check[1:5] for each in unseen)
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
