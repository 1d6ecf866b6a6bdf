"""The rows that differ between two tables, sweeps, imports or labels."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from moetune.db import Database, Move, Selection, UnknownSweep, Winner
from moetune.db.labels import unknown_label
from moetune.db.values import rules_of
from moetune.db.winners import top_rows
from moetune.kernels import backends
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.plain_table import PlainTable
from moetune.kernels.errors import InputError
from moetune.kernels.matches import spelled
from moetune.kernels.table import TableRow
from moetune.tuner.results.active import (
    active_winners,
    check_filters,
    installed,
    require_one_backend,
)
from moetune.tuner.results.ambiguity import require_distinct_cards


@dataclass(frozen=True)
class Change:
    """One key that differs. A side is None where it has no row for the key."""

    old: TableRow | None
    new: TableRow | None

    @property
    def kind(self) -> Literal["added", "removed", "changed"]:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    @property
    def row(self) -> TableRow:
        """The row that gives the change its shape and device."""
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def unstated(self) -> tuple[str, ...]:
        """The shape's columns that the row's file leaves out. A stored winner has no line."""
        return rules_of(self.row.backend).columns_not_in_file_name if self.row.line else ()

    def describe(self) -> str:
        shape = self.row.shape
        if not self.unstated:
            return str(shape)
        stated = {name: size for name, size in shape.sizes().items() if name not in self.unstated}
        return spelled({**stated, "quant": getattr(shape, "quant", None)})


def changes(old: Iterable[TableRow], new: Iterable[TableRow]) -> list[Change]:
    """The keys whose candidates differ, by device, layer and token count. Times do not count."""
    before, after = _by_key(old), _by_key(new)
    pairs = (Change(before.get(key), after.get(key)) for key in {**before, **after})
    differing = [c for c in pairs if not (c.old and c.new and c.old.candidate == c.new.candidate)]
    return sorted(differing, key=_order)


def of_move(move: Move) -> list[Change]:
    """The keys whose candidates a label's move changes."""
    pairs = (change for change in move.changes if change.kind != "retimed")
    rows = (Change(old.row if old else None, new.row if new else None) for old, new in pairs)
    return sorted(rows, key=_order)


def stored_selection(reference: str, filters: Selection) -> Selection | None:
    """What `sweep:ID`, `import:N` or `label:L` selects. None for anything else, such as a path."""
    kind, _, name = reference.partition(":")
    if kind == "label" and name:
        return replace(filters, label=name)
    if kind in ("sweep", "import") and name:
        if not re.fullmatch(r"[0-9]{1,18}", name):
            raise InputError(f"{reference[:40]!r} names no {kind}; ids are whole numbers")
        if kind == "import":
            return replace(filters, import_id=int(name))
        return replace(filters, sweep_id=int(name))
    return None


def stored_rows(database: Database, selection: Selection, *, patched: bool) -> list[TableRow]:
    """The usable rows of a sweep, an import or a label. `L@N` is release N of the label L."""
    check_filters(selection)
    found = installed(_stored(database, selection, patched))
    rows = [winner.row for winner in active_winners(found)]
    owners = [row.backend for row in rows if row.shape.kind == "moe"]
    require_one_backend(owners, "a side of a diff holds one backend's winners")
    by_card = {
        name: any(each.names_cards for each in backends.dialect(name).formats())
        for name in {row.backend for row in rows}
    }
    for table_format in backends.dialect(owners[0]).formats()[:1] if owners else ():
        require_distinct_cards(found, table_format)
    return [row if by_card[row.backend] else replace(row, device_name="") for row in rows]


def _stored(database: Database, selection: Selection, patched: bool) -> list[Winner]:
    label = selection.label
    if selection.sweep_id is not None:
        database.sweeps.get(selection.sweep_id)
    elif selection.import_id is not None:
        if all(each.id != selection.import_id for each in database.imports.newest_first()):
            raise UnknownSweep(f"there is no import {selection.import_id}")
    elif label is not None and database.labels.release_of(label) is None:
        if not (earlier := re.fullmatch(r"(.+)@([0-9]{1,18})", label)):
            raise unknown_label(label)
        rows = database.labels.rows(earlier[1], int(earlier[2]), selection.without_label())
        return top_rows(rows, patched=patched)
    return database.winners.usable(selection, patched=patched)


def file_rows(files: Sequence[TableFile], notice: Callable[[str], None]) -> list[TableRow]:
    """The rows of some files that an engine would use. Each damaged one gets a warning."""
    rows: list[TableRow] = []
    for file in files:
        dialect, table_format = next(backends.formats_of(file))
        # An import of a plain table skips rows that cannot run, and a diff must show those.
        if table_format.imports and not isinstance(table_format, PlainTable):
            table = table_format.importable(file)
            live = [row for at, row in enumerate(table.rows) if at not in table.idle]
            rows += [replace(row, backend=dialect.name) for row in live]
            damaged = table.skipped
        else:
            live, damaged = table_format.read(file).tuned_rows()
            rows += [replace(row, backend=backends.dialect_of(row).name) for row in live]
        for fault in damaged:
            notice(f"warning: not compared: {fault}")
    return rows


def _by_key(rows: Iterable[TableRow]) -> dict[tuple[Any, ...], TableRow]:
    """The first row of each key, as in an engine."""
    first: dict[tuple[Any, ...], TableRow] = {}
    for row in rows:
        first.setdefault((row.device_name, row.lookup_key()), row)
    return first


def _order(change: Change) -> tuple[Any, ...]:
    row = change.row
    token, *layer = row.shape.key().values()
    variant = rules_of(row.backend).row_variant(row.shape)
    return row.gfx, row.cu_num, row.device_name, row.shape.kind, layer, variant, token
