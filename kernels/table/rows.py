"""The columns of shape lists and tuned tables, and strict parsing of their rows.

Cells must be spelled as AITER spells them. `read_table` brings files that people have edited
into that form first.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from moetune.kernels.candidates import Candidate, Params, ParamValue, frozen_params
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, FP16, UNQUANTISED, MoeShape, RouterShape, Shape

# The columns that every MoE shape prints. Its SPARSE_COLUMNS may follow them.
MOE_COLUMNS = tuple(c.name for c in fields(MoeShape) if c.name not in MoeShape.SPARSE_COLUMNS)
ROUTER_COLUMNS = ("token", "model_dim", "expert", "topk", "dtype", "grounded")

_STAGE_COLUMNS = ("us1", "kernelName1", "err1", "us2", "kernelName2", "err2")
_LAYER_COLUMNS = ("us", "run_1stage", "xbf16", "flat", "tflops", "bw")
_FMOE_RESULT_COLUMNS = ("block_m", "ksplit", *_STAGE_COLUMNS, *_LAYER_COLUMNS)
_ROUTER_RESULT_COLUMNS = ("block_m", "ksplit", "kernelName1", "use_non_temporal_load", "us")
FMOE_HEADER = ("gfx", "cu_num", *MoeShape.KEY_COLUMNS, *_FMOE_RESULT_COLUMNS)
OWN_FMOE_HEADER = (*FMOE_HEADER, "use_non_temporal_load")
ROUTER_HEADER = ("gfx", "cu_num", *ROUTER_COLUMNS, *_ROUTER_RESULT_COLUMNS)
ROUTER_FILE_NAME = "tuned_router.csv"
# The environment variable that gives moetune's own kernels a table of each kind.
TABLE_VARIABLES = {"moe": "MOETUNE_CONFIG_FMOE", "router": "MOETUNE_CONFIG_ROUTER"}
# What a table must have, beyond its shapes, to be a tuned one.
TUNED_COLUMNS = ("cu_num", "block_m", "kernelName1")
OWN_KERNEL_PREFIX = "moetune_"
# A candidate's `params` as a JSON object, in a table whose rows have any.
PARAMS_COLUMN = "params"
# AITER's table for clamped SiLU has no column for the limit, and keeps it in `_tag`.
LIMIT_TAG = "swiglu_limit="

Cells = Mapping[str, str]

# pandas, which AITER reads tables with, takes these for whole numbers too.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0*)?")
_ARCHITECTURE = re.compile(r"(\w[\w.:+-]{0,63})?", re.ASCII)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOE_ONLY_COLUMNS = tuple(name for name in MOE_COLUMNS if name not in ROUTER_COLUMNS)
_BOOLEANS = {"True": 1, "False": 0}
_FLAGS = ("use_g1u1", "doweight_stage1", "zero_points")


@dataclass(frozen=True)
class TableRow:
    """One row of a tuned table. `gfx` is empty and `us` is None where the row gives none.

    `backend` and `device_name` are set only by a format whose files say them, as a CSV does not.
    """

    shape: Shape
    candidate: Candidate
    gfx: str
    cu_num: int
    us: float | None
    line: int
    cells: Cells = field(hash=False)
    backend: str = ""
    device_name: str = ""

    def lookup_key(self) -> tuple[Any, ...]:
        """What a table tells its rows apart by: the device, the shape's key, and any clamp."""
        limit = getattr(self.shape, "swiglu_limit", 0)
        return self.gfx, self.cu_num, *self.shape.key().values(), *([limit] if limit else [])


def shape_kind(cells: Cells) -> type[Shape]:
    """The kind of a row's shape: a router, unless it has a column that only MoE shapes have.

    In a table of both kinds, a router's row leaves those columns blank and fills `grounded`.
    """
    moe_only = [cells[name] for name in _MOE_ONLY_COLUMNS if name in cells]
    is_moe = any(moe_only) or (moe_only and not cells.get("grounded"))
    return MoeShape if is_moe else RouterShape


def parse_shape(cells: Cells, kind: type[Shape] | None = None) -> Shape:
    """The shape in a row. Optional columns that are absent or blank take their defaults."""
    kind = kind or shape_kind(cells)
    if (tag := cells.get("_tag", "")).startswith(LIMIT_TAG):
        cells = {**cells, "swiglu_limit": tag.removeprefix(LIMIT_TAG)}
    values: dict[str, Any] = {}
    for column in fields(kind):
        name = column.name
        if column.default is not MISSING and not cells.get(name):
            continue
        if name in _FLAGS or (name == "grounded" and cells[name] in _BOOLEANS):
            values[name] = flag(cells, name)
        elif column.type is float:
            values[name] = _number(cells, name)
        else:
            values[name] = whole_number(cells, name) if column.type is int else cells[name]
    if kind is MoeShape:
        _complete_quantisation(values)
    return kind(**values)


def parse_row(cells: Cells, line: int) -> TableRow:
    """A row of either kind of tuned table. Raises InputError with the field and the line."""
    try:
        _require_plain_text(cells)
        kind = shape_kind(cells)
        for name in kind.KEY_COLUMNS:
            if name in cells:
                _filled(cells, name)
        return TableRow(
            parse_shape(cells, kind),
            _candidate(cells),
            cells.get("gfx", ""),
            _count(cells, "cu_num"),
            _time(cells),
            line,
            cells,
        )
    except InputError as error:
        raise error.at(line=line) from None


def whole_number(cells: Cells, name: str) -> int:
    match = _WHOLE_NUMBER.fullmatch(_filled(cells, name))
    if not match:
        raise InputError(f"must be a whole number, not {cells[name][:40]!r}", name)
    return int(match[1])


def flag(cells: Cells, name: str) -> int:
    cell = _filled(cells, name)
    match = _WHOLE_NUMBER.fullmatch(cell)
    value = int(match[1]) if match else _BOOLEANS.get(cell)
    if value is None or value not in (0, 1):
        raise InputError(f"must be 0 or 1, not {cell[:40]!r}", name)
    return value


def _require_plain_text(cells: Cells) -> None:
    """Refuse control characters, since cells end up in exports, filters and terminals."""
    if not _ARCHITECTURE.fullmatch(gfx := cells.get("gfx", "")):
        raise InputError(f"must be an architecture such as gfx950, not {gfx[:40]!r}", "gfx")
    if _CONTROL.search("".join(cells.values())):
        name = next(name for name, cell in cells.items() if _CONTROL.search(cell))
        raise InputError(f"holds a control character: {cells[name][:40]!r}", name)


def _filled(cells: Cells, name: str) -> str:
    if name not in cells:
        raise InputError("the column is missing", name)
    if not cells[name]:
        raise InputError("is blank", name)
    return cells[name]


def _count(cells: Cells, name: str) -> int:
    value = whole_number(cells, name)
    if not 0 <= value < 2**31:
        raise InputError(f"must be a whole number from 0 to {2**31 - 1}, not {value}", name)
    return value


def _candidate(cells: Cells) -> Candidate:
    if "kernelName1" not in cells:
        raise InputError("the column is missing", "kernelName1")
    non_temporal = "use_non_temporal_load"
    return Candidate(
        cells["kernelName1"],
        cells.get("kernelName2", ""),
        _count(cells, "block_m"),
        # AITER's FlyDSL heuristic reports -1 for no split, and some tables copy that.
        _count(cells, "ksplit") if cells.get("ksplit", "-1") != "-1" else 0,
        bool(cells.get(non_temporal) and flag(cells, non_temporal)),
        _params(cells.get(PARAMS_COLUMN, "")),
    )


def _params(cell: str) -> Params:
    """The `params` cell, if it is a JSON object. Other tools keep their own notes there."""
    if not cell.startswith("{"):
        return ()
    try:
        params = json.loads(cell)
    except (ValueError, RecursionError):
        raise InputError("is not valid JSON", PARAMS_COLUMN) from None
    if not all(isinstance(value, ParamValue) for value in params.values()):
        raise InputError("may hold only numbers, text and flags", PARAMS_COLUMN)
    return frozen_params(params)


def _time(cells: Cells) -> float | None:
    """The row's time, or None for the -1 or inf that AITER's tuner writes for no time."""
    us = _number(cells, "us") if cells.get("us") else math.nan
    return us if 0 <= us < math.inf else None


def _number(cells: Cells, name: str) -> float:
    try:
        return float(cells[name])
    except ValueError:
        raise InputError(f"must be a number, not {cells[name][:40]!r}", name) from None


def _complete_quantisation(values: dict[str, Any]) -> None:
    """Operands default to the layer's dtype, and activations to the weights', as in AITER."""
    q_type = values.get("q_type", UNQUANTISED)
    if "q_dtype_w" not in values and q_type != UNQUANTISED:
        MoeShape(**values)  # A misspelled q_type is the likelier fault: name it first.
        raise InputError(f"is needed with {q_type}", "q_dtype_w")
    values.setdefault("q_dtype_w", values.get("dtype", BF16))
    values.setdefault("q_dtype_a", values["q_dtype_w"])
    if "q_type" not in values and {values["q_dtype_a"], values["q_dtype_w"]} - {BF16, FP16}:
        MoeShape(**values)
        raise InputError("is needed with quantised operands", "q_type")
