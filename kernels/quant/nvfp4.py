"""NVFP4: E2M1 values, with an E4M3 scale for each 16 of them and an fp32 scale for the tensor."""

import torch
from torch import Tensor

from moetune.kernels.quant.common import (
    E2M1_MAX,
    SMALLEST_AMAX,
    Scales,
    pack_e2m1,
    scaled_groups,
    unpack_e2m1,
)

NVFP4_BLOCK = 16
E4M3_MAX = 448.0


def quantize_nvfp4(values: Tensor) -> tuple[Tensor, Scales]:
    """Packed values and scales. The global scale maps the largest block scale to E4M3_MAX."""
    blocks = values.float().unflatten(-1, (-1, NVFP4_BLOCK))
    wanted = blocks.abs().amax(-1) / E2M1_MAX
    global_scale = wanted.amax((-2, -1), keepdim=True).clamp(min=SMALLEST_AMAX) / E4M3_MAX
    scales = (wanted / global_scale).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    steps = (scales.float() * global_scale).unsqueeze(-1)
    scaled = torch.where(steps > 0, blocks / steps, 0).clamp(-E2M1_MAX, E2M1_MAX)
    return pack_e2m1(scaled.flatten(-2)), Scales(scales, global_scale=global_scale)


def dequantize_nvfp4(packed: Tensor, scales: Scales) -> Tensor:
    assert scales.global_scale is not None
    factors = scales.blocks.view(torch.float8_e4m3fn).float() * scales.global_scale
    return scaled_groups(unpack_e2m1(packed), factors)
