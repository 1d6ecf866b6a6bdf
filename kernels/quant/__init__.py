"""The quantised formats in plain torch, which the kernels are held to.

MXFP4 is E2M1 values, two to a byte with the low nibble first, and one E8M0 scale for each
32 values along the last axis. NVFP4 has an E4M3 scale for each 16 such values, and an fp32
scale for the tensor. MXFP8 is E4M3 values with MXFP4's scales. INT4 is packed as MXFP4 is, each
nibble holding its value plus a zero point, which is 8 unless given. The others have an fp32
scale for each block.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.shapes import MXFP4_QUANTS, usual_block

MX_BLOCK = 32
NVFP4_BLOCK = 16
FP8_BLOCK = 128
E2M1_MAX = 6.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0
E8M0_BIAS = 127
INT4_ZERO = 8
# Keeps the scale of an all-zero block finite.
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
        blocks, zero_points, global_scale, input_scale = self
        rest = (None if each is None else each[expert] for each in (zero_points, global_scale))
        return Scales(blocks[expert], next(rest), next(rest), input_scale)


def quantize_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Packed values and scales, as uint8. The scale is 2^ceil(log2(amax / 6)); ties go to even."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    scales = _e8m0_scales(blocks, E2M1_MAX)
    return _pack_e2m1((blocks / e8m0_to_float(scales)).flatten(-2)), scales.squeeze(-1)


def dequantize_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    return _scaled_groups(_unpack_e2m1(packed), e8m0_to_float(scales.view(torch.uint8)))


def quantize_nvfp4(values: Tensor) -> tuple[Tensor, Scales]:
    """Packed values, and scales under which each matrix's largest block scale is E4M3's."""
    blocks = values.float().unflatten(-1, (-1, NVFP4_BLOCK))
    wanted = blocks.abs().amax(-1) / E2M1_MAX
    global_scale = wanted.amax((-2, -1), keepdim=True).clamp(min=SMALLEST_AMAX) / E4M3_MAX
    scales = (wanted / global_scale).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    steps = (scales.float() * global_scale).unsqueeze(-1)
    scaled = torch.where(steps > 0, blocks / steps, 0).clamp(-E2M1_MAX, E2M1_MAX)
    return _pack_e2m1(scaled.flatten(-2)), Scales(scales, global_scale=global_scale)


def quantize_mxfp8(values: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    """FP8 values, and uint8 scales: the least power of two under which a block does not clip."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    scales = _e8m0_scales(blocks, torch.finfo(fp8).max)
    return (blocks / e8m0_to_float(scales)).to(fp8).flatten(-2), scales.squeeze(-1)


def dequantize_mxfp8(values: Tensor, scales: Tensor) -> Tensor:
    return dequantize_blocks(values, e8m0_to_float(scales.view(torch.uint8)), (1, MX_BLOCK))


def quantize_integers(values: Tensor, group: int, bits: int) -> tuple[Tensor, Tensor]:
    """Symmetric integers as int8, with a scale for each `group` values along the last axis.

    Engines hold these scales in 16 bits, so each is a value that bf16 holds exactly.
    """
    groups, largest = values.float().unflatten(-1, (-1, group)), 2 ** (bits - 1) - 1
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_AMAX)
    scales = (amax / largest).bfloat16().float()
    integers = (groups / scales).round().clamp(-largest, largest)
    return integers.to(torch.int8).flatten(-2), scales.squeeze(-1)


def quantize_asymmetric_int4(values: Tensor, group: int) -> tuple[Tensor, Scales]:
    """Packed values, with a scale and a zero point that span each group's range."""
    groups = values.float().unflatten(-1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low).clamp(min=SMALLEST_AMAX) / 15).bfloat16().float()
    zero_points = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zero_points[..., None]).clamp(0, 15)
    return pack_nibbles(codes.flatten(-2).byte()), Scales(scales, zero_points.byte())


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def reinterpreted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The last axis's bytes as another dtype. Unlike `view`, it takes any strides."""
    return values.flatten().view(dtype).view(*values.shape[:-1], -1)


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
    have Scales. Here and below, `block` is a shape's `quant_block`, which replaces the usual one.
    """
    if quant == "nvfp4_w":
        return quantize_nvfp4(weight)
    if quant in MXFP4_QUANTS:
        return quantize_mxfp4(weight)
    if quant in ("bf16", "fp16"):
        return weight.to(dtype), None
    if quant == "mxfp8":
        return quantize_mxfp8(weight, dtype)
    tile = _weight_block(quant, weight.size(-2), weight.size(-1), block)
    if quant == "int8_w":
        return quantize_integers(weight, tile[1], bits=8)
    if quant == "int4_w" and zero_points:
        return quantize_asymmetric_int4(weight, tile[1])
    if quant == "int4_w":
        integers, scales = quantize_integers(weight, tile[1], bits=4)
        return pack_nibbles((integers + INT4_ZERO).to(torch.uint8)), scales
    return quantize_blocks(weight, tile, dtype)


def scale_size(
    quant: str, rows: int, columns: int, block: int | None = None
) -> tuple[int, int] | None:
    """The size of one expert's scales, if its weight has any."""
    if quant in ("bf16", "fp16"):
        return None
    height, width = _weight_block(quant, rows, columns, block)
    return -(-rows // height), -(-columns // width)


def dequantize_weight(
    weight: Tensor, scales: Tensor | Scales | None, quant: str, block: int | None = None
) -> Tensor:
    if scales is None:
        return weight.float()
    blocks, zero_points, global_scale, _ = Scales.of(scales)
    if quant in MXFP4_QUANTS:
        return dequantize_mxfp4(weight, blocks)
    if quant == "mxfp8":
        return dequantize_mxfp8(weight, blocks)
    if quant == "fp8_block":
        return dequantize_blocks(weight, blocks, (block or FP8_BLOCK, block or FP8_BLOCK))
    if quant == "nvfp4_w":
        assert global_scale is not None
        factors = blocks.view(torch.float8_e4m3fn).float() * global_scale
        return _scaled_groups(_unpack_e2m1(weight), factors)
    if quant == "int4_w":
        codes = unpack_nibbles(weight.view(torch.uint8)).unflatten(-1, (blocks.size(-1), -1))
        zero = INT4_ZERO if zero_points is None else zero_points[..., None]
        weight = (codes.float() - zero).flatten(-2)
    return _scaled_groups(weight.float(), blocks)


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
    if quant == "mxfp4":
        return dequantize_mxfp4(*quantize_mxfp4(values))
    if quant in ("mxfp4_a8", "mxfp8"):
        return dequantize_mxfp8(*quantize_mxfp8(values, fp8))
    if not quantises_activations(quant):
        return values.float()
    if quant == "fp8_tensor" and input_scale is not None:
        largest = torch.finfo(fp8).max
        scaled = (values.float() / input_scale).clamp(-largest, largest)
        return scaled.to(fp8).float() * input_scale
    height, width = _weight_block(quant, values.size(-2), values.size(-1), block)
    tile = 1 if quant == "fp8_block" else height, width
    dtype = torch.int8 if quant.startswith("int8") else fp8
    return dequantize_blocks(*quantize_blocks(values, tile, dtype), tile)


def quantises_activations(quant: str) -> bool:
    return quant not in ("bf16", "fp16") and not quant.endswith("_w")


def _weight_block(
    quant: str, rows: int, columns: int, block: int | None = None
) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if block is None:
        block = usual_block(quant)
    if quant == "fp8_block":
        return block, block
    return rows if quant.endswith("_tensor") else 1, block or columns


def _scaled_groups(values: Tensor, factors: Tensor) -> Tensor:
    return (values.unflatten(-1, (factors.size(-1), -1)) * factors[..., None]).flatten(-2)


def _pack_e2m1(values: Tensor) -> Tensor:
    magnitude = values.abs()
    # E2M1 steps by 0.5 below 2, by 1 below 4, and by 2 from there.
    above_two = torch.where(magnitude < 4, magnitude.round() + 2, (magnitude / 2).round() + 4)
    codes = torch.where(magnitude < 2, (magnitude * 2).round(), above_two).to(torch.uint8)
    return pack_nibbles(codes | (values < 0).to(torch.uint8) << 3)


def _unpack_e2m1(packed: Tensor) -> Tensor:
    table = torch.tensor(E2M1_VALUES, device=packed.device)
    return torch.cat([table, -table])[unpack_nibbles(packed.view(torch.uint8)).int()]


def _e8m0_scales(blocks: Tensor, largest: float) -> Tensor:
    # On the bits, since log2 can round across an integer.
    amax = blocks.abs().amax(-1, keepdim=True).view(torch.int32)
    top = torch.tensor(largest).view(torch.int32).item()
    exponent = ((amax - top + 0x7FFFFF) >> 23) + E8M0_BIAS
    return exponent.clamp(1, 254).to(torch.uint8)


def e8m0_to_float(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32)
