"""Weights as the kernels read them, and the one layout that differs from the plain one.

Arranged MXFP4 feeds Hopper's tensor cores from registers. K is padded to chunks of 128:

- `data` is int32 `[E, K/128, rows, 16]`. Word `4q + w` holds the columns `32w + 8j + 2q + p`,
  which are the ones that lane `q` of a quad hands to the tensor core, in one 16-byte load.
  Half `p` of a word has its four values `j` placed so that few steps turn each into a bf16:

      bit    15 14 13 12 | 11 10  9 |  8  7  6 |  5  4  3 |  2  1  0
             s0 s3 s2 s1 |  value 3 |  value 0 |  value 1 |  value 2

- `block_scales` is int32 `[E, K/128, rows]`, with byte `w` for word `w`. Those steps leave a
  value 2^126 too small. So that one multiply can undo that and apply the scale, the row's
  largest scale is divided out and kept in `row_scales`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.chips import Chip
from moetune.kernels.moe.specs import CHUNK, arranges
from moetune.kernels.quant import MX_BLOCK, e8m0_to_float, unpack_nibbles

SIGN_BITS = (15, 12, 13, 14)
MAGNITUDE_BITS = (6, 3, 0, 9)
# The bf16 exponent field of 2^126.
ROW_MAX_EXPONENT = 253
# Bytes of weights. Arranging them takes ten times as many.
ARRANGED_AT_ONCE = 2**24


class Operand(NamedTuple):
    """One weight's tensors. What its quantisation does not use is None."""

    data: Tensor
    block_scales: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None


def plain_operand(weight: Tensor, scale: Tensor | None, quant: str) -> Operand:
    if scale is None:
        return Operand(weight)
    if quant == "fp8_token":
        return Operand(weight, row_scales=scale)
    if quant == "fp8_block":
        return Operand(weight, scale)
    return Operand(weight.view(torch.uint8), scale.view(torch.uint8))


def prepared_operand(weight: Tensor, scale: Tensor | None, quant: str, chip: Chip) -> Operand:
    """The layout that every tuned kernel of this chip and quantisation reads."""
    plain = plain_operand(weight, scale, quant)
    if plain.block_scales is not None and arranges(quant, chip):
        return arrange_mxfp4(plain.data, plain.block_scales)
    return plain


def arrange_mxfp4(packed: Tensor, scales: Tensor) -> Operand:
    experts, rows, half_k = packed.shape
    chunks = -(-2 * half_k // CHUNK)
    data = packed.new_empty((experts, chunks, rows, CHUNK // 8), dtype=torch.int32)
    if packed.is_meta:  # for compiling; torch takes a second to load its meta arithmetic
        row_scales = packed.new_empty((experts, rows, 1), dtype=torch.float32)
        return Operand(data, data.new_empty(data.shape[:3]), row_scales)
    step = max(ARRANGED_AT_ONCE // packed[0].numel(), 1)
    for first in range(0, experts, step):
        padded = F.pad(packed[first : first + step], (0, -half_k % (CHUNK // 2)))
        data[first : first + step] = _arrange_values(padded)
    largest = scales.amax(-1, keepdim=True).clamp(min=1)
    relative = (scales.short() - largest + ROW_MAX_EXPONENT).clamp(min=0).to(torch.uint8)
    relative = F.pad(relative, (0, -scales.size(2) % (CHUNK // MX_BLOCK))).contiguous()
    return Operand(data, relative.view(torch.int32).mT.contiguous(), e8m0_to_float(largest))


def _arrange_values(packed: Tensor) -> Tensor:
    codes = unpack_nibbles(packed).unflatten(2, (-1, 4, 4, 4, 2))  # E, row, chunk, w, j, q, p
    halves = torch.zeros_like(codes.select(4, 0), dtype=torch.int32)
    for code, sign, magnitude in zip(codes.unbind(4), SIGN_BITS, MAGNITUDE_BITS, strict=True):
        halves |= (code.int() >> 3) << sign | (code.int() & 7) << magnitude
    words = halves[..., 0] | halves[..., 1] << 16
    return words.permute(0, 2, 1, 4, 3).flatten(3)
