"""Lists of shapes: read from a table or from JSON objects, and written as CSV."""

import csv
import difflib
import io
from collections.abc import Iterable, Mapping, Sequence

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import (
    BF16,
    PER_1X128,
    QUANT_BLOCKS,
    MoeShape,
    RouterShape,
    Shape,
    quant_columns,
)
from moetune.kernels.table import MOE_COLUMNS, ROUTER_COLUMNS, Cells, parse_shape, shape_kind
from moetune.tuner.sources import spelling
from moetune.tuner.sources.limits import MAX_SHAPES
from moetune.tuner.sources.options import Notice
from moetune.tuner.sources.tables import Record, Table

_SHAPE_COLUMNS = tuple(dict.fromkeys((*MOE_COLUMNS, *ROUTER_COLUMNS, "quant")))


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """Each shape once, in order. Stops at the first one beyond the limit."""
    seen: dict[Shape, None] = {}
    for shape in shapes:
        seen[shape] = None
        if len(seen) > MAX_SHAPES:
            raise InputError(f"more than {MAX_SHAPES:,} shapes, the limit for a sweep")
    return list(seen)


def table_shapes(table: Table, notice: Notice) -> list[Shape]:
    """The shapes of a shape list or a tuned table. A damaged row refuses the whole list."""
    try:
        shapes = distinct(map(_record_shape, table.records))
        if not shapes:
            raise InputError("has a header but no rows")
    except InputError as error:
        raise error.at(source=table.source) from None
    for remark in _remarks(table):
        notice(f"{table.source}: {remark}")
    return shapes


def object_shapes(objects: object, kind: type[Shape] | None, source: str) -> list[Shape]:
    """The shapes in a JSON list of objects, whose keys are column names."""
    if not isinstance(objects, list | tuple) or not objects:
        raise InputError("must be a list of one or more objects", source=source)
    if len(objects) > MAX_SHAPES:
        raise InputError(f"more than {MAX_SHAPES:,} shapes, the limit for a sweep", source=source)
    shapes = []
    for index, item in enumerate(objects):
        try:
            shapes.append(_shape(spelling.respell(_object_cells(item, kind)), kind))
        except InputError as error:
            raise error.at(source=f"{source}[{index}]") from None
    return distinct(shapes)


def shapes_csv(shapes: Sequence[Shape]) -> str:
    """One table that reads back as the same shapes. Cells of the other kind stay blank."""
    kinds = {type(shape) for shape in shapes}
    columns = MOE_COLUMNS * (MoeShape in kinds) + ROUTER_COLUMNS * (RouterShape in kinds)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(columns)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(shape.columns() for shape in shapes)
    return text.getvalue()


def _record_shape(record: Record) -> Shape:
    if record.fault:
        raise record.fault
    try:
        return _shape(record.cells, _kind(record.cells))
    except InputError as error:
        is_missing = error.field is not None and error.field not in record.cells
        if is_missing and (meant := _misspelled(error.field or "", record.cells)):
            error = InputError(f"{error.reason}; is {meant!r} meant to be it?", error.field)
        at_header = is_missing and error.field in MoeShape.SIZE_COLUMNS
        raise error.at(line=record.header_line if at_header else record.line) from None


def _kind(cells: Cells) -> type[Shape]:
    """A misspelled `inter_dim` must not turn MoE shapes into router sizes."""
    if cells.get("quant") or ("inter_dim" not in cells and _misspelled("inter_dim", cells)):
        return MoeShape
    return shape_kind(cells)


def _misspelled(name: str, columns: Iterable[str]) -> str | None:
    """The unknown column that looks like `name`, if one does."""
    for column in columns:
        if column not in spelling.KNOWN_COLUMNS and len(column) < 40:
            alike = difflib.SequenceMatcher(None, name, column).ratio() > 0.75
            if alike or (name == "inter_dim" and column.startswith(("inter", "ffn"))):
                return column
    return None


def _shape(cells: Cells, kind: type[Shape] | None) -> Shape:
    cells = dict(cells)
    # AITER renames this type before it looks a row up.
    if cells.get("q_type", "").lower().endswith("per_128x128"):
        cells["q_type"] = PER_1X128
    if quant := cells.get("quant"):
        for name, value in quant_columns(quant, cells.get("dtype") or BF16).items():
            if (cells.get(name) or value).removesuffix("uz") != value:
                raise InputError(f"{cells[name]!r:.60} contradicts quant {quant}", name)
            cells[name] = cells.get(name) or value
    shape = parse_shape(cells, kind)
    # A tuned table records what an engine has run, whatever its widths.
    if isinstance(shape, MoeShape) and shape.q_type == PER_1X128 and "block_m" not in cells:
        block = QUANT_BLOCKS[PER_1X128]
        for name in ("model_dim", "inter_dim"):
            if getattr(shape, name) % block:
                raise InputError(f"{cells[name]} is no multiple of the quant block, {block}", name)
    return shape


def _object_cells(item: object, kind: type[Shape] | None) -> dict[str, str]:
    if not isinstance(item, Mapping):
        raise InputError(f"must be an object with keys such as token and expert, not {item!r:.40}")
    allowed = {
        MoeShape: (*MOE_COLUMNS, "quant"),
        RouterShape: ROUTER_COLUMNS,
        None: _SHAPE_COLUMNS,
    }
    cells: dict[str, str] = {}
    for key, value in item.items():
        name = spelling.column_name(str(key))
        if name not in allowed[kind]:
            raise InputError(f"{key!r:.40} is not one of {', '.join(allowed[kind])}")
        if name in cells:
            raise InputError("is given twice", name)
        if not isinstance(value, str | int | float | None):
            raise InputError("must be a single number or word", name)
        cells[name] = "" if value is None else str(value).strip()
    return cells


def _remarks(table: Table) -> Iterable[str]:
    """Whatever was passed over, since a typo there would change what is tuned."""
    unknown = [name for name in table.header if name not in spelling.KNOWN_COLUMNS]
    unknown = [name for name in unknown if not name.startswith(("unnamed:", "index"))]
    if unknown and "block_m" not in table.header:
        yield f"ignored the columns {', '.join(repr(name[:40]) for name in unknown[:10])}"
    if table.remarks:
        yield f"skipped text that is no row, on line {', '.join(map(str, table.remarks[:10]))}"
    rows = [record for record in table.records if not record.cells.get("grounded")]
    for name in MOE_COLUMNS:
        blank = next((record for record in rows if record.cells.get(name) == ""), None)
        if blank:
            yield f"line {blank.line}: {name} is blank, so it takes its default"
