"""Lists of shapes: read from a table or from JSON objects, and written as CSV."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import (
    BF16,
    PER_1X128,
    MoeShape,
    RouterShape,
    Shape,
    q_types_by_block,
    quant_columns,
)
from moetune.kernels.table import (
    MOE_COLUMNS,
    ROUTER_COLUMNS,
    Cells,
    Record,
    Table,
    parse_shape,
    spelling,
)
from moetune.kernels.table.writing import csv_bytes
from moetune.tuner.sources import unknowns
from moetune.tuner.sources.limits import MAX_SHAPES, too_many_shapes
from moetune.tuner.sources.options import Notice
from moetune.tuner.sources.rows import Row, blaming

_MOE_COLUMNS = (*MOE_COLUMNS, *MoeShape.SPARSE_COLUMNS, "quant")
_SHAPE_COLUMNS = tuple(dict.fromkeys((*_MOE_COLUMNS, *ROUTER_COLUMNS)))
_READ_COLUMNS = spelling.KNOWN_COLUMNS | {unknowns.COLUMN}
_MAX_REMARKS = 20


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """Each shape once, in order. Stops at the first one beyond the limit."""
    seen: dict[Shape, None] = {}
    for shape in shapes:
        seen[shape] = None
        if len(seen) > MAX_SHAPES:
            raise too_many_shapes()
    return list(seen)


def table_rows(table: Table, notice: Notice) -> list[Row]:
    """The rows of a shape list or a tuned table. A damaged row refuses the whole list."""
    remarks: dict[str, int] = {}
    rows: dict[Shape, Row] = {}
    with blaming(table.source):
        for row in _record_rows(table, remarks):
            rows.setdefault(row.shape, row)
            if len(rows) > MAX_SHAPES:
                raise too_many_shapes()
        if not rows:
            raise InputError("has a header but no rows")
    if table.remarks:
        remarks[f"skipped text that is no row ({len(table.remarks)} in all)"] = table.remarks[0]
    for remark, line in islice(remarks.items(), _MAX_REMARKS):
        notice(f"{table.source}: line {line}: {remark}")
    return list(rows.values())


def object_rows(objects: object, kind: type[Shape] | None, source: str) -> list[Row]:
    """The shapes in a JSON list of objects, whose keys are column names."""
    if not isinstance(objects, list | tuple) or not objects:
        raise InputError("must be a list of one or more objects", source=source)
    if len(objects) > MAX_SHAPES:
        raise too_many_shapes().at(source=source)
    rows = []
    for index, item in enumerate(objects):
        place = f"{source}[{index}]"
        with blaming(place):
            cells = spelling.respell(_object_cells(item, kind))
            rows.append(Row(_shape(cells, kind), place, is_listed=True))
    return rows


def shapes_csv(shapes: Sequence[Shape], unknown: Sequence[str] = ()) -> str:
    """One table that reads back as the same shapes, and with the same `unknown` facts.

    Cells of the other kind of shape stay blank.
    """
    kinds = {type(shape) for shape in shapes}
    sparse = [c for c in MoeShape.SPARSE_COLUMNS if any(getattr(s, c, 0) for s in shapes)]
    by_kind = {MoeShape: (*MOE_COLUMNS, *sparse), RouterShape: ROUTER_COLUMNS}
    header = dict.fromkeys(name for kind in by_kind if kind in kinds for name in by_kind[kind])
    rows = [{**vars(s), unknowns.COLUMN: " ".join(unknowns.of_shape(s, unknown))} for s in shapes]
    if any(row[unknowns.COLUMN] for row in rows):
        header[unknowns.COLUMN] = None
    return csv_bytes(rows, list(header)).decode()


def _record_rows(table: Table, remarks: dict[str, int]) -> Iterator[Row]:
    """The table's rows. `remarks` gets each ignored column and blank cell, with its line."""
    header_line = None
    for record in table:
        if record.fault:
            raise record.fault
        if record.header_line != header_line:
            header_line = record.header_line
            for remark in _header_remarks(record):
                remarks.setdefault(remark, header_line)
        shape, unknown = _read_record(record)
        for name in shape.columns():
            if record.cells.get(name) == "":
                remarks.setdefault(f"{name} is blank, so it takes its default", record.line)
        row = Row(shape, table.source or "table", record.line, is_listed=True, unknown=unknown)
        # A tuned table records keys that an engine has run.
        yield row._replace(checkpoint=None) if "block_m" in record.cells else row


def _read_record(record: Record) -> tuple[Shape, tuple[str, ...]]:
    try:
        if lacking := [name for name in record.lacking if name in MoeShape.KEY_COLUMNS]:
            raise InputError("the row ends before this column; is it cut short?", lacking[0])
        return _shape(record.cells, None), unknowns.parse(record.cells.get(unknowns.COLUMN, ""))
    except InputError as error:
        at_header = error.field in MoeShape.SIZE_COLUMNS and error.field not in record.cells
        raise error.at(line=record.header_line if at_header else record.line) from None


def _header_remarks(first: Record) -> Iterator[str]:
    """Remarks on a header. A misspelled column is refused, or its default would be used."""
    unknown = [name for name in first.cells if name not in _READ_COLUMNS]
    unknown = [name[:40] for name in unknown if not name.startswith(("unnamed:", "index"))]
    absent = [name for name in _SHAPE_COLUMNS if name not in first.cells]
    for name in unknown[:_MAX_REMARKS]:
        if meant := _meant(name, absent):
            reason = f"the column is missing; if {name!r} is meant to be it, rename that"
            raise InputError(reason, meant, first.header_line)
    if "block_m" in first.cells:
        return
    if unknown:
        yield f"ignored the columns {', '.join(map(repr, unknown[:_MAX_REMARKS]))}"
    if "topk" in first.cells and {"inter_dim", "grounded"}.issubset(absent):
        yield "has no inter_dim, so its rows are router sizes"


def _meant(unknown: str, absent: Sequence[str]) -> str | None:
    # A config's `intermediate_size` is often the dense MLP's, so it is no alias.
    if "inter_dim" in absent and unknown.startswith(("inter", "ffn")):
        return "inter_dim"
    alike = difflib.get_close_matches(unknown, absent, 1, cutoff=0.82)
    return alike[0] if alike and unknown != "type" else None


def _shape(cells: Cells, kind: type[Shape] | None) -> Shape:
    cells = dict(cells)
    # AITER renames this type before it looks a row up.
    if cells.get("q_type", "").lower().endswith("per_128x128"):
        cells["q_type"] = PER_1X128
    if quant := cells.get("quant"):
        for name, value in quant_columns(quant, cells.get("dtype") or BF16).items():
            allowed = q_types_by_block(quant).values() if name == "q_type" else [value]
            if (cells.get(name) or value).removesuffix("uz") not in allowed:
                raise InputError(f"{cells[name]!r:.60} contradicts quant {quant}", name)
            cells[name] = cells.get(name) or value
    return parse_shape(cells, kind or (MoeShape if quant else None))


def _object_cells(item: object, kind: type[Shape] | None) -> dict[str, str]:
    if not isinstance(item, Mapping):
        raise InputError(f"must be an object with keys such as token and expert, not {item!r:.40}")
    allowed = {MoeShape: _MOE_COLUMNS, RouterShape: ROUTER_COLUMNS, None: _SHAPE_COLUMNS}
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
