"""Reads 4-bit weights into the plain layout, from the parameters that an engine loaded them into.

Each toolkit packs and names them in its own way. `prefix` is `w13` or `w2`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from moetune.kernels.quant import Scales
from moetune.kernels.quant.common import pack_nibbles, reinterpreted, unpack_nibbles

# Where each of eight neighbouring rows lies among the nibbles of one of AWQ's words.
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Loaded(NamedTuple):
    """A plain weight, and the names of the parameters that held its values and its scales."""

    packed: Tensor
    scales: Scales
    weight_name: str = "weight"
    scale_name: str = "weight_scale"


def mxfp4(layer: nn.Module, prefix: str) -> Loaded:
    weight, scale = _parameters(layer, prefix, "weight", "weight_scale")
    return Loaded(weight, Scales(scale))


def packed_mxfp4(layer: nn.Module, prefix: str) -> Loaded:
    weight, scale = _parameters(layer, prefix, "weight_packed", "weight_scale")
    return Loaded(weight, Scales(scale), "weight_packed")


def modelopt_nvfp4(layer: nn.Module, prefix: str) -> Loaded:
    weight, scale, factor = _parameters(layer, prefix, "weight", "weight_scale", "weight_scale_2")
    return Loaded(weight, Scales(scale, global_scale=_by_row(factor, weight)))


def compressed_tensors_nvfp4(layer: nn.Module, prefix: str) -> Loaded:
    names = "weight_packed", "weight_scale", "weight_global_scale"
    weight, scale, divisor = _parameters(layer, prefix, *names)
    return Loaded(weight, Scales(scale, global_scale=_by_row(1 / divisor, weight)), names[0])


def compressed_tensors_int4(layer: nn.Module, prefix: str) -> Loaded:
    """Reads int4 whose values are packed along K, as ours are, and zero points along the rows."""
    weight, scale = _parameters(layer, prefix, "weight_packed", "weight_scale")
    words = getattr(layer, f"{prefix}_weight_zero_point", None)
    zero_points = None if words is None else _nibbles(words.data.mT).mT.contiguous()
    return Loaded(weight.view(torch.uint8), Scales(scale, zero_points), "weight_packed")


def gptq(layer: nn.Module, prefix: str) -> Loaded:
    """Reads symmetric GPTQ, whose layout is the transpose of ours."""
    weight, scale = (
        each.mT.contiguous() for each in _parameters(layer, prefix, "qweight", "scales")
    )
    return Loaded(weight.view(torch.uint8), Scales(scale), "qweight", "scales")


def awq(layer: nn.Module, prefix: str) -> Loaded:
    """Reads AWQ: the transpose of ours, with values and zero points both packed along the rows."""
    weight, scale, zeros = _parameters(layer, prefix, "qweight", "scales", "qzeros")
    # An expert at a time, since unpacking takes several times the weights' memory.
    packed = torch.stack([pack_nibbles(_awq_rows(expert)) for expert in weight])
    scales = Scales(scale.mT.contiguous(), _awq_rows(zeros).contiguous())
    return Loaded(packed.contiguous(), scales, "qweight", "scales")


def deinterleave(layer: nn.Module) -> None:
    """Reorders alternating gate and up rows, in place, so that all gate rows come first."""
    for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
        if (rows := getattr(layer, name, None)) is not None:
            rows.data.copy_(torch.cat([rows[:, 0::2], rows[:, 1::2]], 1))


def _parameters(layer: nn.Module, prefix: str, *names: str) -> list[Tensor]:
    return [getattr(layer, f"{prefix}_{name}").data for name in names]


def _by_row(factors: Tensor, weight: Tensor) -> Tensor:
    """A global scale for each row, from one for the gate and one for the up projection."""
    factors = factors.reshape(len(weight), -1, 1)
    return factors.repeat_interleave(weight.size(1) // factors.size(1), 1)


def _nibbles(words: Tensor) -> Tensor:
    return unpack_nibbles(reinterpreted(words, torch.uint8))


def _awq_rows(words: Tensor) -> Tensor:
    return _nibbles(words).unflatten(-1, (-1, 8))[..., AWQ_NIBBLES].flatten(-2).mT
