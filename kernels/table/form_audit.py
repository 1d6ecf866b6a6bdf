"""Audits the form of a tuned CSV, by reading it as a person means it and as an engine does."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table.faults import Fault, error, quoted, warning
from moetune.kernels.table.layout import Section, literal_section
from moetune.kernels.table.reader import Table
from moetune.kernels.table.rows import OWN_FMOE_HEADER, ROUTER_HEADER, Cells, flag, whole_number
from moetune.kernels.table.spelling import MEASURE_COLUMNS

LAUNCH_COLUMNS = tuple(
    name for name in dict.fromkeys(OWN_FMOE_HEADER + ROUTER_HEADER) if name not in MEASURE_COLUMNS
)
MOE_COLUMNS_NEEDED = (*MoeShape.KEY_COLUMNS, "ksplit", "kernelName2")


def form_faults(table: Table, content: bytes | str) -> Iterator[Fault]:
    """Faults for damaged rows, and for anything that moetune can read but an engine cannot.

    Raises InputError if this is no tuned table at all.
    """
    _, unparsed = table.tuned_rows()
    missing = [name for name in MOE_COLUMNS_NEEDED if name not in table.header]
    if missing and "inter_dim" in table.header:
        yield error(table.header_line, f"the header lacks {', '.join(missing)}")
    yield from _literal_faults(table, content, {fault.line for fault in unparsed})
    for fault in unparsed:
        yield error(fault.line or 1, f"damaged row: {InputError(fault.reason, fault.field)}")
    if not table.records:
        yield warning(table.header_line, "the table has no rows")


def _literal_faults(
    table: Table, content: bytes | str, unparsed_lines: Collection[int | None]
) -> Iterator[Fault]:
    try:
        literal = _as_engines_read(table, content)
    except InputError as fault:
        yield error(fault.line or 1, f"no engine can read this file: {fault.reason}")
        return
    header = literal.columns
    if misnamed := [n for n in table.header if n in LAUNCH_COLUMNS and n not in header]:
        yield error(table.header_line, f"the header must spell exactly: {', '.join(misnamed)}")
    records = {record.line: record for record in table.records}
    for line, cells in literal.rows:
        if cells is None or line in unparsed_lines:
            continue
        if line not in records:
            yield error(line, f"{_kind_of_line(cells)} is read as a row, and spoils the table")
        elif records[line].header_line != table.header_line:
            continue  # That second header is the fault, and it may have other columns.
        elif len(cells) > len(header):
            yield error(line, f"has {len(cells)} cells, but the header has {len(header)}")
        elif misspelt := _misspelt(dict(zip(header, cells, strict=False)), records[line].cells):
            yield error(line, f"an engine takes cells literally: {'; '.join(misspelt)}")


def _as_engines_read(table: Table, content: bytes | str) -> Section:
    try:
        literal = literal_section(content)
    except InputError as fault:
        reason = f"it {fault.reason}" if fault.line else "it is not in UTF-8; save it as CSV UTF-8"
        raise InputError(reason, line=fault.line) from None
    if table.delimiter != ",":
        reason = f"its cells are separated by {table.delimiter!r}, not by commas"
        raise InputError(reason, line=table.header_line)
    if literal.line != table.header_line:
        raise InputError(f"the header must come first, and is on line {table.header_line}")
    return literal


def _kind_of_line(cells: list[str]) -> str:
    if not "".join(cells).strip():
        return "a line of blank cells"
    return "a second header" if "token" in cells else "a comment or a title"


def _misspelt(literal: Cells, meant: Cells) -> list[str]:
    return [
        f"{name} {quoted(literal[name])} must be written {quoted(meant[name])}"
        for name in LAUNCH_COLUMNS
        if name in literal and meant.get(name) and not _reads_as(literal[name], meant[name])
    ]


def _reads_as(literal: str, meant: str) -> bool:
    """Whether an engine reads a cell as meant. It accepts padding, `.0`, True and False."""
    if literal == meant:
        return True
    for parse in (whole_number, flag):
        with suppress(InputError):
            return str(parse({"cell": literal.strip()}, "cell")) == meant
    return False
