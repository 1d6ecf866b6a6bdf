"""MXFP4 and MXFP8: E2M1 or E4M3 values, with an E8M0 scale for each 32 along the last axis."""

import torch
from torch import Tensor

from moetune.kernels.quant.common import E2M1_MAX, pack_e2m1, scaled_groups, unpack_e2m1
from moetune.kernels.quant.w8a8 import dequantize_blocks

MX_BLOCK = 32
E8M0_BIAS = 127


def quantize_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Packed values and scales, as uint8. The scale is 2^ceil(log2(amax / 6)); ties go to even."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    scales = _e8m0_scales(blocks, E2M1_MAX)
    return pack_e2m1((blocks / e8m0_to_float(scales)).flatten(-2)), scales.squeeze(-1)


def dequantize_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    return scaled_groups(unpack_e2m1(packed), e8m0_to_float(scales.view(torch.uint8)))


def quantize_mxfp8(values: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    """FP8 values, and uint8 scales: the least power of two under which a block does not clip."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    scales = _e8m0_scales(blocks, torch.finfo(fp8).max)
    return (blocks / e8m0_to_float(scales)).to(fp8).flatten(-2), scales.squeeze(-1)


def dequantize_mxfp8(values: Tensor, scales: Tensor) -> Tensor:
    return dequantize_blocks(values, e8m0_to_float(scales.view(torch.uint8)), (1, MX_BLOCK))


def _e8m0_scales(blocks: Tensor, largest: float) -> Tensor:
    # This works on the bits, since log2 can round across an integer.
    amax = blocks.abs().amax(-1, keepdim=True).view(torch.int32)
    top = torch.tensor(largest).view(torch.int32).item()
    exponent = ((amax - top + 0x7FFFFF) >> 23) + E8M0_BIAS
    return exponent.clamp(1, 254).to(torch.uint8)


def e8m0_to_float(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32)
