"""The SQL conditions that a `Selection` stands for."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, false, func, or_, select

from moetune.db import schema, values
from moetune.db.records import Selection
from moetune.kernels.shapes import MoeShape

# Version 0.1 ended the software of a fixed-order sweep with this, so rows and pins still have it.
FIXED_ORDER_SUFFIX = " deterministic=1"

_sweeps = schema.sweeps.alias("any_sweep")
FIXED_ORDER_SWEEPS = select(_sweeps.c.id).where(
    func.json_extract(_sweeps.c.options, "$.settings.deterministic") == 1
)
WITHDRAWN_SWEEPS = select(_sweeps.c.id).where(_sweeps.c.withdrawn).correlate(None)
_imports = schema.imports.alias("any_import")
LIVE_IMPORTS = select(_imports.c.id).where(_imports.c.complete, ~_imports.c.withdrawn)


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
        prefix = values.layer_prefix(kind, columns)
        query = query.where(shapes.c.layer.between(prefix, prefix + "~"))
    for name, value in columns.items():
        stored = func.json_extract(shapes.c.fields, f"$.{name}")
        # A sparse column is not stored where it is 0.
        is_sparse = name in MoeShape.SPARSE_COLUMNS
        query = query.where((func.coalesce(stored, 0) if is_sparse else stored) == value)
    return query
