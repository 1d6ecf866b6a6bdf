"""Audits a tuned table of any backend for rows that do not do what they say."""

from dataclasses import dataclass

from moetune.kernels import backends
from moetune.kernels.backends.formats import TableFile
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
    faults = sorted(table_format.audit(file), key=lambda fault: fault[:2])
    return [Finding(file.name, *fault) for fault in faults]
