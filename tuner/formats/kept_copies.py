"""Keeps a table that an export is about to replace, where the new file lacks some of its keys."""

import filecmp
import shutil
from collections.abc import Hashable
from itertools import count
from pathlib import Path

from moetune.kernels import backends
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import counted
from moetune.kernels.table.text import read_document
from moetune.tuner.formats.table_files import parts_of


def loss(old: Path, new: Path, *, is_table: bool) -> str | None:
    """What replacing `old` with `new` would lose, if anything. `is_table` describes `new`."""
    if not old.stat().st_size or filecmp.cmp(old, new, shallow=False):
        return None
    # A file that is one part of a table is read as if it were the whole.
    name = parts_of(str(old), lambda _: True)[0]
    theirs = _keys(old, name)
    if theirs is None:
        return "cannot be read as a tuned table" if is_table else None
    ours = _keys(new, name) if is_table else None
    if lost := len(theirs - (ours or set())):
        return f"has {counted(lost, 'key')} that the new file lacks"
    return None


def keep(path: Path) -> Path:
    """Copy a file to a new name beside it, which no search for its suffix finds."""
    for number in count(1):
        kept = path.with_name(f"{path.name}.kept-{number}")
        try:
            copy = kept.open("xb")
        except FileExistsError:
            continue
        try:
            with copy, path.open("rb") as original:
                shutil.copymode(path, kept)
                shutil.copyfileobj(original, copy)
        except OSError:
            kept.unlink()
            raise
        break
    return kept


def _keys(path: Path, name: str) -> set[Hashable] | None:
    """A tuned table's keys, each with its backend. A damaged row counts as a key of its own.

    A file in a folder spells the engine's defaults out, so there a key stands with its config.
    """
    try:
        file = TableFile(name, read_document(path))
        _, table_format = next(backends.formats_of(file))
        rows, damaged = table_format.read(file).tuned_rows()
    except InputError:
        return None
    if rows and "status" in rows[0].cells:  # Trials have a table's columns too.
        return None
    keys = {
        (
            backends.dialect_of(row).name,
            row.lookup_key(),
            table_format.writes_folder and row.candidate,
        )
        for row in rows
    }
    return {*keys, *damaged}
