"""The one reader for tables as people save them: shape lists and tuned tables alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TUNED_COLUMNS, Cells, TableRow, parse_row
from moetune.tuner.sources import spelling
from moetune.tuner.sources.layout import Section, find_sections
from moetune.tuner.sources.text import decode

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
    """`header` is the first header's columns. `remarks` are the lines of prose among the rows."""

    def __init__(self, sections: list[Section], source: str | None) -> None:
        first = next((section for section in sections if section.rows), sections[-1])
        self.source = source
        self.header = tuple(dict.fromkeys(filter(None, first.columns)))
        self.header_line = first.line
        self.delimiter = first.delimiter
        self.remarks = tuple(line for section in sections for line in section.prose)
        self._sections = sections

    def __iter__(self) -> Iterator[Record]:
        """Each record as it is parsed, for a reader that may stop early."""
        for section in self._sections:
            yield from _records(section)

    @cached_property
    def records(self) -> tuple[Record, ...]:
        return tuple(self)

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows in file order, and an error for each damaged one.

        Raises InputError if this is no tuned table at all.
        """
        for name in ("token", "model_dim", "expert", *TUNED_COLUMNS):
            if name not in self.header:
                is_list = not set(TUNED_COLUMNS[1:]) & set(self.header)
                hint = "; a list of shapes is not a tuned table" * is_list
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


def read_table(content: bytes | str, source: str | None = None) -> Table:
    """Raises InputError only if there is no table to read; a damaged row spoils no other."""
    try:
        text = decode(content)
        sections = find_sections(text)
        if not sections:
            names = ",".join(MoeShape.SIZE_COLUMNS)
            raise InputError(f"has no header such as {names}" if text.strip() else "is empty")
    except InputError as error:
        raise error.at(source=source) from None
    return Table(sections, source)


def _records(section: Section) -> Iterator[Record]:
    marks = _decimal_marks(section)
    for line, cells in section.rows:
        try:
            spelled, fault = spelling.respell(_by_column(cells, section.columns), marks), None
        except InputError as error:
            spelled, fault = {}, error.at(line=line)
        lacking = tuple(section.columns[len(cells or ()) :])
        yield Record(line, spelled, lacking, section.line, fault)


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


def _by_column(cells: list[str] | None, columns: list[str]) -> dict[str, str]:
    if cells is None:
        raise InputError("has a quote that is never closed")
    if "".join(cells[len(columns) :]).strip():
        raise InputError(f"has {len(cells)} cells, but the header names {len(columns)} columns")
    row: dict[str, str] = {}
    for name, cell in zip_longest(
        columns, map(spelling.bare, cells[: len(columns)]), fillvalue=""
    ):
        if name and row.setdefault(name, cell) != cell and name in spelling.KNOWN_COLUMNS:
            raise InputError("two columns have this name, and their cells differ", name)
    return row
