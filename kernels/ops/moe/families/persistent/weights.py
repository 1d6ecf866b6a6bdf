"""Device code: a slab of weights on its way from shared memory to the tensor cores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.moe import layouts
from moetune.kernels.ops.moe.device.four_bit import decode_words
from moetune.kernels.ops.moe.families.persistent.buffers import SmemBuffers
from moetune.kernels.ops.moe.layouts import Operand


@gluon.jit
def load_slab(smem: SmemBuffers, slot: gl.tensor, SLAB: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """Loads prepacked weights as (pairs of words, scales). Plain ones stay in shared memory."""
    FIRST: gl.constexpr = P.first_row + 64 * SLAB
    weights = smem.weights.index(slot).slice(FIRST, 64)
    if P.gemm.prepacked:
        words = weights.load(_words())
        pairs, scales = gl.split(words.reshape(64, 4, 2, 2).permute(0, 1, 3, 2)), ()
        LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.split(pairs[0])[0].type.layout)
        for index in gl.static_range(P.gemm.scale_words):
            by_row = smem.weight_scales.index(slot).slice(index * P.width + FIRST, 64)
            scales += (by_row.load(LAYOUT)[:, None],)
        return pairs, scales
    else:
        return weights


@gluon.constexpr_function
def _words() -> gl.DistributedLinearLayout:
    """The layout in which a lane has the four words of its share of the MMA's left operand."""
    registers, warps = [[0, 1], [0, 2], [8, 0]], [[16, 0], [32, 0]]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, 16])


@gluon.jit
def panel_of(slab: gl.tuple, PANEL: gl.constexpr, W: Operand, P: gl.constexpr) -> gl.tensor:
    """The weights that meet one panel of tokens, decoded if they are prepacked."""
    if P.tile.fp8:
        pairs, scales = slab
        return _decode_to_e5m2(pairs, scales[0])
    elif P.gemm.prepacked:
        pairs, scales = slab
        even, odd = gl.split(pairs[PANEL])
        values = gl.join(
            decode_words(even, scales, 2 * PANEL, W, P.gemm, P.chip),
            decode_words(odd, scales, 2 * PANEL + 1, W, P.gemm, P.chip),
        )  # row, q, p, j % 2, j // 2, w
        return values.permute(0, 5, 4, 3, 1, 2).reshape(64, 64)
    else:
        return slab


@gluon.jit
def as_left_operand(panel: gl.tensor, TOKENS: gl.constexpr, sums: gl.tensor) -> gl.tensor:
    """Casts a panel to the type and layout of an MMA's left operand. No value changes lanes."""
    SUMS: gl.constexpr = sums.type.layout
    if not isinstance(panel, gl.tensor):
        return panel
    elif TOKENS.primitive_bitwidth == 16:
        return gl.convert_layout(panel.to(TOKENS), gl.DotOperandLayout(0, SUMS, 2), True)
    else:
        words = gl.convert_layout(panel, gl.DotOperandLayout(0, SUMS, 4), True)
        return gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.float8e5, is_pure=True, pack=4
        )


@gluon.jit
def _decode_to_e5m2(pairs: gl.tuple, scale_word: gl.tensor) -> gl.tensor:
    """MXFP4 with its scales in its exponents, in the order of `activations.in_lane_order`.

    Each word of four values stands in all four of their places, since LLVM would take single
    bytes apart and pack them again.
    """
    halves = ()
    for half in gl.static_range(2):
        even, odd = gl.split(pairs[half])
        even, odd = _to_e5m2(even, scale_word, 2 * half), _to_e5m2(odd, scale_word, 2 * half + 1)
        halves += (gl.join(even, odd),)
    words = gl.join(halves[0], halves[1])  # row, q, p, w % 2, w // 2
    words = gl.join(words, words)
    return gl.join(words, words).permute(0, 4, 3, 2, 1, 6, 5).reshape(64, 128)


@gluon.jit
def _to_e5m2(words: gl.tensor, scale_word: gl.tensor, W: gl.constexpr) -> gl.tensor:
    """Decodes by look-up: `a` and `b` hold the eight scaled magnitudes, a byte each."""
    LEAST: gl.constexpr = layouts.ROW_MAX_EXPONENT - layouts.E5M2_SCALE_RANGE
    exponents = gl.maximum((scale_word >> 8 * W & 255) - LEAST, 0)
    low, high = gl.inline_asm_elementwise(
        """{
        .reg .b32 m, t, a, b, s;
        and.b32 m, $2, 0x0FFF0FFF;
        and.b32 t, $2, 0x0FC00FC0;
        mad.lo.u32 m, t, 3, m;
        and.b32 t, m, 0x38383838;
        add.u32 m, m, t;
        mad.lo.u32 a, $3, 0x04040400, 0x06040000;
        mad.lo.u32 b, $3, 0x04040404, 0x0E0C0A08;
        bfe.u32 s, $2, 12, 4;
        mul.lo.u32 s, s, 0x20108040;
        prmt.b32 t, a, b, m;
        lop3.b32 $0, s, 0x80808080, t, (0xF0 & 0xCC) | 0xAA;
        shr.u32 s, $2, 28;
        mul.lo.u32 s, s, 0x20108040;
        shr.u32 m, m, 16;
        prmt.b32 t, a, b, m;
        lop3.b32 $1, s, 0x80808080, t, (0xF0 & 0xCC) | 0xAA;
        }""",
        "=&r,=r,r,r",
        [words, exponents],
        (gl.int32, gl.int32),
        is_pure=True,
        pack=1,
    )
    return gl.join(low, high)
