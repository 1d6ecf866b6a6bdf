"""Device code: a tile of an expert's weights, from any layout, as values for a dot."""

import triton
import triton.language as tl

from moetune.kernels.launching import below, load_streamed
from moetune.kernels.moe.layouts import Operand


@triton.jit
def load_weights(
    W: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """`[rows, DEPTH]` from column `k`, with zeros past K. MXFP4 comes scaled, as DTYPE."""
    if GEMM.arranged:
        return _load_arranged(W, expert, rows, k, DEPTH, GEMM, CHIP).to(DTYPE)
    elif GEMM.mxfp4:
        return _load_packed(W, expert * GEMM.rows + rows, k, DEPTH, GEMM, CHIP).to(DTYPE)
    else:
        columns = tl.arange(0, DEPTH)[None, :]
        pointers = W.data + (expert * GEMM.rows + rows)[:, None] * GEMM.k + columns
        mask = below(k + columns, GEMM.k, DEPTH)
        return load_streamed(pointers + k, mask, GEMM.non_temporal, CHIP)


@triton.jit
def block_scale_row(
    W: Operand, expert: tl.tensor, row: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    """Where the block-FP8 scales of this row begin."""
    return W.block_scales + (expert * GEMM.rows + row) // 128 * (GEMM.k // 128)


@triton.jit
def _load_packed(
    W: Operand,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    pairs = k // 2 + tl.arange(0, DEPTH // 2)[None, :]
    pointers = W.data + rows[:, None] * (GEMM.k // 2) + pairs
    mask = below(pairs, GEMM.k // 2, DEPTH // 2)
    packed = load_streamed(pointers, mask, GEMM.non_temporal, CHIP).to(tl.uint16)
    codes = tl.interleave(packed & 15, packed >> 4)
    # In an fp16's low exponent bits, E2M1 is its own value over 2^14, subnormals included.
    values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True)
    blocks = k // 32 + tl.arange(0, DEPTH // 32)[None, :]
    pointers = W.block_scales + rows[:, None] * (GEMM.k // 32) + blocks
    scales = tl.load(pointers, below(blocks, GEMM.k // 32, DEPTH // 32), 0).to(tl.int32)
    values = (values * 16384.0).to(tl.float32).reshape(rows.shape[0], DEPTH // 32, 32)
    values *= (scales << 23).to(tl.float32, bitcast=True)[:, :, None]
    return values.reshape(rows.shape[0], DEPTH)


@triton.jit
def _load_arranged(
    W: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantises arranged MXFP4. `layouts` draws its bits and names its axes."""
    HEIGHT: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = DEPTH // 128
    CHUNKS: tl.constexpr = (GEMM.k + 127) // 128
    first = (expert * (CHUNKS * GEMM.rows) + rows)[:, None]
    word = tl.arange(0, SPAN * 16)[None, :]
    pointers = W.data + first * 16 + (word // 16 * (GEMM.rows * 16) + word % 16)
    mask = below(k // 8 + word, CHUNKS * 16, SPAN * 16)
    words = load_streamed(pointers + k // 128 * (GEMM.rows * 16), mask, GEMM.non_temporal, CHIP)
    words = words.reshape(HEIGHT, SPAN, 4, 4)

    if SPAN == 1:
        scales = tl.load(W.block_scales + first.reshape(HEIGHT) + k // 128 * GEMM.rows)[:, None]
    else:
        chunk = k // 128 + tl.arange(0, SPAN)[None, :]
        scales = tl.load(W.block_scales + first + chunk * GEMM.rows, chunk < CHUNKS, 0)
    # Two shifts make all four bf16 scales, since a multiply can take either half of a word.
    w = tl.arange(0, 4)[None, None, None, :]
    scales = scales[:, :, None, None]
    scales = tl.where(w % 2 == 0, scales << 7, scales >> 1) & 0x7F807F80
    scales = tl.where(w < 2, scales, scales >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    scales = tl.broadcast_to(scales, words.shape)

    # A multiply is two shifts at once, whose strays the last mask removes.
    words = words.to(tl.uint32, bitcast=True)
    j0 = _scale_pair(words, scales, CHIP)
    j1 = _scale_pair(words << 3, scales, CHIP)
    j2 = _scale_pair((words & 0x20072007) * 68, scales, CHIP)
    j3 = _scale_pair(((words & 0x4E004E00) >> 3) * 17, scales, CHIP)
    values = tl.join(tl.join(j0, j1), tl.join(j2, j3))  # row, chunk, q, w, p, j % 2, j // 2
    return values.permute(0, 1, 3, 6, 5, 2, 4).reshape(HEIGHT, DEPTH)


@triton.jit
def _scale_pair(bits: tl.tensor, scales: tl.tensor, CHIP: tl.constexpr) -> tl.tensor:
    bits &= 0x81C081C0
    if CHIP.hopper:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 p; mov.b32 p, {$3, $3}; mul.bf16x2 p, $2, p; mov.b32 {$0, $1}, p; }",
            "=h,=h,r,h",
            [bits, scales],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        factor = scales.to(tl.float32)
        low = (bits << 16).to(tl.float32, bitcast=True) * factor
        high = (bits >> 16 << 16).to(tl.float32, bitcast=True) * factor
    return tl.join(low, high)
