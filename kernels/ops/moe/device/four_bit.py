"""Device code: loads and dequantises MXFP4, NVFP4 and INT4 weights, plain or prepacked."""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import below, load_streamed
from moetune.kernels.ops.moe import layouts
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.quant import integers


@triton.jit
def load_packed(
    W: Operand,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """Plain weights as fp32. `rows` count from the first expert's."""
    BLOCK: tl.constexpr = GEMM.block
    pairs = k // 2 + tl.arange(0, DEPTH // 2)[None, :]
    pointers = W.data + rows[:, None] * (GEMM.k // 2) + pairs
    mask = below(pairs, GEMM.k // 2, DEPTH // 2)
    packed = load_streamed(pointers, mask, GEMM.non_temporal, CHIP).to(tl.uint16)
    codes = tl.interleave(packed & 15, packed >> 4)
    blocks = k // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
    starts, mask = (
        rows[:, None] * (GEMM.k // BLOCK),
        below(blocks, GEMM.k // BLOCK, DEPTH // BLOCK),
    )
    scales = tl.load(W.block_scales + starts + blocks, mask, 0)
    if GEMM.format.weights == "int4":
        values = codes.to(tl.float32).reshape(rows.shape[0], DEPTH // BLOCK, BLOCK)
        if W.zero_points is None:
            values -= integers.INT4_ZERO
        else:
            values -= tl.load(W.zero_points + starts + blocks, mask, 0).to(tl.float32)[:, :, None]
    else:
        # In an fp16's low exponent bits, E2M1 is its own value over 2^14, subnormals included.
        values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True)
        values = (values * 16384.0).to(tl.float32).reshape(rows.shape[0], DEPTH // BLOCK, BLOCK)
        if GEMM.format.scale_dtype == "e4m3":  # In the same way, E4M3 is its own value over 2^8.
            scales = ((scales.to(tl.uint16) & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
        else:
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return (values * scales.to(tl.float32)[:, :, None]).reshape(rows.shape[0], DEPTH)


@triton.jit
def load_prepacked(
    W: Operand,
    origin: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """Prepacked weights, less their row scales. `layouts` draws the bits and names the axes.

    `k` counts from the chunk `origin`, and that from the first expert's first.
    """
    HEIGHT: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = DEPTH // 128
    first = (origin * GEMM.rows + rows)[:, None]
    word = tl.arange(0, SPAN * 16)[None, :]
    pointers = W.data + first * 16 + (word // 16 * (GEMM.rows * 16) + word % 16)
    mask = below(k // 8 + word, GEMM.chunks * 16, SPAN * 16)
    words = load_streamed(pointers + k // 128 * (GEMM.rows * 16), mask, GEMM.non_temporal, CHIP)
    words = words.reshape(HEIGHT, SPAN, 4, 4)
    scales = _load_scale_words(W, origin, rows, k, SPAN, GEMM)
    w = tl.arange(0, 4)[None, None, None, :]
    values = decode_words(words, scales, w, W, GEMM, CHIP)  # row, chunk, q, w, p, j % 2, j // 2
    return values.permute(0, 1, 3, 6, 5, 2, 4).reshape(HEIGHT, DEPTH)


@triton.jit
def decode_words(
    words: tl.tensor,
    scale_words: tl.tuple,
    w: tl.tensor,
    W: Operand,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """The scaled values of a lane's words `w`, on three more axes: p, j % 2 and j // 2."""
    if GEMM.format.weights == "int4":
        HALF: tl.constexpr = W.block_scales.dtype.element_ty
        j0, j1, j2, j3 = _decode_int4(words, scale_words, w, HALF, GEMM, CHIP)
    else:
        j0, j1, j2, j3 = _decode_e2m1(words, scale_words, w, GEMM, CHIP)
    return tl.join(tl.join(j0, j1), tl.join(j2, j3))


@triton.jit
def _load_scale_words(
    W: Operand,
    origin: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    SPAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> tl.tuple:
    """Each word of the scales of SPAN chunks, as `[row, chunk, 1, 1]`."""
    STRIDE: tl.constexpr = GEMM.scale_words * GEMM.rows
    first = W.block_scales.to(tl.pointer_type(tl.int32)) + (origin * STRIDE + rows)
    words = ()
    for index in tl.static_range(GEMM.scale_words):
        if SPAN == 1:
            word = tl.load(first + (k // 128 * STRIDE + index * GEMM.rows))[:, None]
        else:
            chunk = k // 128 + tl.arange(0, SPAN)[None, :]
            word = tl.load(
                first[:, None] + (chunk * STRIDE + index * GEMM.rows), chunk < GEMM.chunks, 0
            )
        words += (word[:, :, None, None],)
    return words


@triton.jit
def _decode_e2m1(
    words: tl.tensor, scale_words: tl.tuple, w: tl.tensor, GEMM: tl.constexpr, CHIP: tl.constexpr
) -> tl.tuple:
    """The pairs `j` of each word, scaled."""
    # Two shifts make all four bf16 scales, since a multiply can take either half of a word.
    scales = ()
    for index in tl.static_range(len(scale_words)):
        word = scale_words[index]
        if GEMM.format.scale_dtype == "e4m3":
            word = tl.where(w % 2 == 0, word << 4, word >> 4) & 0x0FF00FF0
            word |= layouts.E5M3_HIGH_BITS * 0x10001
        else:
            word = tl.where(w % 2 == 0, word << 7, word >> 1) & 0x7F807F80
        scale = tl.where(w < 2, word, word >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        scales += (tl.broadcast_to(scale, words.shape),)
    early, late = scales[0], scales[len(scales) - 1]

    # A multiply is two shifts at once, whose strays the last mask removes.
    words = words.to(tl.uint32, bitcast=True)
    return (
        _scale_pair(words, early, CHIP),
        _scale_pair(words << 3, early, CHIP),
        _scale_pair((words & 0x20072007) * 68, late, CHIP),
        _scale_pair(((words & 0x4E004E00) >> 3) * 17, late, CHIP),
    )


@triton.jit
def _scale_pair(bits: tl.tensor, scales: tl.tensor, CHIP: tl.constexpr) -> tl.tensor:
    bits &= 0x81C081C0
    if CHIP.has_packed_bf16:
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


@triton.jit
def _decode_int4(
    words: tl.tensor,
    scale_words: tl.tuple,
    w: tl.tensor,
    HALF: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tuple:
    """The pairs `j` of each word, less their zero point and scaled."""
    # The bits of the float from which HALF steps by one, so that a nibble adds to it as it is.
    OFFSET: tl.constexpr = 0x4300 if tl.bfloat16 == HALF else 0x6400
    group = w // (GEMM.block // 32)
    if len(scale_words) == 128 // GEMM.block:
        scales = _half_of(scale_words, 2 * group, HALF)
        zeros = _half_of(scale_words, 2 * group + 1, HALF)
    else:
        scales = _half_of(scale_words, group, HALF)
        zeros = (
            (scale_words[0] * 0 + OFFSET + integers.INT4_ZERO).to(tl.int16).to(HALF, bitcast=True)
        )
    scales, zeros = tl.broadcast_to(scales, words.shape), tl.broadcast_to(zeros, words.shape)
    pairs = ()
    for j in tl.static_range(4):
        pairs += (_offset_pair(words >> 4 * j, zeros, scales, OFFSET, CHIP),)
    return pairs


@triton.jit
def _half_of(words: tl.tuple, index: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    word = words[0]
    for other in tl.static_range(1, len(words)):
        word = tl.where(index // 2 == other, words[other], word)
    return tl.where(index % 2 == 0, word, word >> 16).to(tl.int16).to(HALF, bitcast=True)


@triton.jit
def _offset_pair(
    bits: tl.tensor, zeros: tl.tensor, scales: tl.tensor, OFFSET: tl.constexpr, CHIP: tl.constexpr
) -> tl.tensor:
    """The low nibble of each half of `bits`. One fused multiply-add would round the zero point."""
    HALF: tl.constexpr = scales.dtype
    if CHIP.has_packed_bf16:  # The compiler's own code takes three more instructions a pair.
        low, high = tl.inline_asm_elementwise(
            _offset_pair_ptx(OFFSET, HALF),
            "=h,=h,r,h,h",
            [bits, zeros, scales],
            (scales.dtype, scales.dtype),
            is_pure=True,
            pack=1,
        )
        return tl.join(low, high)
    else:
        bits = bits & 0x000F000F | OFFSET * 0x10001
        values = tl.join(bits, bits >> 16).to(tl.int16).to(HALF, bitcast=True)
        return (values - zeros[:, :, :, :, None]) * scales[:, :, :, :, None]


@triton.constexpr_function
def _offset_pair_ptx(offset: int, half: tl.dtype) -> str:
    pair = "bf16x2" if half == tl.bfloat16 else "f16x2"
    return f"""{{
        .reg .b32 p, z, s;
        mov.b32 z, {{$3, $3}};
        mov.b32 s, {{$4, $4}};
        lop3.b32 p, $2, 0x000F000F, {offset * 0x10001}, (0xF0 & 0xCC) | 0xAA;
        sub.rn.{pair} p, p, z;
        mul.rn.{pair} p, p, s;
        mov.b32 {{$0, $1}}, p;
    }}"""
