"""A layer's two weights: checked against each other, and laid out once for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.errors import InputError
from moetune.kernels.moe.layouts import Operand, arrange_mxfp4, plain_operand
from moetune.kernels.moe.specs import FP8_QUANTS, arranges
from moetune.kernels.quant import FP8_BLOCK, MX_BLOCK, scale_size
from moetune.kernels.runtime.tensors import HALVES, chip_of, require, require_contiguous
from moetune.kernels.shapes import MXFP4_QUANTS


def _known(*names: str) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names if hasattr(torch, name))


_MXFP4_DTYPES = _known("uint8", "float4_e2m1fn_x2"), _known("uint8", "float8_e8m0fnu")
_FP8_DTYPES = _known("float8_e4m3fn", "float8_e4m3fnuz"), (torch.float32,)
# The dtypes of a weight, and of its scales.
DTYPES = {
    "bf16": ((torch.bfloat16,), ()),
    "fp16": ((torch.float16,), ()),
    **dict.fromkeys(FP8_QUANTS, _FP8_DTYPES),
    **dict.fromkeys(MXFP4_QUANTS, _MXFP4_DTYPES),
}


class PreparedWeight(NamedTuple):
    """A weight with its scales, for `fused_moe`. Its layout may change between versions."""

    data: Tensor
    block_scales: Tensor | None
    row_scales: Tensor | None
    quant: str
    rows: int
    columns: int

    def operand(self, bias: Tensor | None) -> Operand:
        return Operand(self.data, self.block_scales, self.row_scales, bias)


def prepare(
    w1: Tensor,
    w2: Tensor,
    *,
    quant: str | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
) -> tuple[Tensor | PreparedWeight, Tensor | PreparedWeight]:
    """The weights in the layout that this device's tuned kernels read. Call it once.

    Quantised weights come back with their scales inside. Only MXFP4 on Hopper is copied;
    drop the originals then, to keep one copy.
    """
    first, second = checked_weights(w1, w2, quant, w1_scale, w2_scale)
    if first.quant in ("bf16", "fp16"):
        return first.data, second.data
    return _laid_out(first), _laid_out(second)


def checked_weights(
    w1: Tensor | PreparedWeight,
    w2: Tensor | PreparedWeight,
    quant: str | None,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
) -> tuple[PreparedWeight, PreparedWeight]:
    """Plain weights are wrapped as they are."""
    first, second = _checked("w1", w1, quant, w1_scale), _checked("w2", w2, quant, w2_scale)
    size = first.data.shape[0], *second.data.shape[1:]
    require("w2", second.data, (first.data.dtype,), size, first.data)
    if second.rows != first.columns or first.rows not in (second.columns, 2 * second.columns):
        sizes = f"{first.rows}x{first.columns} and {second.rows}x{second.columns}"
        raise InputError(
            f"w1 and w2 must have shapes [E, 2N, K] and [E, K, N]; an expert's are {sizes}"
        )
    if first.quant != second.quant:
        raise InputError(f"is {second.quant}, but w1 is {first.quant}", "w2")
    return first, second


def _checked(
    name: str, weight: Tensor | PreparedWeight, quant: str | None, scale: Tensor | None
) -> PreparedWeight:
    if isinstance(weight, PreparedWeight):
        if quant is None or quant == weight.quant:
            return weight
        # The kinds of MXFP4 differ only in their activations.
        if quant in MXFP4_QUANTS and weight.quant in MXFP4_QUANTS:
            return weight._replace(quant=quant)
        raise InputError(f"was prepared as {weight.quant}, not as {quant}", name)
    quant = quant or _unquantised(name, weight)
    if not isinstance(quant, str) or quant not in DTYPES:
        raise InputError(f"{quant!r} is not one of {', '.join(DTYPES)}", "quant")
    dtypes, scale_dtypes = DTYPES[quant]
    require_contiguous(name, require(name, weight, dtypes, ("experts", "rows", "columns")))
    experts, rows, columns = (
        *weight.shape[:2],
        weight.size(2) * (2 if quant in MXFP4_QUANTS else 1),
    )
    block = MX_BLOCK if quant in MXFP4_QUANTS else FP8_BLOCK if quant == "fp8_block" else 1
    if not weight.numel():
        raise InputError(f"is empty: it has shape {list(weight.shape)}", name)
    if columns % block:
        raise InputError(f"its {columns} columns must be a multiple of {block}", name)
    if size := scale_size(quant, rows, columns):
        if quant == "fp8_token" and isinstance(scale, Tensor) and scale.dim() == 2:
            scale = scale[..., None]
        scale = require(f"{name}_scale", scale, scale_dtypes, (experts, *size), weight)
        require_contiguous(f"{name}_scale", scale)
    elif scale is not None:
        raise InputError(f"{quant} weights have no scales", f"{name}_scale")
    return PreparedWeight(*plain_operand(weight, scale, quant)[:3], quant, rows, columns)


def _unquantised(name: str, weight: object) -> str:
    dtype = getattr(weight, "dtype", torch.bfloat16)
    if dtype not in HALVES:
        reason = f"has dtype {dtype}; pass bfloat16 or float16 weights, or name their quant"
        raise InputError(reason, name)
    return "bf16" if dtype == torch.bfloat16 else "fp16"


def _laid_out(weight: PreparedWeight) -> PreparedWeight:
    is_plain = weight.data.dtype == torch.uint8
    if weight.block_scales is None or not (
        is_plain and arranges(weight.quant, chip_of(weight.data.device))
    ):
        return weight
    data, block_scales, row_scales, _ = arrange_mxfp4(weight.data, weight.block_scales)
    return weight._replace(data=data, block_scales=block_scales, row_scales=row_scales)
