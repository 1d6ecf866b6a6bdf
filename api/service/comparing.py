"""`diff` between any two sides: files on this machine, or stored rows wherever they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from moetune.api.schema.changes import change_of
from moetune.db import Selection
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.matches import NothingFound
from moetune.kernels.table import TableRow
from moetune.tuner.formats import files
from moetune.tuner.formats.table_files import read_tables, tables_among
from moetune.tuner.results import diff

if TYPE_CHECKING:
    from moetune.api.service.connecting import Operations


def compare(
    connect: Callable[[], AbstractContextManager[Operations]],
    old: str,
    new: str,
    filters: Selection,
    notice: Callable[[str], None],
    patched: bool,
) -> list[diff.Change]:
    """The changes between two sides, each a table, a folder of them, or stored rows.

    Beside a file, stored rows stand for the file that exporting them would give. Two
    files need no database, so `connect` is then never called.
    """
    stored = {side: diff.stored_selection(side, filters) for side in (old, new)}
    rows = {side: _rows(read_tables([side]), notice) for side in stored if not stored[side]}
    if len(rows) == len(stored):
        return diff.changes(rows[old], rows[new])
    with connect() as operations:
        if not rows:
            return [change_of(view) for view in operations.diff(old, new, filters, patched)]
        (like,) = rows.values()
        for side, selection in stored.items():
            if selection and _is_release(operations, side):
                rows[side] = _listed(operations, side, filters, patched)
            elif selection:
                operations.diff(side, side, filters, patched)  # Refuses one that does not exist.
                rows[side] = _exported(operations, selection, like, patched, notice)
    return diff.changes(rows[old], rows[new])


def _is_release(operations: Operations, side: str) -> bool:
    """Whether a side is `label:L@N`, as opposed to a label with such a name."""
    return "@" in side and all(side != f"label:{each.label}" for each in operations.labels())


def _listed(
    operations: Operations, side: str, filters: Selection, patched: bool
) -> list[TableRow]:
    """The rows of a side that has no export."""
    return [change_of(view).row for view in operations.diff(None, side, filters, patched)]


def _exported(
    operations: Operations,
    selection: Selection,
    like: Sequence[TableRow],
    patched: bool,
    notice: Callable[[str], None],
) -> list[TableRow]:
    """The rows that exporting `selection` gives, for the kinds of shape that `like` has."""
    rows = []
    for kind in sorted({row.shape.kind for row in like} or {"moe"}):
        try:
            if kind == "router":
                written = operations.export("router", selection)
            else:
                written = operations.export(None, selection, patched=patched)
        except NothingFound:
            continue
        if written.is_table:
            contents = {name: b"".join(files.pieces(c)) for name, c in written.files.items()}
            rows += _rows(
                tables_among(contents) if written.folder else [*contents.items()], notice
            )
    return rows


def _rows(tables: Sequence[tuple[str, bytes]], notice: Callable[[str], None]) -> list[TableRow]:
    return diff.file_rows([TableFile(*table) for table in tables], notice)
