"""Stores an AITER table, so that `best` answers from it and `export` writes it again."""

from collections.abc import Sequence
from dataclasses import dataclass

from moetune.db import Database, ImportedRow
from moetune.kernels.backends.aiter import DIALECT
from moetune.kernels.backends.aiter.rows import is_fallback
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow
from moetune.tuner.formats.aiter_table import listed_lines, lookup_key, read_aiter_table


@dataclass(frozen=True)
class Imported:
    """`rows` were stored, and each of `skipped` says why one was not.

    `devices` read like `gfx950/256`. A table that is not new was stored before.
    """

    name: str
    rows: int
    devices: tuple[str, ...]
    skipped: tuple[InputError, ...]
    warnings: tuple[str, ...]
    is_new: bool

    def __str__(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows != 1)} for {', '.join(self.devices)}"
        stored = f"imported {rows}" if self.is_new else f"its {rows} had been imported before"
        skipped = f"; skipped {len(self.skipped)} damaged" if self.skipped else ""
        return f"{self.name}: {stored}{skipped}"


def import_table(database: Database, name: str, content: bytes | str) -> Imported:
    """Stores every sound row, ahead of all earlier imports. Raises InputError if there is none."""
    table = read_aiter_table(content, name)
    if not table.rows:
        raise InputError("has a header, but no rows", source=name)
    live = [row for row in table.rows if not is_fallback(row)]
    first = {lookup_key(row): row for row in reversed(live)}
    stored = [_stored(row, serves=first.get(lookup_key(row)) is row) for row in table.rows]
    is_new = database.winners.add_import(DIALECT.name, name, stored)

    repeated = [row for row in live if first[lookup_key(row)] is not row]
    unreached = [row for row in live if DIALECT.bucket(row.shape.token) != row.shape.token]
    warnings = (
        *map(str, table.doubts),
        *_warning(name, repeated, "an earlier row has the same key, and wins"),
        *_warning(name, unreached, "no lookup reaches this token count; it is stored as it is"),
    )
    devices = sorted({f"{row.gfx or 'any'}/{row.cu_num}" for row in table.rows})
    return Imported(name, len(stored), tuple(devices), table.skipped, warnings, is_new)


def _stored(row: TableRow, *, serves: bool) -> ImportedRow:
    return ImportedRow(
        row.shape, row.candidate, row.gfx, row.cu_num, row.us, row.line, row.cells, serves
    )


def _warning(name: str, rows: Sequence[TableRow], reason: str) -> list[str]:
    return [f"{name}: {listed_lines(rows)}: {reason}"] if rows else []
