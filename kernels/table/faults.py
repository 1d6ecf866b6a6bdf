"""What an audit of a table reports."""

from typing import Literal, NamedTuple

Level = Literal["error", "warning"]
LONGEST_QUOTE = 60


class Fault(NamedTuple):
    """One finding on one line. An error is a row that cannot do what it says."""

    line: int
    level: Level
    message: str


def error(line: int, message: str) -> Fault:
    return Fault(line, "error", message)


def warning(line: int, message: str) -> Fault:
    return Fault(line, "warning", message)


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= LONGEST_QUOTE else f"{cell[:LONGEST_QUOTE]}...")
