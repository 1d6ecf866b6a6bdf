"""A bundle: sweeps and imports as plain data, to carry from one database to another.

It is JSON Lines. The first line gives the version. Each table follows as a line that names it and
its columns, then a line for each row. The last line has the SHA-256 of all the others.
"""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic import TypeAdapter, ValidationError

from moetune.db import Database, Selection
from moetune.db.bundles import ImportedIds, Row, Section
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.shapes import counted
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, READ_ERRORS, gunzipping, parse_json
from moetune.tuner.formats.bundle_rows import TABLES
from moetune.tuner.formats.catalog import BUNDLE
from moetune.tuner.results.active import none_selected

VERSION = 1
MAX_BUNDLE_BYTES = 128 * 2**20
LINES_PER_PIECE = 2000

_START = b'{"moetune_bundle":'
_TOO_LARGE = f"is larger than {MAX_BUNDLE_BYTES // 2**20} MB unpacked, the limit for a bundle"


def write_bundle(database: Database, filters: Selection) -> Export:
    if not database.bundles.holds_any(filters):
        raise none_selected("sweeps or imports", filters)
    return Export({BUNDLE.file_name: _pieces(database, filters)}, BUNDLE.install)


def is_bundle(content: bytes) -> bool:
    """Whether content starts as a bundle does, gzipped or not."""
    try:
        return gunzipping(content).read(len(_START)) == _START
    except READ_ERRORS:
        return False


def import_bundle(database: Database, name: str, content: bytes) -> ImportedIds:
    """Store all that is new in a bundle. Raises InputError for a bad one, and stores nothing."""
    reader = _Reader(content)
    try:
        reader.verify()
        return database.bundles.add(name, reader.sections())
    except InputError as error:
        raise InputError(error.reason, error.field, reader.line or None, name) from None
    except (TypeError, UnicodeError) as error:  # A shape with other columns; a lone surrogate.
        raise InputError(f"is damaged: {error}", line=reader.line, source=name) from None


def describe(imported: ImportedIds) -> str:
    """A summary of an import, with the ids that the bundle's sweeps and imports now have."""
    new = [
        f"{noun} {old}" if here == old else f"{noun} {old} as {noun} {here}"
        for noun, ids in (("sweep", imported.sweeps), ("import", imported.imports))
        for old, here in ids.items()
    ]
    known = len(imported.known_sweeps) + len(imported.known_imports)
    if not new:
        return "all that it holds had been imported before"
    more = f"; {known} more had been imported before" if known else ""
    return f"imported {', '.join(new)}{more}"


def _pieces(database: Database, filters: Selection) -> Iterator[bytes]:
    digest, size, lines = hashlib.sha256(), 0, map(_line, _values(database, filters))
    while piece := b"".join(islice(lines, LINES_PER_PIECE)):
        if (size := size + len(piece)) > MAX_BUNDLE_BYTES:
            raise MoetuneError(f"the export {_TOO_LARGE}; take fewer sweeps, or `moetune backup`")
        digest.update(piece)
        yield piece
    yield _line({"sha256": digest.hexdigest()})


def _values(database: Database, filters: Selection) -> Iterator[object]:
    yield {"moetune_bundle": VERSION}
    for table, rows in database.bundles.read(filters):
        columns = _columns(table)
        yield {"table": table, "columns": columns}
        yield from ([row[name] for name in columns] for row in rows)


def _columns(table: str) -> list[str]:
    return list(TABLES[table].__annotations__)


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


class _Reader:
    """Reads a bundle twice, a line at a time: to verify it, and then for its rows."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._heading: object = None
        self.line = 0

    def verify(self) -> None:
        stream, digest, size, last = gunzipping(self._content), hashlib.sha256(), 0, b""
        ending = len(_line({"sha256": digest.hexdigest()}))
        try:
            if (first := stream.readline(100)) != _line({"moetune_bundle": VERSION}):
                raise InputError(f"is no bundle of version {VERSION}; is it a newer moetune's?")
            digest.update(first)
            while piece := stream.read(2**20):
                if (size := size + len(piece)) > MAX_BUNDLE_BYTES:
                    raise InputError(_TOO_LARGE)
                digest.update((last + piece)[:-ending])
                last = (last + piece)[-ending:]
        except READ_ERRORS as error:
            raise InputError(f"is damaged: {error}") from None
        if last != _line({"sha256": digest.hexdigest()}):
            raise InputError("is damaged or cut short: its checksum is wrong")

    def sections(self) -> Iterator[Section]:
        values = self._values()
        next(values)
        self._heading = next(values)
        for table, kind in TABLES.items():
            if self._heading != {"table": table, "columns": _columns(table)}:
                raise InputError(f"is damaged: the table {table} should start here")
            yield table, self._rows(values, _columns(table), TypeAdapter(kind))
        self.line = 0

    def _rows(
        self, values: Iterator[Any], columns: list[str], kind: TypeAdapter[Row]
    ) -> Iterator[Row]:
        for value in values:
            if not isinstance(value, list):
                self._heading = value
                return
            if len(value) != len(columns):
                raise InputError(f"has {counted(len(value), 'value')}, for {len(columns)} columns")
            try:
                yield kind.validate_python(dict(zip(columns, value, strict=True)))
            except ValidationError as error:
                first = error.errors()[0]
                raise InputError(first["msg"], str(first["loc"][0])) from None

    def _values(self) -> Iterator[Any]:
        stream = gunzipping(self._content)
        while text := stream.readline(MAX_DOCUMENT_BYTES + 1):
            self.line += 1
            yield parse_json(text)
