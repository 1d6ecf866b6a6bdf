"""The one reader for tables as people save them: shape lists and tuned tables alike."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TUNED_COLUMNS, Cells, TableRow, parse_row
from moetune.tuner.sources import spelling
from moetune.tuner.sources.limits import MAX_TABLE_ROWS
from moetune.tuner.sources.text import decode, read_document

_DELIMITERS = (",", ";", "\t", "|", " ")
_NEWLINE = re.compile(r"\r*\n|\r")
# Empty rows, and the rules that Markdown and SQL shells draw.
_FILLER = re.compile(r"""[\s,;|"'+:=-]*""")
_HEADER_WORD = re.compile(r"(?<![a-z])(dim|top.?k|hidden)|(model|inter)dim", re.IGNORECASE)
_MAX_HEADER_CHARS = 20_000
_MAX_LINES_IN_A_CELL = 20


@dataclass(frozen=True)
class Record:
    """One row, by column name.

    `cells` are in AITER's spellings and `written` as the file has them; both hold "" for the
    cells that a short row lacks. `width` counts the cells that the line really has. A row with
    a `fault` could not be lined up with its header or respelled, so its cells mean little.
    """

    line: int
    cells: Cells = field(hash=False)
    written: Cells = field(hash=False)
    width: int
    header_line: int
    fault: InputError | None = None


@dataclass(frozen=True)
class Table:
    """`header` is the first header's columns. `remarks` are the lines of prose among the rows."""

    source: str | None
    header: tuple[str, ...]
    header_line: int
    delimiter: str
    records: tuple[Record, ...]
    remarks: tuple[int, ...]

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows in file order, and an error for each damaged one.

        Raises InputError if this is no tuned table at all.
        """
        for name in ("token", "model_dim", "expert", *TUNED_COLUMNS):
            if name not in self.header:
                hint = "; a list of shapes is not a tuned table" * (name in TUNED_COLUMNS)
                reason = f"the column is missing{hint}"
                raise InputError(reason, name, self.header_line, self.source)
        rows = []
        faults = [InputError("is text, not a row", line=line) for line in self.remarks]
        for record in self.records:
            try:
                if record.fault:
                    raise record.fault
                rows.append(parse_row(record.cells, record.line))
            except InputError as error:
                faults.append(error)
        faults.sort(key=lambda fault: fault.line or 0)
        return rows, [fault.at(source=self.source) for fault in faults]


@dataclass
class _Section:
    """A header and the lines under it. Files joined end to end have several."""

    line: int
    text: str
    delimiter: str
    columns: list[str]
    rows: list[tuple[int, list[str] | None]] = field(default_factory=list)


def load_table(path: str | os.PathLike[str]) -> Table:
    return read_table(read_document(path), os.fspath(path))


def read_table(content: bytes | str, source: str | None = None) -> Table:
    """Raises InputError only if there is no table to read; a damaged row spoils no other."""
    try:
        text = decode(content)
        sections = _sections(_lines(text))
        if not sections:
            names = ",".join(MoeShape.SIZE_COLUMNS)
            raise InputError(f"has no header such as {names}" if text.strip() else "is empty")
    except InputError as error:
        raise error.at(source=source) from None
    records: list[Record] = []
    remarks: list[int] = []
    for section in sections:
        while section is not sections[-1] and section.rows and _is_prose(section.rows[-1][1]):
            section.rows.pop()  # The next file's title.
        remarks += [line for line, cells in section.rows if _is_prose(cells)]
        records += _records(section)
    first = next((section for section in sections if section.rows), sections[-1])
    header = tuple(dict.fromkeys(filter(None, first.columns)))
    return Table(source, header, first.line, first.delimiter, tuple(records), tuple(remarks))


def has_header(text: str) -> bool:
    """Whether any line of `text` is a table's header."""
    return any(_header(0, line) for line in _NEWLINE.split(text))


def _lines(text: str) -> list[tuple[int, str]]:
    numbered = enumerate(_NEWLINE.split(text), 1)
    lines = []
    for number, line in numbered:
        if line and not _FILLER.fullmatch(line):
            lines.append((number, line))
            if len(lines) > MAX_TABLE_ROWS:
                raise InputError(f"has more than {MAX_TABLE_ROWS:,} rows, the limit for a table")
    return lines


def _sections(lines: list[tuple[int, str]]) -> list[_Section]:
    sections: list[_Section] = []
    position = 0
    while position < len(lines):
        number, line = lines[position]
        section = sections[-1] if sections else None
        used = 1
        if (
            section
            and line.endswith(section.text)
            and section.delimiter in line[: -len(section.text)]
        ):
            # `cat` puts a header on the last line of a file that has no final newline.
            section.rows.append((number, _split(line[: -len(section.text)], section.delimiter)))
            sections.append(_Section(number, section.text, section.delimiter, section.columns))
        elif header := _header(number, line):
            sections.append(header)
        elif section and not _is_comment(line):
            cells, used = _row(lines[position : position + _MAX_LINES_IN_A_CELL], section)
            section.rows.append((number, cells))
        position += used
    return sections


def _is_comment(line: str) -> bool:
    # A spreadsheet's error values, such as #REF!, are damage and not comments.
    return line.lstrip(' "').startswith(("#", "//")) and not re.match(r"#(N/A|[A-Z/0]+[!?])", line)


def _header(number: int, line: str) -> _Section | None:
    if len(line) > _MAX_HEADER_CHARS or not _HEADER_WORD.search(line):
        return None
    for delimiter in _DELIMITERS:
        cells = _split(line, delimiter) or []
        columns = [spelling.column_name(cell) for cell in cells]
        sizes = set(columns) & set(MoeShape.SIZE_COLUMNS)
        # Prose can hold these words too, so a header that is set out with spaces holds no other.
        if delimiter == " " and not spelling.KNOWN_COLUMNS.issuperset(columns):
            return None
        if len(sizes) >= 2:
            return _Section(number, line, delimiter, columns)
    return None


def _split(text: str, delimiter: str) -> list[str] | None:
    """The cells of one row, or None if a quote is left open."""
    if delimiter == " ":
        return text.split()
    if '"' not in text:
        return text.split(delimiter)
    try:
        # A second line ends up inside the last cell exactly if that cell's quote is open.
        rows = list(csv.reader([text + "\n", ""], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None
    if len(rows) != 2:
        return None
    # A spreadsheet that took a whole line for one cell saves it in quotes.
    cells = rows[0]
    return cells[0].split(delimiter) if len(cells) == 1 and text.count('"') == 2 else cells


def _row(lines: list[tuple[int, str]], section: _Section) -> tuple[list[str] | None, int]:
    """The cells of the row that starts `lines`, and how many lines it takes."""
    text = lines[0][1]
    if (cells := _split(text, section.delimiter)) is not None:
        return cells, 1
    for used, (_, line) in enumerate(lines[1:], 2):
        text += "\n" + line
        if '"' in line and (cells := _split(text, section.delimiter)) is not None:
            # Only a column of notes holds line breaks; elsewhere the quote is a stray one.
            broken = {n for n, cell in zip(section.columns, cells, strict=False) if "\n" in cell}
            if len(cells) <= len(section.columns) and not broken & spelling.KNOWN_COLUMNS:
                return cells, used
            break
    return None, 1


def _is_prose(cells: list[str] | None) -> bool:
    """A title, a note or a total: words, and too few cells to be a row."""
    filled = [cell.strip() for cell in cells or () if cell.strip()]
    return (
        0 < len(filled) < 3
        and filled[0][0].isalpha()
        and not re.search(r"[,;\t]\d+[,;\t]", filled[0])
    )


def _records(section: _Section) -> Iterator[Record]:
    rows = [(line, cells) for line, cells in section.rows if not _is_prose(cells)]
    decimal = spelling.decimal_mark(
        cell.strip()
        for _, cells in rows
        for name, cell in zip(section.columns, cells or (), strict=False)
        if name in spelling.KNOWN_COLUMNS and ("." in cell or "," in cell)
    )
    if decimal is None and section.delimiter == ",":
        decimal = "."
    for line, cells in rows:
        written: dict[str, str] = {}
        try:
            written = _by_column(cells, section.columns)
            spelled, fault = spelling.respell(written, decimal), None
        except InputError as error:
            spelled, fault = written, error.at(line=line)
        yield Record(line, spelled, written, len(cells or ()), section.line, fault)


def _by_column(cells: list[str] | None, columns: list[str]) -> dict[str, str]:
    if cells is None:
        raise InputError("has a quote that is never closed")
    while len(columns) > 1 and not columns[-1]:
        columns = columns[:-1]
    if any(cell.strip() for cell in cells[len(columns) :]):
        raise InputError(f"has {len(cells)} cells, but the header names {len(columns)} columns")
    row: dict[str, str] = {}
    for name, cell in zip_longest(columns, map(spelling.bare, cells), fillvalue=""):
        if name and row.setdefault(name, cell) != cell and name in spelling.KNOWN_COLUMNS:
            raise InputError("two columns have this name, and their cells differ", name)
    return row
