"""A layer's two weights: checked against each other, and laid out once for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.errors import InputError
from moetune.kernels.ops.moe.layouts import Operand, arranged_operand, plain_operand
from moetune.kernels.ops.moe.specs import FP8_QUANTS, arranges
from moetune.kernels.quant import Scales, scale_size
from moetune.kernels.runtime.tensors import FLOATS, HALVES, chip_of, require, require_contiguous
from moetune.kernels.shapes import FOUR_BIT_QUANTS, MXFP4_QUANTS, q_types_by_block, usual_block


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
    "nvfp4_w": (_MXFP4_DTYPES[0], (torch.float8_e4m3fn, torch.uint8)),
    "int4_w": ((torch.uint8,), FLOATS),
}
# The one quantisation that has each further part of Scales.
_OWNERS = {"zero_points": "int4_w", "global_scale": "nvfp4_w", "input_scale": "fp8_tensor"}

Scale = Tensor | Scales | None


class PreparedWeight(NamedTuple):
    """A weight with its scales, for `fused_moe`. Its layout may change between versions."""

    data: Tensor
    block_scales: Tensor | None
    row_scales: Tensor | None
    quant: str
    rows: int
    columns: int
    block: int = 0
    zero_points: Tensor | None = None
    input_scale: Tensor | None = None

    @classmethod
    def of(
        cls, operand: Operand, quant: str, rows: int, columns: int, block: int
    ) -> "PreparedWeight":
        return cls(*operand[:3], quant, rows, columns, block, *operand[4:])

    def operand(self, bias: Tensor | None) -> Operand:
        return Operand(*self[:3], bias, self.zero_points, self.input_scale)


def prepare(
    w1: Tensor,
    w2: Tensor,
    *,
    quant: str | None = None,
    w1_scale: Scale = None,
    w2_scale: Scale = None,
) -> tuple[Tensor | PreparedWeight, Tensor | PreparedWeight]:
    """The weights in the layout that this device's tuned kernels read. Call it once.

    Quantised weights come back with their scales inside. Only 4-bit weights on Hopper are copied;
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
    w1_scale: Scale,
    w2_scale: Scale,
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
    if first.block != second.block:
        raise InputError(
            f"has blocks of {second.block}, but w1_scale of {first.block}", "w2_scale"
        )
    if (first.input_scale is None) != (second.input_scale is None):
        raise InputError("w1_scale and w2_scale must both have an input_scale, or neither")
    return first, second


def _checked(
    name: str, weight: Tensor | PreparedWeight, quant: str | None, scale: Scale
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
    require_contiguous(
        name, require(name, weight, DTYPES[quant][0], ("experts", "rows", "columns"))
    )
    if not weight.numel():
        raise InputError(f"is empty: it has shape {list(weight.shape)}", name)
    rows, columns = weight.size(1), weight.size(2) * (2 if quant in FOUR_BIT_QUANTS else 1)
    block = _block_of(scale, quant, columns)
    if columns % (block or 1):
        raise InputError(f"its {columns} columns must be a multiple of {block}", name)
    if size := scale_size(quant, rows, columns, block):
        scale = _checked_scales(f"{name}_scale", scale, quant, size, weight)
    elif scale is not None:
        raise InputError(f"{quant} weights have no scales", f"{name}_scale")
    return PreparedWeight.of(plain_operand(weight, scale, quant), quant, rows, columns, block)


def _block_of(scale: Scale, quant: str, columns: int) -> int:
    """The block that the scales' shape implies, or else the quantisation's usual one."""
    blocks = scale.blocks if isinstance(scale, Scales) else scale
    if isinstance(blocks, Tensor) and blocks.dim() == 3:
        for block in q_types_by_block(quant):
            if block * blocks.shape[2] == columns:
                return block
    return usual_block(quant)


def _checked_scales(
    name: str, scale: Scale, quant: str, size: tuple[int, int], weight: Tensor
) -> Scales:
    experts, rows, _ = weight.shape
    scales = scale if isinstance(scale, Scales) else Scales(scale)  # type: ignore[arg-type]
    for part, owner in _OWNERS.items():
        if getattr(scales, part) is not None and quant != owner:
            raise InputError(f"only {owner} has {part}, and this is {quant}", name)

    def checked(part: str, tensor: object, dtypes: tuple[torch.dtype, ...], *size: int) -> Tensor:
        # Checkpoints leave out the axes of length 1.
        while isinstance(tensor, Tensor) and tensor.dim() < len(size) and size[-1] == 1:
            tensor = tensor[..., None]
        return require_contiguous(name + part, require(name + part, tensor, dtypes, size, weight))

    blocks, zero_points, global_scale, input_scale = scales
    blocks = checked("", blocks, DTYPES[quant][1], experts, *size)
    if zero_points is not None:
        zero_points = checked(".zero_points", zero_points, (torch.uint8,), experts, *size)
    if quant == "nvfp4_w":
        height = rows if isinstance(global_scale, Tensor) and global_scale.numel() > experts else 1
        global_scale = checked(".global_scale", global_scale, (torch.float32,), experts, height, 1)
    if input_scale is not None:
        input_scale = checked(".input_scale", input_scale, (torch.float32,), 1)
    return Scales(blocks, zero_points, global_scale, input_scale)


def _unquantised(name: str, weight: object) -> str:
    dtype = getattr(weight, "dtype", torch.bfloat16)
    if dtype not in HALVES:
        reason = f"has dtype {dtype}; pass bfloat16 or float16 weights, or name their quant"
        raise InputError(reason, name)
    return "bf16" if dtype == torch.bfloat16 else "fp16"


def _laid_out(weight: PreparedWeight) -> PreparedWeight:
    operand, quant = weight.operand(None), weight.quant
    if operand.arranged or not arranges(quant, chip_of(weight.data.device)):
        return weight
    sizes = weight.rows, weight.columns, weight.block
    return PreparedWeight.of(arranged_operand(operand, quant), quant, *sizes)
