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
    false,
    func,
    or_,
    select,
)

from moetune.db import schema
from moetune.db.records import Cause, HistoryEntry, Selection, Subject, Target, UnknownSweep
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import SHAPE_KINDS, MoeShape, Shape, shape_of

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
_imports = schema.imports.alias("any_import")
LIVE_IMPORTS = select(_imports.c.id).where(_imports.c.complete, ~_imports.c.withdrawn)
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


def selected(
    selection: Selection, table: Table, *, with_sweep: bool = True
) -> list[ColumnElement[bool]]:
    """The conditions on `table`, once it is joined to its shapes and targets."""
    target = schema.targets.c
    wanted = [
        (target.backend, selection.backend),
        (target.cu_num, selection.cu_num),
        (table.c.sweep_id, selection.sweep_id if with_sweep else None),
        (schema.shapes.c.kind, selection.kind),
    ]
    conditions = [column == value for column, value in wanted if value is not None]
    if selection.import_id is not None:
        is_row = table is schema.decisions
        conditions.append(table.c.import_id == selection.import_id if is_row else false())
    if selection.software is not None:
        conditions.append(_has_software(table, selection.software))
    if selection.device is not None:
        conditions.append(_is_on(selection.device))
    if selection.label is not None:
        conditions.append(table.c.sweep_id.in_(sweeps_of_label(selection.label)))
    if selection.columns:
        conditions.append(table.c.shape_id.in_(_shapes_with(selection.kind, selection.columns)))
    return conditions


def _is_on(device: str) -> ColumnElement[bool]:
    """An architecture or a card. A card also takes the imports that name only its kind."""
    target, card = schema.targets.c, schema.targets.alias("card")

    def is_named(name: ColumnElement[str]) -> ColumnElement[bool]:
        # File names spell a card with underscores.
        ours, wanted = (func.replace(func.lower(each), "_", " ") for each in (name, device))
        return ours == wanted

    of_its_kind = select(card.c.id).where(
        is_named(card.c.name),
        card.c.cu_num == target.cu_num,
        target.arch.in_([card.c.arch, ""]),
    )
    is_arch = func.lower(target.arch) == func.lower(device)
    return or_(is_arch, is_named(target.name), (target.name == "") & of_its_kind.exists())


def _has_software(table: Table, software: str) -> ColumnElement[bool]:
    """A pin with the fixed-order suffix also takes the fixed-order sweeps that lack it."""
    stored = schema.targets.c.software
    if not software.endswith(FIXED_ORDER_SUFFIX):
        return stored == software
    plain = stored == software.removesuffix(FIXED_ORDER_SUFFIX)
    return (stored == software) | (plain & table.c.sweep_id.in_(FIXED_ORDER_SWEEPS))


def sweeps_of_label(label: str) -> Select[Any]:
    """The sweeps that measured the rows of a label's release."""
    rows, decided = schema.release_rows.alias(), schema.decisions.alias()
    release_id = select(schema.labels.c.release_id).filter_by(name=label).scalar_subquery()
    served = select(decided.c.sweep_id).join(rows, rows.c.decision_id == decided.c.id)
    return served.where(rows.c.release_id == release_id, rows.c.serves)


def _shapes_with(kind: str | None, columns: Mapping[str, Any]) -> Select[Any]:
    shapes = schema.shapes.alias()
    query = select(shapes.c.id)
    if kind is not None:
        prefix = _layer(kind, columns)
        query = query.where(shapes.c.layer.between(prefix, prefix + "~"))
    for name, value in columns.items():
        stored = func.json_extract(shapes.c.fields, f"$.{name}")
        # A sparse column is not stored where it is 0.
        is_sparse = name in MoeShape.SPARSE_COLUMNS
        query = query.where((func.coalesce(stored, 0) if is_sparse else stored) == value)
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


def cause_row(cause: Cause) -> dict[str, Any]:
    """The columns that a release and an event share."""
    texts = {"cause": cause.text, **cause.author._asdict()}
    kind, number = cause.subject or ("", 0)
    return {
        "action": cause.action.value,
        **{name: storable(text) for name, text in texts.items()},
        **{f"{name}_id": number if kind == name else None for name in ("sweep", "import")},
    }


def read_release(row: Row[Any]) -> HistoryEntry:
    return read_record(HistoryEntry, row, release=row.number)


def read_event(row: Row[Any]) -> HistoryEntry:
    # An event from before releases has no cause in words.
    cause = row.cause or f"{row.action} {Subject.of(row.sweep_id, row.import_id)}"
    counts = dict.fromkeys(("rows", "added", "changed", "dropped"), 0)
    return read_record(HistoryEntry, row, release=None, cause=cause, **counts)


def read_record(kind: type[_Record], row: Row[Any], **converted: Any) -> _Record:
    """A record from a row's columns of the same names, except for the `converted` fields."""
    stored = {name: getattr(row, name) for name in kind.__annotations__.keys() - converted.keys()}
    for name in stored.keys() & {"created_at", "ended_at"}:
        if stored[name] is not None:
            stored[name] = datetime.fromtimestamp(stored[name], timezone.utc)
    return kind(**stored, **converted)
