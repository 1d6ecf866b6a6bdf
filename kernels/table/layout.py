"""Finds the headers and rows in a table's text, among titles, notes and empty lines."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import spelling

MAX_TABLE_ROWS = 200_000
MAX_TABLE_CELLS = 4_000_000

_DELIMITERS = (",", ";", "\t", "|", " ")
# Empty rows, and the rules and fences that Markdown and SQL shells draw.
_FILLER = re.compile(r"""[\s,;|"'+:=-]*|\s*```\w*\s*""")
_REST_OF_LINE = re.compile(r"\S.*")
_HEADER_WORD = re.compile(r"(?<![a-z_])token|dim|top.?k|hidden|expert")
# A spreadsheet's error values, such as #REF!, are damage and not comments.
_COMMENT = re.compile(r"""[ "]*(//|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))""")
_SUMMARY = re.compile(r"(grand |sub)?total|sum|mean|average", re.IGNORECASE)
_SIZES_IN_ONE_CELL = re.compile(r"\d[,;| \t]+\d{1,10}[,;| \t]+\d")
_MAX_HEADER_CHARS = 20_000
_MAX_LINES_IN_A_CELL = 20

# A line's number and its text, or its cells. It has none if a quote is left open.
_Line = tuple[int, str]
Row = tuple[int, list[str] | None]


@dataclass
class Section:
    """A header and what is under it. Files joined end to end have several.

    A column with no name is "". `prose` lists the lines that hold a note or a total.
    """

    line: int
    text: str
    delimiter: str
    columns: list[str]
    rows: list[Row] = field(default_factory=list)
    prose: list[int] = field(default_factory=list)

    def add(self, line: int, cells: list[str] | None) -> None:
        if cells is not None and _is_prose(cells):
            self.prose.append(line)
        else:
            self.rows.append((line, cells))


def has_header(text: str) -> bool:
    return any(_header(*line) for line in _lines(text))


def find_sections(text: str) -> list[Section]:
    """Each header with its rows. Raises InputError only for a table beyond the limits."""
    sections = _sections(list(_lines(text)))
    if sum(len(section.rows) * len(section.columns) for section in sections) > MAX_TABLE_CELLS:
        raise InputError(f"has more than {MAX_TABLE_CELLS:,} cells, the limit for a table")
    for section in sections[:-1]:
        # What follows the last row is the next file's title.
        end = section.rows[-1][0] if section.rows else section.line
        section.prose = [line for line in section.prose if line < end]
    for section in sections:
        if _has_unnamed_index(section):
            section.columns = ["", *section.columns]
    return sections


def literal_section(content: bytes | str) -> Section:
    """The table as an engine sees it: plain CSV in UTF-8, whose first line is the header."""
    try:
        text = content if isinstance(content, str) else content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("is not a CSV file in UTF-8")
    numbers: list[int] = []  # of the lines in the row that is being read

    def lines() -> Iterator[str]:
        for number, line in _filled_lines(text):
            numbers.append(number)
            yield f"{line}\n"

    rows: list[Row] = []
    try:
        for cells in csv.reader(lines()):
            if len(cells) > 1 or "".join(cells).strip():
                rows.append((numbers[0], cells))
            numbers.clear()
    except csv.Error as error:
        raise InputError(f"is not valid CSV: {error}", line=numbers[0]) from None
    if not rows:
        raise InputError("is empty; is this a tuned table?")
    (line, header), *rows = rows
    return Section(line, "", ",", header or [], rows)


def _lines(text: str) -> Iterator[_Line]:
    filled = (each for each in _filled_lines(text) if not _FILLER.fullmatch(each[1]))
    for count, line in enumerate(filled, 1):
        if count > MAX_TABLE_ROWS:
            raise InputError(f"has more than {MAX_TABLE_ROWS:,} rows, the limit for a table")
        yield line


def _filled_lines(text: str) -> Iterator[_Line]:
    """Each line that is not blank. One search passes over any number of blank ones."""
    # Python's csv module doubles the carriage return on Windows, unless it is told not to.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    number, counted = 1, 0
    for match in _REST_OF_LINE.finditer(text):
        start = text.rfind("\n", 0, match.start()) + 1
        number, counted = number + text.count("\n", counted, start), start
        yield number, text[start : match.end()]


def _sections(lines: list[_Line]) -> list[Section]:
    sections: list[Section] = []
    position = 0
    while position < len(lines):
        number, line = lines[position]
        section = sections[-1] if sections else None
        used = 1
        if section and section.delimiter in (row := _before(section.text, line)):
            # `cat` puts a header on the last line of a file that has no final newline.
            section.add(number, _split(row, section.delimiter))
            sections.append(Section(number, section.text, section.delimiter, section.columns))
        elif header := _header(number, line):
            sections.append(header)
        elif section and not _COMMENT.match(line):
            cells, used = _row(lines[position : position + _MAX_LINES_IN_A_CELL], section)
            section.add(number, cells)
        position += used
    return sections


def _before(ending: str, line: str) -> str:
    start = line.removesuffix(ending)
    return start if start != line and any(map(str.isdigit, start)) else ""


def _header(number: int, line: str) -> Section | None:
    if len(line) > _MAX_HEADER_CHARS or len(set(_HEADER_WORD.findall(line.lower()))) < 2:
        return None
    for delimiter in _DELIMITERS:
        cells = _split(line, delimiter) or []
        columns = [cell and spelling.column_name(cell) for cell in cells]
        # Prose can hold these words too, so a header that is set out with spaces holds no other.
        if delimiter == " " and not spelling.KNOWN_COLUMNS.issuperset(columns):
            return None
        if len(set(columns) & set(MoeShape.SIZE_COLUMNS)) >= 2:
            while not columns[-1]:
                columns.pop()
            return Section(number, line, delimiter, columns)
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


def _row(lines: list[_Line], section: Section) -> tuple[list[str] | None, int]:
    """The cells of the row that starts `lines`, and how many lines it takes."""
    text = lines[0][1]
    if (cells := _split(text, section.delimiter)) is not None:
        return cells, 1
    for used, (_, line) in enumerate(lines[1:], 2):
        text += "\n" + line
        if '"' in line and (cells := _split(text, section.delimiter)) is not None:
            # Only a column of notes holds line breaks; elsewhere the quote is a stray one.
            pairs = zip(section.columns, cells, strict=False)
            broken = {name for name, cell in pairs if "\n" in cell.strip()}
            if len(cells) <= len(section.columns) and not broken & spelling.KNOWN_COLUMNS:
                return cells, used
            break
    return None, 1


def _is_prose(cells: list[str]) -> bool:
    """Whether a line is a title, a note, units or a total, and cannot be a damaged row."""
    if cells[0].isdigit():
        return False
    filled = [text for cell in cells if (text := cell.strip())]
    if not filled or _SUMMARY.fullmatch(filled[0].removesuffix(":")):
        return True
    if len(filled) > 2:
        return not any(cell[0].isdigit() or cell[-1].isdigit() for cell in filled)
    if filled[-1].isdigit() and not filled[0].endswith(":"):
        return False
    return any(map(str.isalpha, filled[0])) and not _SIZES_IN_ONE_CELL.search(filled[0])


def _has_unnamed_index(section: Section) -> bool:
    """Whether the rows start with a row number that the header omits, as R and pandas do."""
    numbers = []
    for _, cells in section.rows:
        if not cells or len(cells) != len(section.columns) + 1 or not cells[-1].strip():
            return False
        numbers.append(cells[0].strip())
    # Token counts can start 1, 2 as well, but hardly 0 or 1, 2, 3.
    return numbers[:1] == ["0"] or numbers[:3] == ["1", "2", "3"]
