"""Reads a table as literally as an engine does, and reports where that changes its meaning."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import OWN_FMOE_HEADER, ROUTER_HEADER, Cells, flag, whole_number
from moetune.tuner.formats.audit.findings import Fault, error, quoted
from moetune.tuner.sources.spelling import MEASURE_COLUMNS
from moetune.tuner.sources.tables import Table

LAUNCH_COLUMNS = tuple(
    name for name in dict.fromkeys(OWN_FMOE_HEADER + ROUTER_HEADER) if name not in MEASURE_COLUMNS
)
MOE_COLUMNS_NEEDED = (*MoeShape.KEY_COLUMNS, "ksplit", "kernelName2")


def faults(
    table: Table, content: bytes, unparsed_lines: Collection[int | None]
) -> Iterator[Fault]:
    """`unparsed_lines` have been reported as damaged already."""
    if "inter_dim" in table.header:
        yield from _missing_columns(table)
    try:
        (_, header), *lines = _literal_lines(table, content)
    except InputError as fault:
        yield error(fault.line or 1, f"no engine can read this file: {fault.reason}")
        return
    if misnamed := [n for n in table.header if n in LAUNCH_COLUMNS and n not in header]:
        yield error(table.header_line, f"the header must spell exactly: {', '.join(misnamed)}")
    records = {record.line: record for record in table.records}
    for line, cells in lines:
        if line in unparsed_lines:
            continue
        if line not in records:
            yield error(line, f"{_kind_of_line(cells)} is read as a row, and spoils the table")
        elif records[line].header_line != table.header_line:
            continue  # That second header is the fault, and it may have other columns.
        elif len(cells) > len(header):
            yield error(line, f"has {len(cells)} cells, but the header has {len(header)}")
        elif misspelt := _misspelt(dict(zip(header, cells, strict=False)), records[line].cells):
            yield error(line, f"an engine takes cells literally: {'; '.join(misspelt)}")


def _missing_columns(table: Table) -> Iterator[Fault]:
    if missing := [name for name in MOE_COLUMNS_NEEDED if name not in table.header]:
        yield error(table.header_line, f"the header lacks {', '.join(missing)}")


def _literal_lines(table: Table, content: bytes) -> list[tuple[int, list[str]]]:
    """The header and the rows as plain CSV, each with the line that it starts on."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("it is not in UTF-8; save it as CSV UTF-8")
    if table.delimiter != ",":
        reason = f"its cells are separated by {table.delimiter!r}, not by commas"
        raise InputError(reason, line=table.header_line)
    reader, lines, start = csv.reader(io.StringIO(text.replace("\r\r\n", "\n"), None)), [], 1
    try:
        for cells in reader:
            if len(cells) > 1 or "".join(cells).strip():
                lines.append((start, cells))
            start = reader.line_num + 1
    except csv.Error as fault:
        raise InputError(str(fault), line=start) from None
    if lines[0][0] != table.header_line:
        raise InputError(f"the header must come first, and is on line {table.header_line}")
    return lines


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
    """Whole numbers may be padded or end in `.0`, and flags may be True or False."""
    if literal == meant:
        return True
    for parse in (whole_number, flag):
        with suppress(InputError):
            return str(parse({"cell": literal.strip()}, "cell")) == meant
    return False
