"""What an audit reports."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["error", "warning"]
LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    level: Level
    message: str


class Fault(NamedTuple):
    """A finding that does not yet know its file."""

    line: int
    level: Level
    message: str


def error(line: int, message: str) -> Fault:
    return Fault(line, "error", message)


def warning(line: int, message: str) -> Fault:
    return Fault(line, "warning", message)


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= LONGEST_QUOTE else f"{cell[:LONGEST_QUOTE]}...")
