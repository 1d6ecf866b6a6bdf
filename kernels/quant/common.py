"""What the formats share: their scales, and the packing of 4-bit values, low nibble first."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

E2M1_MAX = 6.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# This floor keeps the scale of an all-zero block finite.
SMALLEST_AMAX = 1e-10


class Scales(NamedTuple):
    """A weight's scales, for the formats that have more than the one tensor of `blocks`.

    `zero_points` are asymmetric INT4's, as uint8 in the shape of `blocks`. `global_scale` is
    NVFP4's, `[..., 1, 1]` or `[..., rows, 1]`. `input_scale` is per-tensor FP8's static scale
    for the activations that the weight multiplies: one fp32 value.
    """

    blocks: Tensor
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    @classmethod
    def of(cls, scale: "Tensor | Scales") -> "Scales":
        return scale if isinstance(scale, Scales) else cls(scale)

    def of_expert(self, expert: int | Tensor) -> "Scales":
        return self.indexed(lambda part: part[expert])

    def indexed(self, index: Callable[[Tensor], Tensor]) -> "Scales":
        """The scales with `index` applied to each tensor that has an axis of experts."""
        zero_points = None if self.zero_points is None else index(self.zero_points)
        global_scale = None if self.global_scale is None else index(self.global_scale)
        return Scales(index(self.blocks), zero_points, global_scale, self.input_scale)


def scaled_groups(values: Tensor, factors: Tensor) -> Tensor:
    return (values.unflatten(-1, (factors.size(-1), -1)) * factors[..., None]).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def reinterpreted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The last axis's bytes as another dtype. Unlike `view`, it takes any strides."""
    return values.flatten().view(dtype).view(*values.shape[:-1], -1)


def pack_e2m1(values: Tensor) -> Tensor:
    magnitude = values.abs()
    # E2M1 steps by 0.5 below 2, by 1 below 4, and by 2 from there.
    above_two = torch.where(magnitude < 4, magnitude.round() + 2, (magnitude / 2).round() + 4)
    codes = torch.where(magnitude < 2, (magnitude * 2).round(), above_two).to(torch.uint8)
    return pack_nibbles(codes | (values < 0).to(torch.uint8) << 3)


def unpack_e2m1(packed: Tensor) -> Tensor:
    table = torch.tensor(E2M1_VALUES, device=packed.device)
    return torch.cat([table, -table])[unpack_nibbles(packed.view(torch.uint8)).int()]
