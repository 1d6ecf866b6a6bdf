"""A layer's two weights: checked against each other, and laid out once for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.errors import InputError
from moetune.kernels.ops.moe.layouts import Operand, plain_operand, prepacked_operand
from moetune.kernels.ops.moe.specs import prepacks
from moetune.kernels.quant import Scales, scale_size
from moetune.kernels.runtime.tensors import FLOATS, chip_of, require, require_contiguous
from moetune.kernels.shapes import counted, require_choice
from moetune.kernels.specs import KERNEL_FORMATS, WeightFormat


def _known(*names: str) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names if hasattr(torch, name))


_UNQUANTISED = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# The dtypes that may hold each type of weight, and each type of scale.
_DTYPES = {
    **{name: (dtype,) for dtype, name in _UNQUANTISED.items()},
    "fp8": _known("float8_e4m3fn", "float8_e4m3fnuz"),
    "fp4": _known("uint8", "float4_e2m1fn_x2"),
    "int4": (torch.uint8,),
    "fp32": (torch.float32,),
    "e8m0": _known("uint8", "float8_e8m0fnu"),
    "e4m3": (torch.float8_e4m3fn, torch.uint8),
}
_MXFP4 = [name for name, format in KERNEL_FORMATS.items() if format.mxfp4]

Scale = Tensor | Scales | None


class PreparedWeight(NamedTuple):
    """A weight with its scales, for `fused_moe`. Its layout may change between versions."""

    operand: Operand
    quant: str
    rows: int
    columns: int
    block: int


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
    if KERNEL_FORMATS[first.quant].unquantised:
        return first.operand.data, second.operand.data
    return _laid_out(first), _laid_out(second)


def checked_weights(
    w1: Tensor | PreparedWeight,
    w2: Tensor | PreparedWeight,
    quant: str | None,
    w1_scale: Scale,
    w2_scale: Scale,
) -> tuple[PreparedWeight, PreparedWeight]:
    """Both weights, checked against each other. Plain ones are wrapped, and not copied."""
    first, second = _checked("w1", w1, quant, w1_scale), _checked("w2", w2, quant, w2_scale)
    data, other = first.operand.data, second.operand.data
    require("w2", other, (data.dtype,), (data.shape[0], *other.shape[1:]), data)
    # torch.compile misjudges `in` where some sizes are symbols and others are numbers.
    fits = first.rows == second.columns or first.rows == 2 * second.columns
    if second.rows != first.columns or not fits:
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
    if (first.operand.input_scale is None) != (second.operand.input_scale is None):
        raise InputError("w1_scale and w2_scale must both have an input_scale, or neither")
    return first, second


def _checked(
    name: str, weight: Tensor | PreparedWeight, quant: str | None, scale: Scale
) -> PreparedWeight:
    if isinstance(weight, PreparedWeight):
        if quant is None or quant == weight.quant:
            return weight
        # The kinds of MXFP4 differ only in their activations.
        if quant in _MXFP4 and weight.quant in _MXFP4:
            return weight._replace(quant=quant)
        raise InputError(f"was prepared as {weight.quant}, not as {quant}", name)
    quant = quant or _unquantised(name, weight)
    format = KERNEL_FORMATS[require_choice("quant", quant, KERNEL_FORMATS)]
    dtypes = _DTYPES[quant if format.unquantised else str(format.weights)]
    require_contiguous(name, require(name, weight, dtypes, ("experts", "rows", "columns")))
    if not weight.numel():
        raise InputError(f"is empty: it has shape {list(weight.shape)}", name)
    rows, columns = weight.size(1), weight.size(2) * (2 if format.four_bit else 1)
    block = _block_of(scale, format, columns)
    if columns % (block or 1):
        raise InputError(f"its {counted(columns, 'column')} must be a multiple of {block}", name)
    if size := scale_size(quant, rows, columns, block):
        scale = _checked_scales(f"{name}_scale", scale, format, size, weight)
    elif scale is not None:
        raise InputError(f"{quant} weights have no scales", f"{name}_scale")
    return PreparedWeight(plain_operand(weight, scale, quant), quant, rows, columns, block)


def _block_of(scale: Scale, format: WeightFormat, columns: int) -> int:
    """The block that the scales' shape implies, or else the quantisation's usual one."""
    blocks = scale.blocks if isinstance(scale, Scales) else scale
    if isinstance(blocks, Tensor) and blocks.dim() == 3:
        for block in format.blocks:
            if block * blocks.shape[2] == columns:
                return block
    return format.usual_block


def _checked_scales(
    name: str, scale: Scale, format: WeightFormat, size: tuple[int, int], weight: Tensor
) -> Scales:
    experts, rows, _ = weight.shape
    scales = Scales.of(scale)  # type: ignore[arg-type]
    for part in Scales._fields[1:]:
        if getattr(scales, part) is not None and part not in format.extras:
            owners = ", ".join(
                each.name for each in KERNEL_FORMATS.values() if part in each.extras
            )
            raise InputError(f"only {owners} has {part}, and this is {format.name}", name)

    def checked(part: str, tensor: object, dtypes: tuple[torch.dtype, ...], *size: int) -> Tensor:
        # Checkpoints leave out the axes of length 1.
        while isinstance(tensor, Tensor) and tensor.dim() < len(size) and size[-1] == 1:
            tensor = tensor[..., None]
        return require_contiguous(name + part, require(name + part, tensor, dtypes, size, weight))

    blocks, zero_points, global_scale, input_scale = scales
    # Checkpoints hold the scales of integer weights in 16 bits.
    dtypes = FLOATS if format.integer_weights_only else _DTYPES[format.scale_dtype]
    blocks = checked("", blocks, dtypes, experts, *size)
    if zero_points is not None:
        zero_points = checked(".zero_points", zero_points, (torch.uint8,), experts, *size)
    if "global_scale" in format.extras:
        height = rows if isinstance(global_scale, Tensor) and global_scale.numel() > experts else 1
        global_scale = checked(".global_scale", global_scale, (torch.float32,), experts, height, 1)
    if input_scale is not None:
        input_scale = checked(".input_scale", input_scale, (torch.float32,), 1)
    return Scales(blocks, zero_points, global_scale, input_scale)


def _unquantised(name: str, weight: object) -> str:
    dtype = getattr(weight, "dtype", torch.bfloat16)
    if dtype not in _UNQUANTISED:
        reason = f"has dtype {dtype}; pass bfloat16 or float16 weights, or name their quant"
        raise InputError(reason, name)
    return _UNQUANTISED[dtype]


def _laid_out(weight: PreparedWeight) -> PreparedWeight:
    operand, quant = weight.operand, weight.quant
    if operand.prepacked or not prepacks(quant, chip_of(operand.data.device)):
        return weight
    return weight._replace(operand=prepacked_operand(operand, quant))
