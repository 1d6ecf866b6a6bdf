"""Weights as the kernels read them, and the one layout that differs from the plain one.

Prepacked 4-bit weights feed Hopper's tensor cores from registers. K is padded to chunks of 128.

`data` is int32 `[E, K/128, rows, 16]`. Word `4q + w` holds the columns `32w + 8j + 2q + p`,
which are the ones that lane `q` of a quad hands to the tensor core, in one 16-byte load.
Half `p` of a word has the four values `j`. INT4 has value `j` in nibble `j`. E2M1 values are
placed so that few steps turn each into a bf16, which is then 2^126 too small:

    bit    15 14 13 12 | 11 10  9 |  8  7  6 |  5  4  3 |  2  1  0
           s0 s3 s2 s1 |  value 3 |  value 0 |  value 1 |  value 2

`block_scales` is `[E, K/128, words, rows]` of 32-bit words, since Triton pipelines no narrower
load. E2M1's scales are 2^126 too large, so that one multiply both applies them and mends the
value. To make room for that, a factor is divided out and kept in `row_scales`.

- MXFP4 has one word, with byte `w` for word `w`. The factor is the row's largest scale.
- NVFP4 has a word for `j` below 2 and one for the rest. Its bytes are unsigned E5M3, in which
  no E4M3 value is subnormal. The factor is the tensor's scale, times a power of two.
- INT4's words are pairs of 16-bit floats, on a last axis: a group's scale, and its zero point
  plus the power of two at which that float steps by one. Symmetric groups of 32 or 64 have two
  groups' scales in a word instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import CHUNK, prepacks
from moetune.kernels.quant import Scales
from moetune.kernels.quant.common import reinterpreted, unpack_nibbles
from moetune.kernels.quant.integers import INT4_ZERO
from moetune.kernels.quant.mx import e8m0_to_float
from moetune.kernels.specs import FORMATS, WeightFormat

SIGN_BITS = (15, 12, 13, 14)
MAGNITUDE_BITS = (6, 3, 0, 9)
# The bf16 exponent field of 2^126.
ROW_MAX_EXPONENT = 253
# As E5M2, a weight keeps a scale of down to 2^-27 of its row's largest, and is 2^13 too large.
E5M2_SCALE_RANGE, E5M2_GAIN = 27, 2.0**13
# An E5M3 scale is a bf16's bits 4 to 11, under these. E4M3's largest is 2^8 and more.
E5M3_HIGH_BITS = 0x7000
NVFP4_ROW_FACTOR = 2.0**7
# The bytes of weights to prepack at a time. That takes ten times as much memory.
PREPACKED_AT_ONCE = 2**24


class Operand(NamedTuple):
    """One weight's tensors. What its quantisation does not use is None."""

    data: Tensor
    block_scales: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None
    zero_points: Tensor | None = None
    input_scale: Tensor | None = None

    @property
    def prepacked(self) -> bool:
        return self.data.dtype == torch.int32


def plain_operand(weight: Tensor, scale: Tensor | Scales | None, quant: str) -> Operand:
    if scale is None:
        return Operand(weight)
    blocks, zero_points, global_scale, input_scale = Scales.of(scale)
    weights = FORMATS[quant]
    if weights.fp8_scaling == "tile":
        return Operand(weight, blocks)
    if weights.fp8:
        return Operand(weight, row_scales=_by_row(blocks, weight), input_scale=input_scale)
    if weights.weights == "int4":
        return Operand(weight, blocks, zero_points=zero_points)
    row_scales = None if global_scale is None else _by_row(global_scale, weight)
    return Operand(weight.view(torch.uint8), blocks.view(torch.uint8), row_scales)


def prepared_operand(
    weight: Tensor, scale: Tensor | Scales | None, quant: str, chip: Chip
) -> Operand:
    """The layout that every tuned kernel of this chip and quantisation reads."""
    plain = plain_operand(weight, scale, quant)
    return prepacked_operand(plain, quant) if prepacks(quant, chip) else plain


def prepacked_operand(plain: Operand, quant: str) -> Operand:
    """A copy of plain 4-bit weights in the prepacked layout."""
    packed, scales, weights = plain.data, plain.block_scales, FORMATS[quant]
    assert scales is not None
    block = 2 * packed.size(2) // scales.size(2)
    if packed.is_meta:  # For compiling only. Torch takes a second to load its meta arithmetic.
        return _prepacked_outline(plain, weights, block)
    if weights.weights == "int4":
        words = _int4_scale_words(scales, plain.zero_points, block)
        return Operand(_prepacked_values(packed, _place_int4), words, bias=plain.bias)
    if weights.mxfp4:
        largest = scales.amax(-1, keepdim=True).clamp(min=1)
        codes = (scales.short() - largest + ROW_MAX_EXPONENT).clamp(min=0)
        row_scales = e8m0_to_float(largest)
    else:
        assert plain.row_scales is not None
        codes, row_scales = _e5m3(scales), plain.row_scales * NVFP4_ROW_FACTOR
    by_word = _by_chunk(codes.to(torch.uint8), block).unflatten(3, (4, -1)).movedim(4, 2)
    words = reinterpreted(by_word, torch.int32).squeeze(4)
    return Operand(_prepacked_values(packed, _place_e2m1), words, row_scales, plain.bias)


def _by_row(scale: Tensor, weight: Tensor) -> Tensor:
    return scale if scale.shape[1] == weight.shape[1] else scale.repeat(1, weight.shape[1], 1)


def _by_chunk(scales: Tensor, block: int) -> Tensor:
    """`[E, rows, blocks]` as `[E, chunks, rows, a chunk's blocks]`, padded with zeros."""
    count = CHUNK // block
    return F.pad(scales, (0, -scales.size(2) % count)).unflatten(2, (-1, count)).transpose(1, 2)


def _e5m3(scales: Tensor) -> Tensor:
    """E4M3 scales as E5M3 codes. A scale of zero becomes 2^-22, 2^13 below E4M3's least."""
    values = (scales & 0x7F).view(torch.float8_e4m3fn).float() * (2.0**126 / NVFP4_ROW_FACTOR)
    return (values.bfloat16().view(torch.int16) - E5M3_HIGH_BITS).clamp(min=0) >> 4


def _int4_scale_words(scales: Tensor, zero_points: Tensor | None, group: int) -> Tensor:
    halves = scales if scales.element_size() == 2 else scales.bfloat16()
    if zero_points is None and group < CHUNK:
        pairs = _by_chunk(halves, group).unflatten(3, (-1, 2))
    else:
        zeros = torch.full_like(halves, INT4_ZERO) if zero_points is None else zero_points
        zeros = zeros.to(halves.dtype) + 1 / torch.finfo(halves.dtype).eps
        pairs = torch.stack([_by_chunk(each, group) for each in (halves, zeros)], 4)
    return pairs.transpose(2, 3).contiguous()


def _prepacked_values(packed: Tensor, place: Callable[[Tensor, int], Tensor]) -> Tensor:
    experts, rows, half_k = packed.shape
    data = packed.new_empty((experts, -(-2 * half_k // CHUNK), rows, 16), dtype=torch.int32)
    step = max(PREPACKED_AT_ONCE // packed[0].numel(), 1)
    for first in range(0, experts, step):
        padded = F.pad(packed[first : first + step], (0, -half_k % (CHUNK // 2)))
        codes = unpack_nibbles(padded).unflatten(2, (-1, 4, 4, 4, 2))  # E, row, chunk, w, j, q, p
        halves = torch.zeros_like(codes.select(4, 0), dtype=torch.int32)
        for j, code in enumerate(codes.unbind(4)):
            halves |= place(code.int(), j)
        words = halves[..., 0] | halves[..., 1] << 16
        data[first : first + step] = words.permute(0, 2, 1, 4, 3).flatten(3)
    return data


def _place_e2m1(codes: Tensor, j: int) -> Tensor:
    return (codes >> 3) << SIGN_BITS[j] | (codes & 7) << MAGNITUDE_BITS[j]


def _place_int4(codes: Tensor, j: int) -> Tensor:
    return codes << 4 * j


def _prepacked_outline(plain: Operand, weights: WeightFormat, block: int) -> Operand:
    """Empty tensors with the shapes and dtypes of the prepacked layout."""
    assert plain.block_scales is not None
    experts, rows, half_k = plain.data.shape
    chunks, blocks = -(-2 * half_k // CHUNK), CHUNK // block
    data = plain.data.new_empty((experts, chunks, rows, 16), dtype=torch.int32)
    if weights.weights == "fp4":
        row_scales = data.new_empty((experts, rows, 1), dtype=torch.float32)
        return Operand(data, data.new_empty((experts, chunks, blocks // 4, rows)), row_scales)
    words = -(-blocks // 2) if plain.zero_points is None else blocks
    dtype = torch.float16 if plain.block_scales.dtype == torch.float16 else torch.bfloat16
    return Operand(data, data.new_empty((experts, chunks, words, rows, 2), dtype=dtype))
