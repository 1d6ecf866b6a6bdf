"""Shapes, candidates and targets are each stored once, and named by id everywhere else."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Table,
    bindparam,
    func,
    select,
)

from moetune.db import schema
from moetune.db.records import Target, UnknownSweep
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import SHAPE_KINDS, Shape, shape_of

LARGEST_INTEGER = 2**63 - 1
DECODED_VALUES = 16384

_Record = TypeVar("_Record")

SHAPE_COLUMNS = (schema.shapes.c.kind, schema.shapes.c.fields.label("shape_fields"))
CANDIDATE_COLUMN = schema.candidates.c.fields.label("candidate_fields")
TARGET_COLUMNS = tuple(column for column in schema.targets.c if column.name != "id")

_NO_RULES = Dialect()


def shape_id(connection: Connection, shape: Shape) -> int:
    return intern(connection, schema.shapes, shape_row(shape))


def candidate_id(connection: Connection, candidate: Candidate) -> int:
    return intern(connection, schema.candidates, candidate_row(candidate))


def target_id(connection: Connection, target: Target) -> int:
    return intern(connection, schema.targets, target_row(target))


def is_shape(shape: Shape) -> list[ColumnElement[bool]]:
    return [schema.shapes.c[name] == value for name, value in shape_row(shape).items()]


def is_target(target: Target) -> list[ColumnElement[bool]]:
    return [schema.targets.c[name] == value for name, value in target_row(target).items()]


def read_shape(row: Row[Any]) -> Shape:
    return _decode_shape(row.kind, row.shape_fields)


def read_candidate(row: Row[Any]) -> Candidate:
    return _decode_candidate(row.candidate_fields)


def read_target(row: Row[Any]) -> Target:
    return _decode_target(row.backend, row.arch, row.cu_num, row.name, row.software)


def timing_lists(timings: Iterable[Timing]) -> list[list[float]]:
    return [[timing.us, *timing.stage_us] for timing in timings]


def read_timings(lists: Iterable[Sequence[float]]) -> tuple[Timing, ...]:
    return tuple(Timing(us, tuple(stages)) for us, *stages in lists)


def storable(text: str) -> str:
    """`text` without the lone surrogates that stand for undecodable bytes."""
    return text.encode(errors="replace").decode()


def rules_of(backend: str) -> Dialect:
    """A backend's dialect, or the plain one if it is not installed, as a bundle's may not be."""
    try:
        return backends.dialect(backend)
    except (InputError, BackendUnavailable):
        return _NO_RULES


def row_key(rules: Dialect, shape: Shape) -> tuple[Any, ...]:
    """What tells apart the rows that one backend has for one card."""
    return (*shape.key().values(), rules.row_variant(shape))


def among(column: ColumnElement[Any], wanted: Iterable[int | str]) -> ColumnElement[bool]:
    """`IN`, for more values than SQLite takes as parameters."""
    return column.in_(select(func.json_each(json.dumps(list(wanted))).table_valued("value")))


def layer_prefix(kind: str, columns: Mapping[str, Any]) -> str:
    """The `layer` column, or as much of its beginning as `columns` determine."""
    sizes = (name for name in SHAPE_KINDS[kind].SIZE_COLUMNS if name != "token")
    known = takewhile(columns.__contains__, sizes)
    return f"{kind} " + "".join(f"{columns[name]} " for name in known)


def shape_row(shape: Shape) -> dict[str, Any]:
    columns = shape.columns()
    return {
        "layer": layer_prefix(shape.kind, columns),
        "kind": shape.kind,
        "fields": _json(columns),
    }


def candidate_row(candidate: Candidate) -> dict[str, Any]:
    return {"fields": _json(candidate.columns())}


def target_row(target: Target) -> dict[str, Any]:
    known = {"backend": target.backend, **vars(target.device)}
    return {column.name: known[column.name] for column in TARGET_COLUMNS}


def _json(columns: Mapping[str, Any]) -> str:
    return json.dumps(columns, sort_keys=True, separators=(",", ":"))


def intern(connection: Connection, table: Table, row: dict[str, Any]) -> int:
    """The id of a row in a table of shared values, which is stored if it is new."""
    found = connection.scalar(_finder(table), row)
    return found or connection.execute(table.insert(), row).lastrowid


@cache
def _finder(table: Table) -> Select[Any]:
    matches = (column == bindparam(column.name) for column in table.c if column.name != "id")
    return select(table.c.id).where(*matches)


@lru_cache(DECODED_VALUES)
def _decode_shape(kind: str, fields: str) -> Shape:
    return shape_of(kind, json.loads(fields))


@lru_cache(DECODED_VALUES)
def _decode_candidate(fields: str) -> Candidate:
    return Candidate.from_columns(json.loads(fields))


@lru_cache(DECODED_VALUES)
def _decode_target(backend: str, arch: str, cu_num: int, name: str, software: str) -> Target:
    return Target(backend, Device(arch, cu_num, name, software))


def shipped_table_id(connection: Connection, content: str) -> int:
    digest = hashlib.sha256(content.encode()).hexdigest()
    return intern(connection, schema.shipped_tables, {"digest": digest, "content": content})


def numbered(connection: Connection, table: Table, number: int, *names: str) -> Row[Any]:
    """Some columns of the sweep, or the complete import, with an id. Raises UnknownSweep."""
    query = select(*table.c[names]).filter_by(id=number)
    if table is schema.imports:
        query = query.where(table.c.complete)
    if 0 < number <= LARGEST_INTEGER and (row := connection.execute(query).first()):
        return row
    raise UnknownSweep(f"there is no {table.name.removesuffix('s')} {number}")


def read_record(kind: type[_Record], row: Row[Any], **converted: Any) -> _Record:
    """A record from a row's columns of the same names, except for the `converted` fields."""
    stored = {name: getattr(row, name) for name in kind.__annotations__.keys() - converted.keys()}
    for name in stored.keys() & {"created_at", "ended_at"}:
        if stored[name] is not None:
            stored[name] = datetime.fromtimestamp(stored[name], timezone.utc)
    return kind(**stored, **converted)
