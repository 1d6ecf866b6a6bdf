"""The quantised formats in plain torch, a module for each. The kernels are tested against these.

Here `quant` names a WeightFormat, and `block` is a shape's `quant_block`, or None for the usual.
"""

import torch
from torch import Tensor

from moetune.kernels.quant import integers, mx, nvfp4, w8a8
from moetune.kernels.quant.common import Scales, scaled_groups
from moetune.kernels.specs import FORMATS, WeightFormat


def quantize_weight(
    weight: Tensor,
    quant: str,
    dtype: torch.dtype,
    block: int | None = None,
    *,
    zero_points: bool = False,
) -> tuple[Tensor, Tensor | Scales | None]:
    """A weight `[..., rows, K]` in the plain layout of `quant`, and its scales.

    Scales are `[..., rows, K/32]` for MX and INT4, `[..., rows/128, K/128]` for block FP8,
    `[..., rows, 1]` per token and `[..., 1, 1]` per tensor. NVFP4, and INT4 with `zero_points`,
    have Scales. `block` replaces the format's usual 32 or 128.
    """
    format = FORMATS[quant]
    if format.unquantised:
        return weight.to(dtype), None
    if format.microscaled:
        return mx.quantize_mxfp4(weight) if format.four_bit else mx.quantize_mxfp8(weight, dtype)
    if format.weights == "fp4":
        return nvfp4.quantize_nvfp4(weight)
    tile = _scale_tile(format, weight.size(-2), weight.size(-1), block)
    if format.quantises_activations:
        return w8a8.quantize_blocks(weight, tile, dtype)
    if not format.four_bit:
        return integers.quantize_integers(weight, tile[1], bits=8)
    if zero_points:
        return integers.quantize_asymmetric_int4(weight, tile[1])
    return integers.quantize_symmetric_int4(weight, tile[1])


def dequantize_weight(
    weight: Tensor, scales: Tensor | Scales | None, quant: str, block: int | None = None
) -> Tensor:
    if scales is None:
        return weight.float()
    format, scales = FORMATS[quant], Scales.of(scales)
    if format.microscaled:
        dequantize = mx.dequantize_mxfp4 if format.four_bit else mx.dequantize_mxfp8
        return dequantize(weight, scales.blocks)
    if format.weights == "fp4":
        return nvfp4.dequantize_nvfp4(weight, scales)
    if format.weights == "int4":
        return integers.dequantize_int4(weight, scales)
    if format.scaling == "tile":
        side = block or format.usual_block
        return w8a8.dequantize_blocks(weight, scales.blocks, (side, side))
    return scaled_groups(weight.float(), scales.blocks)


def round_activations(
    values: Tensor,
    quant: str,
    fp8: torch.dtype = torch.float8_e4m3fn,
    block: int | None = None,
    input_scale: Tensor | float | None = None,
) -> Tensor:
    """Rows of activations as a GEMM of `quant` sees them, back in fp32.

    Per-tensor FP8 with an `input_scale` clips the values that the scale does not span.
    """
    format = FORMATS[quant]
    if not format.quantises_activations:
        return values.float()
    if format.activations == "fp4":
        return mx.dequantize_mxfp4(*mx.quantize_mxfp4(values))
    if format.microscaled:
        return mx.dequantize_mxfp8(*mx.quantize_mxfp8(values, fp8))
    if "input_scale" in format.extras and input_scale is not None:
        largest = torch.finfo(fp8).max
        scaled = (values.float() / input_scale).clamp(-largest, largest)
        return scaled.to(fp8).float() * input_scale
    height, width = _scale_tile(format, values.size(-2), values.size(-1), block)
    tile = 1 if format.scaling == "tile" else height, width
    dtype = fp8 if format.fp8 else torch.int8
    return w8a8.dequantize_blocks(*w8a8.quantize_blocks(values, tile, dtype), tile)


def scale_size(
    quant: str, rows: int, columns: int, block: int | None = None
) -> tuple[int, int] | None:
    """The size of one expert's scales, if its weight has any."""
    if FORMATS[quant].unquantised:
        return None
    height, width = _scale_tile(FORMATS[quant], rows, columns, block)
    return -(-rows // height), -(-columns // width)


def _scale_tile(
    format: WeightFormat, rows: int, columns: int, block: int | None
) -> tuple[int, int]:
    """The numbers of rows and columns that share a scale."""
    block = format.usual_block if block is None else block
    if format.scaling == "tile":
        return block, block
    return rows if format.scaling == "tensor" else 1, block or columns
