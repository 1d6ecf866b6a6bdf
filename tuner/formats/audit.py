"""Audits a tuned table of any backend for rows that do not do what they say."""

from collections.abc import Sequence
from dataclasses import dataclass

from moetune.kernels import backends
from moetune.kernels.backends.formats import Format, TableFile
from moetune.kernels.table.faults import Level


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    level: Level
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.level}: {self.message}"


def audit(name: str, content: bytes) -> list[Finding]:
    """The findings in line order. Raises InputError if this is no tuned table at all."""
    return audit_file(TableFile(name, content))


def audit_file(file: TableFile) -> list[Finding]:
    _, table_format = next(backends.formats_of(file))
    return _findings(file, table_format)


def audit_together(files: Sequence[TableFile]) -> list[Finding]:
    """The findings that arise only when an engine reads several of these files together."""
    groups: dict[tuple[str, str], tuple[Format, list[TableFile]]] = {}
    for file in files:
        dialect, table_format = next(backends.formats_of(file))
        groups.setdefault((dialect.name, table_format.name), (table_format, []))[1].append(file)
    return [
        Finding(name, *fault)
        for table_format, own in groups.values()
        for name, fault in table_format.audit_together(own)
    ]


def errors(file: TableFile, table_format: Format) -> list[Finding]:
    return [found for found in _findings(file, table_format) if found.level == "error"]


def _findings(file: TableFile, table_format: Format) -> list[Finding]:
    faults = sorted(table_format.audit(file), key=lambda fault: fault[:2])
    return [Finding(file.name, *fault) for fault in faults]
