"""A backend's files: how its winners are written for its engine, and how they are read back.

Everything here is a plain value. A format never sees the database, and imports no torch.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import Table, TableRow, read_table
from moetune.kernels.table.faults import Fault

# A file that can outgrow memory comes in pieces, which can be read once.
Content = bytes | Iterable[bytes]
# Joins the files that are one table, so that they travel as one. No text file holds it.
PART_BREAK = b"\0\x1e\0\x1e\0\x1e"
# In an exported folder, this lists the copies of the engine's own files, as `sha256sum` would.
COPIES = "configs/shipped.sha256"


@dataclass(frozen=True)
class TableFile:
    """A file that a user gave as a tuned table, in whichever format."""

    name: str
    content: bytes | str

    @cached_property
    def parts(self) -> Sequence[bytes | str]:
        """The contents of the files that were joined: see `Format.parts`."""
        return [self.content] if isinstance(self.content, str) else self.content.split(PART_BREAK)

    @property
    def csv(self) -> Table:
        """The file as a CSV, parsed once. Raises InputError if it is none."""
        if isinstance(self._parsed, InputError):
            raise self._parsed
        return self._parsed

    @cached_property
    def _parsed(self) -> Table | InputError:
        try:
            return read_table(self.content, self.name)
        except InputError as error:
            return error


class TunedTable(Protocol):
    """A tuned table that has been read."""

    @property
    def source(self) -> str | None: ...

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows in file order, and an error for each damaged one."""


@dataclass(frozen=True)
class Importable:
    """What `import` stores of a file.

    Of the `rows`, those whose places are in `idle` never serve a call, as a duplicate does not;
    they are kept for export alone. `skipped` has an error for each damaged row.
    """

    rows: Sequence[TableRow]
    idle: frozenset[int] = frozenset()
    skipped: Sequence[InputError] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Measured:
    """A measured winner, as an export needs it.

    `error` is its relative L2 error. `layer_notes` is what `Runner.layer_notes` said.
    """

    shape: Shape
    candidate: Candidate
    device: Device
    us: float
    stage_us: tuple[float, ...] = ()
    error: float | None = None
    is_default: bool = False
    layer_notes: str | None = None


@dataclass(frozen=True)
class ExportRequest:
    """All that goes into one export, in order of precedence.

    `winners` come newest first, with one for each key. `imports` are the stored tables, newest
    first. `shipped_table` is what `Runner.shipped_table` gave. Of its rows, only those for
    `cu_num` and for one of the `architectures` are wanted, where None admits all.
    """

    winners: Sequence[Measured]
    imports: Sequence[Sequence[TableRow]] = ()
    merge: Sequence[TableFile] = ()
    shipped_table: str | None = None
    patched: bool = False
    cu_num: int | None = None
    architectures: frozenset[str] | None = None


@dataclass(frozen=True)
class Export:
    """Files by name. `install` says who reads them and how, with `{path}` for where they lie.

    An engine that finds the files by their names is given a `folder`. `is_table` tells an
    engine's files from records such as trials. The caller of `Format.write` sets both.

    Any other export may have further tables, which lie beside its first and which `install` names
    in braces. `spare_files` are such tables with no row of ours, as text. Each is written only
    over an earlier export's, whose rows must not go on serving.
    """

    files: Mapping[str, Content]
    install: str
    warnings: tuple[str, ...] = ()
    folder: bool = False
    is_table: bool = False
    spare_files: Mapping[str, str] = field(default_factory=dict)

    def place_of(self, name: str, path: str) -> str:
        """Where another of its tables lies, when the first is at `path`."""
        return place_beside(path, next(iter(self.files)), name)

    def install_line(self, path: str, quote: Callable[[str], str] = str) -> str:
        line = self.install
        for name in () if self.folder else list(self.files)[1:]:
            line = line.replace(f"{{{name}}}", quote(self.place_of(name, path)))
        return line.replace("{path}", quote(path))


def place_beside(path: str, first_name: str, name: str) -> str:
    """Where the table `name` goes, when the one that is usually `first_name` is at `path`."""
    if path.endswith(first_name):
        return path.removesuffix(first_name) + name
    return f"{path.removesuffix('.csv')}_{name}"


def list_of_copies(copies: Mapping[str, bytes]) -> bytes:
    """The content of COPIES for these files."""
    return b"".join(_copy_line(name, copies[name]) + b"\n" for name in sorted(copies))


def own_files(files: Mapping[str, Content]) -> list[str]:
    """The names of a folder's files, less COPIES and the copies in it that are unchanged."""
    listing = files.get(COPIES)
    lines = set(listing.splitlines()) if isinstance(listing, bytes) else set()
    return [
        name
        for name, content in files.items()
        if name != COPIES
        and not (lines and isinstance(content, bytes) and _copy_line(name, content) in lines)
    ]


def _copy_line(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}".encode(errors="replace")


class FileEntry(NamedTuple):
    """What a file runs for a call: the row of that `token`, or with `is_default` no tuned row."""

    token: int
    candidate: Candidate
    is_default: bool = False


class Format(ABC):
    """One kind of file that a backend writes. Only `write` has to be implemented."""

    name: str  # what `export --format` takes
    file_name: str  # what a download is called; NAME.zip for a folder
    second_file_name: str | None = None  # a further table, for rows that the engine keeps apart
    install: str  # who reads such a file and how to install it, with `{path}`
    kind: str = MoeShape.kind
    writes_folder: bool = False
    subfolders: tuple[str, ...] = ()  # glob patterns of where its files lie, within a folder
    # Whether its files tell apart two cards of one architecture and CU count.
    names_cards: bool = False
    takes_merge: bool = False
    imports: bool = False

    @abstractmethod
    def write(self, request: ExportRequest) -> Export:
        """The files. The same request must always give the same bytes."""

    def entry(self, request: ExportRequest, token: int) -> FileEntry | None:
        """What a layer's file runs for `token`, if known. See `columns_not_in_file_name`."""
        return None

    def recognises(self, file: TableFile) -> bool:
        """Whether a file is in this format, however damaged. It must not raise."""
        return False

    def parts(self, name: str) -> Sequence[str]:
        """The paths that are one table with this one, itself included, if there may be several.

        Those that exist are joined by PART_BREAK for `read`, under the first one's name.
        """
        return ()

    def read(self, file: TableFile) -> TunedTable:
        """A recognised file's rows, for `--try`, `--baseline`, `verify` and `diff`."""
        return file.csv

    def why_unlaunchable(self, row: TableRow) -> str | None:
        """Why the engine raises when a call reaches a sound row, if that shows without a GPU."""
        return None

    def importable(self, file: TableFile) -> Importable:
        """What to store of a recognised file, if the format `imports`."""
        rows, skipped = self.read(file).tuned_rows()
        return Importable(rows, skipped=skipped)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        """What `check` finds in a recognised file. By default, the rows that cannot be read."""
        _, damaged = self.read(file).tuned_rows()
        return (Fault(fault.line or 1, "error", fault.reason) for fault in damaged)

    def audit_together(self, files: Sequence[TableFile]) -> Iterable[tuple[str, Fault]]:
        """The faults that show only if the engine reads all these files, by file name."""
        return ()
