"""Audits a tuned table of any backend for rows that do not do what they say."""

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
    file = TableFile(name, content)
    _, table_format = next(backends.formats_of(file))
    return _findings(file, table_format)


def errors(file: TableFile, table_format: Format) -> list[Finding]:
    return [found for found in _findings(file, table_format) if found.level == "error"]


def _findings(file: TableFile, table_format: Format) -> list[Finding]:
    faults = sorted(table_format.audit(file), key=lambda fault: fault[:2])
    return [Finding(file.name, *fault) for fault in faults]
