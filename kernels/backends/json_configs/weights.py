"""Weights and scales as the engines' loaders leave them for their Triton kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.backends.json_configs.configs import is_grouped
from moetune.kernels.harness.problems import STATIC_ACTIVATION_SCALE, torch_dtype
from moetune.kernels.quant import Scales
from moetune.kernels.quant.common import pack_nibbles
from moetune.kernels.reference import MoeWeights
from moetune.kernels.shapes import MoeShape

# On ROCm, vLLM pads 16-bit weight rows whose length would crowd one memory channel.
CROWDED_STRIDE_BYTES = 512
ROW_PADDING_BYTES = 256
INT8_ZERO = 128


class LoadedWeights(NamedTuple):
    w1: Tensor
    w2: Tensor
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w1_zero: Tensor | None = None
    w2_zero: Tensor | None = None
    activation_scale: Tensor | None = None


def loaded_weights(
    shape: MoeShape, plain: MoeWeights, *, pads_rows: bool = False
) -> LoadedWeights:
    """A copy in the engines' layout of plain weights, which may be on the meta device."""
    return LoadedWeights(
        w1=_weight(shape, plain.w1, pads_rows),
        w2=_weight(shape, plain.w2, pads_rows),
        w1_scale=_scale(shape, plain.w1_scale),
        w2_scale=_scale(shape, plain.w2_scale),
        w1_zero=_zero_points(shape, plain.w1_scale),
        w2_zero=_zero_points(shape, plain.w2_scale),
        activation_scale=activation_scale(shape, plain.w1.device),
    )


def activation_scale(shape: MoeShape, device: torch.device) -> Tensor | None:
    is_static = "input_scale" in shape.format.extras
    return torch.full((1,), STATIC_ACTIVATION_SCALE, device=device) if is_static else None


def _weight(shape: MoeShape, weight: Tensor, pads_rows: bool) -> Tensor:
    size = weight.element_size()
    if is_grouped(shape) and not shape.format.four_bit:
        return weight.view(torch.uint8) ^ INT8_ZERO  # Flipping the sign bit adds 128.
    if pads_rows and size == 2 and weight.size(-1) * size % CROWDED_STRIDE_BYTES == 0:
        return F.pad(weight, (0, ROW_PADDING_BYTES // size))[..., : weight.size(-1)]
    return weight.clone()


def _scale(shape: MoeShape, scale: Tensor | Scales | None) -> Tensor | None:
    if scale is None:
        return None
    scale = Scales.of(scale).blocks
    if is_grouped(shape):
        return scale.to(torch_dtype(shape.dtype))
    if shape.quant == "fp8_tensor":
        return scale.flatten().clone()
    return (scale.squeeze(-1) if shape.quant == "int8_w" else scale).clone()


def _zero_points(shape: MoeShape, scale: Tensor | Scales | None) -> Tensor | None:
    if scale is None or not shape.zero_points:
        return None
    blocks, zero_points, *_ = Scales.of(scale)
    if zero_points is None:  # int8's weights are symmetric, which changes none of the work.
        return blocks.new_full(blocks.shape, INT8_ZERO, dtype=torch.uint8)
    experts, rows, groups = blocks.shape
    if zero_points.is_meta:  # torch takes a second to load its meta arithmetic.
        return zero_points.new_empty((experts, rows // 2, groups))
    return pack_nibbles(zero_points.mT).mT.contiguous()  # Two rows share a byte.
