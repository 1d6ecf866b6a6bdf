"""The one reader of CSV tables, for shape lists and tuned tables alike.

It reads a file as people save one, or else literally, as an engine does.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import spelling
from moetune.kernels.table.layout import Section, find_sections, literal_section
from moetune.kernels.table.rows import (
    OWN_FMOE_HEADER,
    OWN_KERNEL_PREFIX,
    ROUTER_HEADER,
    TUNED_COLUMNS,
    Cells,
    TableRow,
    parse_row,
)
from moetune.kernels.table.text import decode

# Enough rows to show a table's decimal mark, if any do.
_SAMPLED_ROWS = 5000


@dataclass(frozen=True)
class Record:
    """One row, by column name.

    `cells` are in AITER's spellings, and hold "" for the columns that a short row is `lacking`.
    A row with a `fault` could not be lined up with its header or respelled, and has none.
    """

    line: int
    cells: Cells = field(hash=False)
    lacking: tuple[str, ...]
    header_line: int
    fault: InputError | None = None


class Table:
    """A CSV table that has been split into rows.

    `header` is the first header's columns. `remarks` are the lines of prose among the rows.
    """

    def __init__(self, sections: list[Section], source: str | None, literal: bool) -> None:
        first = next((section for section in sections if section.rows), sections[-1])
        self.source = source
        self.header = tuple(dict.fromkeys(filter(None, first.columns)))
        self.header_line = first.line
        self.delimiter = first.delimiter
        self.remarks = tuple(line for section in sections for line in section.prose)
        self._sections, self._literal = sections, literal

    def __iter__(self) -> Iterator[Record]:
        """Each record as it is parsed, for a reader that may stop early."""
        for section in self._sections:
            yield from _records(section, self._literal)

    @cached_property
    def records(self) -> tuple[Record, ...]:
        return tuple(self)

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows in file order, and an error for each damaged one.

        Raises InputError if this is no tuned table at all.
        """
        rows, faults = self._tuned_rows
        return list(rows), list(faults)

    @cached_property
    def _tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        for name in ("token", "model_dim", "expert", *TUNED_COLUMNS):
            if name not in self.header:
                is_list = not set(TUNED_COLUMNS[1:]) & set(self.header)
                hint = "; a list of shapes is not a tuned table" if is_list else ""
                reason = f"the column is missing{hint}"
                raise InputError(reason, name, self.header_line, self.source)
        rows, faults = [], []
        for record in self.records:
            try:
                if record.fault:
                    raise record.fault
                rows.append(parse_row(record.cells, record.line))
            except InputError as error:
                faults.append(error.at(source=self.source))
        return rows, faults


def read_table(content: bytes | str, source: str | None = None, *, literal: bool = False) -> Table:
    """Split a CSV into rows. Raises InputError only if it holds no table, not for a bad row.

    With `literal`, nothing is respelled and no line is passed over.
    """
    try:
        sections = [literal_section(content)] if literal else _sections(content)
        return Table(sections, source, literal)
    except InputError as error:
        raise error.at(source=source) from None


def read_rows(path: str | os.PathLike[str]) -> list[TableRow]:
    """A tuned table's rows, read literally for the runtime. The first damaged row raises."""
    source = os.fspath(path)
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=source) from None
    table = read_table(content, source, literal=True)
    rows, faults = table.tuned_rows()
    if faults:
        raise faults[0]
    _require_whole(table, ends_its_line=content.endswith((b"\n", b"\r")))
    return rows


def _require_whole(table: Table, *, ends_its_line: bool) -> None:
    """Refuse a table that a failed copy has cut inside its header or a row."""
    is_full = any(set(full) <= set(table.header) for full in (OWN_FMOE_HEADER, ROUTER_HEADER))
    if not (table.records or ends_its_line or is_full):
        reason = "ends inside its header; is it cut short?"
        raise InputError(reason, line=table.header_line, source=table.source)
    for record in table.records:
        # AITER takes rows without their last cells, and people add such rows to its tables.
        is_own = record.cells["kernelName1"].startswith(OWN_KERNEL_PREFIX)
        if record.lacking and (is_own or (record is table.records[-1] and not ends_its_line)):
            reason = "the row ends before this column; is it cut short?"
            raise InputError(reason, record.lacking[0], record.line, table.source)


def _sections(content: bytes | str) -> list[Section]:
    text = decode(content)
    if sections := find_sections(text):
        return sections
    names = ",".join(MoeShape.SIZE_COLUMNS)
    raise InputError(f"has no header such as {names}" if text.strip() else "is empty")


def _records(section: Section, literal: bool) -> Iterator[Record]:
    marks = {} if literal else _decimal_marks(section)
    for line, cells in section.rows:
        try:
            named, fault = _by_column(cells, section.columns, literal), None
            if not literal:
                named = spelling.respell(named, marks)
        except InputError as error:
            named, fault = {}, error.at(line=line)
        lacking = tuple(section.columns[len(cells or ()) :])
        yield Record(line, named, lacking, section.line, fault)


def _decimal_marks(section: Section) -> dict[str, str | None]:
    """Each numeric column's own decimal mark, or else the one that the others agree on."""
    rows = [cells for _, cells in section.rows[:_SAMPLED_ROWS] if cells]
    own = {
        name: spelling.decimal_mark(cells[index] for cells in rows if index < len(cells))
        for index, name in enumerate(section.columns)
        if name in spelling.NUMERIC_COLUMNS
    }
    shown = set(filter(None, own.values()))
    usual = shown.pop() if len(shown) == 1 else "." if section.delimiter == "," else None
    return {name: mark or usual for name, mark in own.items()}


def _by_column(cells: list[str] | None, columns: list[str], literal: bool) -> dict[str, str]:
    if cells is None:
        raise InputError("has a quote that is never closed")
    if "".join(cells[len(columns) :]).strip():
        counts = f"has {len(cells)} cells, but the header names {len(columns)} columns"
        raise InputError("has more cells than the header" if literal else counts)
    cells = cells[: len(columns)]
    row: dict[str, str] = {}
    for name, cell in zip_longest(
        columns, cells if literal else map(spelling.bare, cells), fillvalue=""
    ):
        if name and row.setdefault(name, cell) != cell and name in spelling.KNOWN_COLUMNS:
            raise InputError("two columns have this name, and their cells differ", name)
    return row
