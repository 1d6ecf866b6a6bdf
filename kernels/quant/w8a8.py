"""FP8 or INT8 weights and activations, with an fp32 scale for each tile, row or tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.quant.common import SMALLEST_AMAX

FP8_BLOCK = 128


def quantize_blocks(
    values: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """FP8 or INT8 values, with a scale for each `block` of the last two axes."""
    (rows, columns), (height, width) = values.shape[-2:], block
    padded = F.pad(values.float(), (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scales = tiles.abs().amax((-3, -1), keepdim=True).clamp(min=SMALLEST_AMAX) / largest
    scaled = (tiles / scales).clamp(-largest, largest).view_as(padded)[..., :rows, :columns]
    scaled = scaled if dtype.is_floating_point else scaled.round()
    return scaled.to(dtype).contiguous(), scales.squeeze(-1).squeeze(-2)


def dequantize_blocks(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = values.shape[-2:]
    factors = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float() * factors[..., :rows, :columns]
