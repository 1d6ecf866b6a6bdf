"""Stores a tuned table, so that `best` answers from it and `export` writes it again."""

from dataclasses import dataclass, replace

from moetune.db import Database
from moetune.kernels import backends
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import counted
from moetune.tuner.formats.audit import Finding, errors


@dataclass(frozen=True)
class Imported:
    """What became of one table: `rows` were stored, and each of `skipped` says why one was not.

    `devices` read like `gfx950/256`. A table that is not new was stored before.
    `errors` are what else `check` calls an error; those rows are stored all the same.
    """

    id: int | None
    name: str
    rows: int
    devices: tuple[str, ...]
    skipped: tuple[InputError, ...]
    warnings: tuple[str, ...]
    is_new: bool
    errors: tuple[Finding, ...]

    def __str__(self) -> str:
        rows = f"{counted(self.rows, 'row')} for {', '.join(self.devices)}"
        stored = f"imported {rows}" if self.is_new else f"its {rows} had been imported before"
        stored = stored if self.id else f"has {rows}, which were not stored"
        skipped = f"; skipped {len(self.skipped)} damaged" if self.skipped else ""
        return f"{self.name}: {stored}{skipped}"


def import_table(
    database: Database, name: str, content: bytes | str, *, dry_run: bool = False
) -> Imported:
    """Stores every sound row, ahead of all earlier imports. Raises InputError if there is none."""
    file = TableFile(name, content)
    dialect, reader = next(pair for pair in backends.formats_of(file) if pair[1].imports)
    table = reader.importable(file)
    if not table.rows:
        empty = InputError("has a header, but no rows", source=name)
        raise table.skipped[0] if table.skipped else empty
    damaged = {fault.line for fault in table.skipped}
    devices = {row.device_name or f"{row.gfx or 'any'}/{row.cu_num}" for row in table.rows}
    report = Imported(
        id=None,
        name=name,
        rows=len(table.rows),
        devices=tuple(sorted(devices)),
        skipped=tuple(table.skipped),
        warnings=tuple(table.warnings),
        is_new=True,
        errors=tuple(found for found in errors(file, reader) if found.line not in damaged),
    )
    if dry_run:
        return report
    record, is_new = database.imports.add(dialect.name, name, table.rows, table.idle)
    withdrawn = f"{name} is withdrawn; `moetune restore import:{record.id}` makes it serve"
    warnings = (*report.warnings, withdrawn) if record.withdrawn else report.warnings
    return replace(report, id=record.id, is_new=is_new, warnings=warnings)
