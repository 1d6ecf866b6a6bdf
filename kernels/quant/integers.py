"""INT4 and INT8 weights, with a scale for each group. A nibble is its value plus a zero point."""

import torch
from torch import Tensor

from moetune.kernels.quant.common import (
    SMALLEST_AMAX,
    Scales,
    pack_nibbles,
    scaled_groups,
    unpack_nibbles,
)

# The zero point of symmetric INT4.
INT4_ZERO = 8


def quantize_integers(values: Tensor, group: int, bits: int) -> tuple[Tensor, Tensor]:
    """Symmetric integers as int8, with a scale for each `group` values along the last axis.

    Engines hold these scales in 16 bits, so each is a value that bf16 holds exactly.
    """
    groups, largest = values.float().unflatten(-1, (-1, group)), 2 ** (bits - 1) - 1
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_AMAX)
    scales = (amax / largest).bfloat16().float()
    integers = (groups / scales).round().clamp(-largest, largest)
    return integers.to(torch.int8).flatten(-2), scales.squeeze(-1)


def quantize_symmetric_int4(values: Tensor, group: int) -> tuple[Tensor, Tensor]:
    integers, scales = quantize_integers(values, group, bits=4)
    return pack_nibbles((integers + INT4_ZERO).to(torch.uint8)), scales


def quantize_asymmetric_int4(values: Tensor, group: int) -> tuple[Tensor, Scales]:
    """Packed values, with a scale and a zero point that span each group's range."""
    groups = values.float().unflatten(-1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low).clamp(min=SMALLEST_AMAX) / 15).bfloat16().float()
    zero_points = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zero_points[..., None]).clamp(0, 15)
    return pack_nibbles(codes.flatten(-2).byte()), Scales(scales, zero_points.byte())


def dequantize_int4(packed: Tensor, scales: Scales) -> Tensor:
    codes = unpack_nibbles(packed.view(torch.uint8)).unflatten(-1, (scales.blocks.size(-1), -1))
    zero = INT4_ZERO if scales.zero_points is None else scales.zero_points[..., None]
    return scaled_groups((codes.float() - zero).flatten(-2), scales.blocks)
