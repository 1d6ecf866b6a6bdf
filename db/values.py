"""Shapes, candidates and targets are each stored once, and named by id everywhere else."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, bindparam, func, or_, select

from moetune.db import schema
from moetune.db.records import Selection, Target, UnknownSweep
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import SHAPE_KINDS, Shape, shape_of

LARGEST_INTEGER = 2**63 - 1
DECODED_VALUES = 16384
# Version 0.1 ended the software of a fixed-order sweep with this, so rows and pins still have it.
FIXED_ORDER_SUFFIX = " deterministic=1"

_Record = TypeVar("_Record")

SHAPE_COLUMNS = (schema.shapes.c.kind, schema.shapes.c.fields.label("shape_fields"))
CANDIDATE_COLUMN = schema.candidates.c.fields.label("candidate_fields")
TARGET_COLUMNS = tuple(column for column in schema.targets.c if column.name != "id")

_sweeps = schema.sweeps.alias("any_sweep")
FIXED_ORDER_SWEEPS = select(_sweeps.c.id).where(
    func.json_extract(_sweeps.c.options, "$.settings.deterministic") == 1
)
WITHDRAWN_SWEEPS = select(_sweeps.c.id).where(_sweeps.c.withdrawn).correlate(None)
LABELS = select(_sweeps.c.label).union(select(schema.events.c.label))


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


def selected(selection: Selection, table: Table) -> list[ColumnElement[bool]]:
    """The conditions on `table`, once it is joined to its shapes and targets."""
    target = schema.targets.c
    wanted = [
        (target.backend, selection.backend),
        (target.cu_num, selection.cu_num),
        (table.c.sweep_id, selection.sweep_id),
        (schema.shapes.c.kind, selection.kind),
    ]
    conditions = [column == value for column, value in wanted if value is not None]
    if selection.software is not None:
        conditions.append(_has_software(table, selection.software))
    if selection.device is not None:
        device = func.lower(selection.device)
        # File names spell a card with underscores.
        name, wanted_name = (func.replace(n, "_", " ") for n in (func.lower(target.name), device))
        conditions.append(or_(func.lower(target.arch) == device, name == wanted_name))
    if selection.label is not None:
        conditions.append(table.c.sweep_id.in_(sweeps_of_label(selection.label)))
    if selection.columns:
        conditions.append(table.c.shape_id.in_(_shapes_with(selection.kind, selection.columns)))
    return conditions


def _has_software(table: Table, software: str) -> ColumnElement[bool]:
    """A pin with the fixed-order suffix also takes the fixed-order sweeps that lack it."""
    stored = schema.targets.c.software
    if not software.endswith(FIXED_ORDER_SUFFIX):
        return stored == software
    plain = stored == software.removesuffix(FIXED_ORDER_SUFFIX)
    return (stored == software) | (plain & table.c.sweep_id.in_(FIXED_ORDER_SWEEPS))


def sweeps_of_label(label: str) -> Select[Any]:
    """The sweep last promoted to a label, and those that have finished under that label since.

    Withdrawn sweeps do not count, so withdrawing a promoted one brings back its predecessor.
    """
    events, sweep = schema.events.c, _sweeps.c
    promotion = (
        select(events.sweep_id)
        .where(events.label == label, events.sweep_id.not_in(WITHDRAWN_SWEEPS))
        .order_by(events.id.desc())
        .limit(1)
    )
    since = func.coalesce(promotion.with_only_columns(events.created_at).scalar_subquery(), 0)
    labelled = (sweep.label == label) & (sweep.finished_at > since) & ~sweep.withdrawn
    return select(sweep.id).where((sweep.id == promotion.scalar_subquery()) | labelled)


def _shapes_with(kind: str | None, columns: Mapping[str, Any]) -> Select[Any]:
    shapes = schema.shapes.alias()
    query = select(shapes.c.id)
    if kind is not None:
        prefix = _layer(kind, columns)
        query = query.where(shapes.c.layer.between(prefix, prefix + "~"))
    for name, value in columns.items():
        query = query.where(func.json_extract(shapes.c.fields, f"$.{name}") == value)
    return query


def _layer(kind: str, columns: Mapping[str, Any]) -> str:
    """The `layer` column, or as much of its beginning as `columns` determine."""
    sizes = (name for name in SHAPE_KINDS[kind].SIZE_COLUMNS if name != "token")
    known = takewhile(columns.__contains__, sizes)
    return f"{kind} " + "".join(f"{columns[name]} " for name in known)


def shape_row(shape: Shape) -> dict[str, Any]:
    columns = shape.columns()
    return {"layer": _layer(shape.kind, columns), "kind": shape.kind, "fields": _json(columns)}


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
