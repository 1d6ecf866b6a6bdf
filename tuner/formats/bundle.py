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

from moetune.db import Database, Selection, local_user
from moetune.db.arrivals import Arrival, Row, Section
from moetune.kernels import backends
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.shapes import counted
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, READ_ERRORS, gunzipping, parse_json
from moetune.tuner.formats import old_bundles
from moetune.tuner.formats.bundle_rows import TABLES
from moetune.tuner.formats.catalog import BUNDLE
from moetune.tuner.formats.private_paths import without_folders
from moetune.tuner.results.active import none_selected

VERSION = 2
MAX_BUNDLE_BYTES = 128 * 2**20
LINES_PER_PIECE = 2000

_TABLES = {1: old_bundles.TABLES, VERSION: TABLES}
# The columns that may quote a path. A target's `name` is no path, and must stay as it is.
_WITH_PATHS = {"options", "message", "warnings", "reason", "failure", "cause", "note"}
_WITH_PATHS_BY_TABLE = {"imports": {"name"}, "benches": {"content"}}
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


def import_bundle(database: Database, name: str, content: bytes, user: str = "") -> Arrival:
    """Store all that is new in a bundle. Raises InputError for a bad one, and stores nothing."""
    reader = _Reader(content)
    try:
        is_first = (version := reader.verify()) == 1
        sections = reader.sections(_TABLES[version])
        if is_first:
            sections = old_bundles.upgraded(sections)
        return database.bundles.add(
            name, sections, user or local_user(), has_releases=not is_first
        )
    except InputError as error:
        raise InputError(error.reason, error.field, reader.line or None, name) from None
    except (TypeError, UnicodeError) as error:  # A shape with other columns; a lone surrogate.
        raise InputError(f"is damaged: {error}", line=reader.line, source=name) from None


def news(arrival: Arrival) -> list[str]:
    """What a bundle brought, with the ids that its sweeps and imports now have."""
    new = [
        f"{noun} {old}" if here == old else f"{noun} {old} as {noun} {here}"
        for noun, ids in (("sweep", arrival.sweeps), ("import", arrival.imports))
        for old, here in ids.items()
    ]
    new += [f"the rest of sweep {sweep_id}" for sweep_id in arrival.grown]
    new += [f"a withdrawal from {subject.name}" for subject in arrival.withdrawn]
    new += [f"the label {label}" for label in arrival.labels]
    if not (arrival.sweeps or arrival.grown):
        counts = {"failed check": arrival.failures, "bench result": arrival.benches}
        new += [counted(count, noun) for noun, count in counts.items() if count]
    return new


def describe(arrival: Arrival) -> str:
    if not (new := news(arrival)):
        return "all that it holds had been imported before"
    more = f"; {arrival.known} more had been imported before" if arrival.known else ""
    return f"imported {', '.join(new)}{more}"


def warnings(arrival: Arrival) -> Iterator[str]:
    for move in arrival.moves:
        yield (
            f"its withdrawals or failed checks moved {move.label} to release {move.release}; "
            "see `moetune history`"
        )
    if arrival.sweeps or arrival.imports or arrival.grown:
        for label in arrival.unmoved:
            yield f"{label} exists here, so it takes the bundle's rows only if you promote them"
    for name in sorted(arrival.backends - {each.name for each in backends.dialects()}):
        yield f"the backend {name} is not installed here, so `best` and `export` skip its rows"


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
        columns = list(TABLES[table].__annotations__)
        private = _WITH_PATHS | _WITH_PATHS_BY_TABLE.get(table, set())
        yield {"table": table, "columns": columns}
        for row in rows:
            yield [without_folders(row[n]) if n in private else row[n] for n in columns]


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


class _Reader:
    """Reads a bundle twice, a line at a time: to verify it, and then for its rows."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._heading: object = None
        self.line = 0

    def verify(self) -> int:
        """Check the checksum, and return the bundle's version."""
        stream, digest, size, last = gunzipping(self._content), hashlib.sha256(), 0, b""
        ending = len(_line({"sha256": digest.hexdigest()}))
        try:
            versions = {_line({"moetune_bundle": version}): version for version in _TABLES}
            if (first := stream.readline(100)) not in versions:
                raise InputError(f"is no bundle up to version {VERSION}; is it a newer moetune's?")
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
        return versions[first]

    def sections(self, tables: dict[str, type]) -> Iterator[Section]:
        values = self._values()
        next(values)
        self._heading = next(values)
        for table, kind in tables.items():
            columns = list(kind.__annotations__)
            if self._heading != {"table": table, "columns": columns}:
                raise InputError(f"is damaged: the table {table} should start here")
            yield table, self._rows(values, columns, TypeAdapter(kind))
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
