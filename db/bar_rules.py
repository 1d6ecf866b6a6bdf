"""Which rows a sequence of checks bars. These rules read no database and no clock.

A failed check bars its candidate for that key and model of card, under any software. A later pass
lifts the bar, but only under the software that set it. A kernel that sums in any order shares its
bars with its fixed-order twin, since the runtime runs the twin in its place.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from moetune.db import values
from moetune.db.records import Check, Target
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.kernels.table import TableRow

# Failed checks, oldest first, by backend, key and the candidate that they bar.
_Index = dict[tuple[str, Hashable, Candidate], list[Check]]


class BarSet:
    """The bars that stand after some checks, which are given oldest first."""

    def __init__(self, checks: Iterable[Check]) -> None:
        self._by_key: _Index = defaultdict(list)
        for check in checks:
            backend = check.target.backend
            rules = values.rules_of(backend)
            for barred in {check.candidate, rules.in_fixed_order(check.candidate)}:
                standing = self._by_key[backend, values.row_key(rules, check.shape), barred]
                if check.failure:
                    standing.append(check)
                else:
                    standing[:] = [bar for bar in standing if not _lifts(check, bar, barred)]
        # An entry of a layer's file also serves the token counts around it, in any layer that
        # has the file's name.
        self._by_file: _Index = defaultdict(list)
        self._families: set[str] = set()
        for (backend, _, barred), standing in self._by_key.items():
            self._families.update(family_of(bar.shape) for bar in standing)
            if (rules := values.rules_of(backend)).columns_not_in_file_name:
                for bar in standing:
                    self._by_file[backend, rules.table_key(bar.shape.layer()), barred].append(bar)

    def __bool__(self) -> bool:
        return bool(self._families)

    def may_bar(self, shape: Shape) -> bool:
        """A quick test, which is false for most shapes that have no barred row."""
        return family_of(shape) in self._families

    def on_measured(self, row: TableRow, *, but_for: Target | None = None) -> str | None:
        """Why a row that was measured on the card that it names is barred, if it is."""
        card = row.gfx, row.cu_num, row.device_name
        for bar in _on(self._by_key, row, values.row_key(values.rules_of(row.backend), row.shape)):
            device = bar.target.device
            if (device.arch, device.cu_num, device.name) == card and bar.target != but_for:
                return bar.failure
        return None

    def on_imported(self, row: TableRow) -> str | None:
        """Why a table's row is barred: by a failure on any card whose engine would read it."""
        rules = values.rules_of(row.backend)
        if rules.columns_not_in_file_name:
            found = _on(self._by_file, row, row.shape.layer())
        else:
            found = _on(self._by_key, row, values.row_key(rules, row.shape))
        return next((bar.failure for bar in found if rules.is_for(row, bar.target.device)), None)

    def on_line(self, backend: str, row: TableRow) -> str | None:
        """The same for a row as a file spells it."""
        try:
            candidate = values.rules_of(backend).candidate_of(row)
        except InputError:
            return None
        named = replace(row, backend=backend, candidate=candidate or row.candidate)
        return self.on_imported(named)


def family_of(shape: Shape) -> str:
    """What a check shares with each row that it can bar, as SQLite spells a JSON list.

    Every table's key, and every file's name, has these two sizes.
    """
    return f"[{getattr(shape, 'inter_dim', 'null')},{shape.expert}]"


def _lifts(passed: Check, bar: Check, barred: Candidate) -> bool:
    """A twin's own pass clears the twin, and leaves the kernel that failed barred."""
    return passed.target == bar.target and passed.candidate in (bar.candidate, barred)


def _on(index: _Index, row: TableRow, key: Hashable) -> list[Check]:
    """The bars on a row's candidate and on its twin, the newest first."""
    twin = values.rules_of(row.backend).in_fixed_order(row.candidate)
    both = dict.fromkeys((row.candidate, twin))
    return [bar for each in both for bar in reversed(index.get((row.backend, key, each), ()))]
