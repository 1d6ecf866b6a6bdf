"""Converts column names and cells, as people and spreadsheets write them, to AITER's spellings.

A cell that is not recognised stays as it is, so that the strict parser names it.
"""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from moetune.kernels import shapes
from moetune.kernels.errors import InputError
from moetune.kernels.specs import FORMATS
from moetune.kernels.table.rows import MOE_COLUMNS, OWN_FMOE_HEADER, ROUTER_HEADER, Cells

KNOWN_COLUMNS = frozenset({*OWN_FMOE_HEADER, *ROUTER_HEADER, *MOE_COLUMNS, "quant", "_tag"}).union(
    shapes.MoeShape.SPARSE_COLUMNS
)
MEASURE_COLUMNS = ("us", "us1", "us2", "err1", "err2", "tflops", "bw")

_FLAG_COLUMNS = frozenset(
    {"use_g1u1", "doweight_stage1", "grounded", "use_non_temporal_load"}
    | {"run_1stage", "xbf16", "flat", "zero_points"}
)
_WHOLE_COLUMNS = frozenset(
    {*shapes.MoeShape.SIZE_COLUMNS, "shared_experts", "ep", "hidden_pad", "intermediate_pad"}
    | {"extra_routes", "cu_num", "block_m", "ksplit", *_FLAG_COLUMNS}
)
_DECIMAL_COLUMNS = frozenset({*MEASURE_COLUMNS, *shapes.ACTIVATION_COLUMNS})
NUMERIC_COLUMNS = _WHOLE_COLUMNS | _DECIMAL_COLUMNS

_COLUMN_ALIASES = {
    "token": ("tokens", "num_tokens", "n_tokens"),
    "model_dim": ("hidden_size", "hidden_dim"),
    "inter_dim": ("moe_intermediate_size", "intermediate_dim"),
    "expert": ("experts", "num_experts", "n_experts"),
    "topk": ("num_experts_per_tok",),
    "act_type": ("activation",),
    "shared_experts": ("shared_expert", "n_shared_experts", "num_shared_experts"),
    "q_type": ("quant_type",),
    "quant": ("quantisation", "quantization"),
}
_DTYPE_ALIASES = {
    shapes.BF16: ("bf16",),
    shapes.FP16: ("fp16", "f16", "half"),
    shapes.FP32: ("fp32", "f32", "float"),
    shapes.FP8: ("fp8", "fp8_e4m3", "fp8_e4m3fn", "e4m3", "e4m3fn"),
    shapes.FP8_FNUZ: ("fp8_fnuz", "fp8_e4m3fnuz", "e4m3fnuz"),
    shapes.FP4: ("fp4", "fp4x2", "mxfp4"),
    shapes.INT8: ("i8",),
    shapes.INT4: ("i4", "i4x2"),
}
# Spreadsheets save TRUE and FALSE in their user's language.
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "wahr", "vrai", "vero", "verdadero"), "1"),
    **dict.fromkeys(("false", "no", "n", "f", "off", "falsch", "faux", "falso"), "0"),
}
# What R and pandas write for an empty cell, and read as one.
_BLANKS = frozenset({"NA", "NaN", "nan", "<NA>", "N/A", "#N/A", "None", "NULL", "null"})
_MAY_BE_BLANK = frozenset({"gfx", "kernelName2", "_tag", *_DECIMAL_COLUMNS})
# AITER's `dtypes.fp8` is the fnuz flavour on gfx942, whose cards have these CU counts.
_FNUZ_DEVICES = ("gfx942", "80", "304")

_ENUM_REPR = re.compile(r"<(.+): *\d+>")
_MARKED_TEXT = re.compile(r'="(.*)"|\'(.+?)\'?|`(.*)`|\*\*(.*)\*\*', re.DOTALL)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[+-]?(\d{1,18}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")
_LAST_MARK = re.compile(r"[\d.,]{0,30}\d([.,])\d{1,30}")
_UNIT = re.compile(r"\s[(\[][^()\[\]]{1,20}[)\]]\s*$")


def _folded(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def _lookup(names: Iterable[str], aliases: Mapping[str, Iterable[str]]) -> dict[str, str]:
    table = {_folded(name.rpartition(".")[2]): name for name in names}
    return table | {_folded(alias): name for name in aliases for alias in aliases[name]}


_COLUMNS = _lookup(KNOWN_COLUMNS - {"_tag"}, _COLUMN_ALIASES)
_DTYPES = _lookup(_DTYPE_ALIASES, _DTYPE_ALIASES)
_WORDS = {
    **dict.fromkeys(("dtype", "q_dtype_a", "q_dtype_w"), _DTYPES),
    "act_type": _lookup(
        shapes.ACT_TYPES, {shapes.GELU_TANH: ("gelu_pytorch_tanh",), shapes.SITUV2: ("situ",)}
    ),
    "q_type": _lookup(shapes.Q_TYPES, {shapes.UNQUANTISED: ("none",)}),
    "gate_mode": _lookup(shapes.GATE_MODES, {"interleave": ("interleaved",)}),
    "quant": _lookup(FORMATS, {}),
}


def column_name(written: str) -> str:
    """A known column's own name. Any other column keeps its name, in lower case."""
    return _COLUMNS.get(_folded(_UNIT.sub("", written))) or bare(written).lower()


def bare(cell: str) -> str:
    """A cell without padding, Markdown, or the marks that make a spreadsheet keep it as text."""
    cell = cell.strip().strip("\u200b")
    match = _MARKED_TEXT.fullmatch(cell)
    return "".join(match.groups("")).strip() if match else cell


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark in numbers where it cannot be grouping thousands, if there is exactly one."""
    matches = (_LAST_MARK.fullmatch(cell.strip(" %")) for cell in set(cells))
    marks = {match[1] for match in matches if match and not _GROUPED.fullmatch(match[0])}
    return marks.pop() if len(marks) == 1 else None


def respell(cells: Cells, marks: Mapping[str, str | None] | None = None) -> dict[str, str]:
    """A row in AITER's spellings. Raises InputError for a number with two readings.

    `marks` holds a column's decimal mark, or None if that is unknown. The default is a point.
    """
    marks = marks or {}
    row = {name: _cell(name, cell, marks.get(name, ".")) for name, cell in cells.items()}
    if (row.get("gfx") or row.get("cu_num")) in _FNUZ_DEVICES:
        for name in ("q_dtype_a", "q_dtype_w"):
            if _last_word(cells.get(name, "")) == "fp8":
                row[name] = shapes.FP8_FNUZ
    return row


def _cell(name: str, cell: str, decimal: str | None) -> str:
    if cell in _BLANKS and name in _MAY_BE_BLANK:
        return ""
    if name in _WHOLE_COLUMNS:
        if name in _FLAG_COLUMNS and cell.lower() in _BOOLEANS:
            return _BOOLEANS[cell.lower()]
        return _whole_number(name, cell, decimal)
    if name in _DECIMAL_COLUMNS:
        return _measure(name, cell, decimal)
    if name in _WORDS and cell not in _WORDS[name].values():
        return _WORDS[name].get(_last_word(cell), cell)
    return cell.lower() if name == "gfx" else cell


def _last_word(cell: str) -> str:
    """`torch.bfloat16`, `dtypes.bf16` and `<ActivationType.Silu: 0>` reduced to the bare name."""
    match = _ENUM_REPR.fullmatch(cell)
    return _folded((match[1] if match else cell).rpartition(".")[2])


def _whole_number(name: str, cell: str, decimal: str | None) -> str:
    if cell.isascii() and cell.isdigit():
        return cell.lstrip("0") or "0"
    text = _GROUPING_SPACE.sub("", cell)
    grouped = _GROUPED.fullmatch(text)
    if grouped and grouped[1] != decimal:
        # 7.168 is a whole number only as 7168, but 16.000 is one either way.
        if decimal is None and text.partition(grouped[1])[2] == "000":
            raise _ambiguous(name, cell, grouped[1])
        return text.replace(grouped[1], "")
    text = _with_point(text, decimal)
    if not _NUMBER.fullmatch(text):
        return cell
    number = Decimal(text)
    # 7.17E+03 is how a spreadsheet shows 7168.
    if "." in text and int(number.as_tuple().exponent) > 0:
        raise InputError(f"{cell!r} may have been rounded; write all its digits", name)
    return str(int(number)) if number == int(number) else cell


def _measure(name: str, cell: str, decimal: str | None) -> str:
    if decimal == "." and _NUMBER.fullmatch(cell):
        return cell
    text = _GROUPING_SPACE.sub("", cell.removesuffix("%").rstrip())
    if decimal is None and text.count(",") == 1 and _GROUPED.fullmatch(text):
        raise _ambiguous(name, cell, ",")
    text = _with_point(text, decimal)
    return text + "%" * cell.endswith("%") if _NUMBER.fullmatch(text) else cell


def _with_point(text: str, decimal: str | None) -> str:
    """A number with no thousands marks, and a point for its decimal mark."""
    if decimal is None or ("," in text and "." in text):
        decimal = "," if text.rfind(",") > text.rfind(".") else "."
    whole, mark, fraction = text.partition(decimal)
    if _GROUPED.fullmatch(whole):
        whole = whole.replace(",", "").replace(".", "")
    return f"{whole}.{fraction}" if mark else whole + fraction


def _ambiguous(name: str, cell: str, mark: str) -> InputError:
    return InputError(
        f"the {mark!r} in {cell!r:.40} may mark thousands or decimals; "
        "write it with no thousands mark and no trailing zeros",
        name,
    )
