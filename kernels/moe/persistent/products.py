"""Device code: a consumer's loop along K.

Its sums are a tuple with an entry for each *slab* of 64 weight rows, which is the height of an
MMA. A slab's entry has the `[64, tokens]` sums of each band.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moetune.kernels.moe.four_bit import decode_words
from moetune.kernels.moe.layouts import Operand
from moetune.kernels.moe.persistent.ring import await_filled, next_turn, signal
from moetune.kernels.moe.persistent.stages import Stages


@gluon.jit
def empty_sums(BANDS: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    slab, sums = (), ()
    for band in gl.static_range(len(BANDS)):
        slab += (gl.zeros([64, BANDS[band]], gl.float32, _mma(BANDS[band], P.panel_depth // 4)),)
    for _ in gl.static_range(P.slabs):
        sums += (slab,)
    return sums


@gluon.constexpr_function
def _mma(tokens: int, depth: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, depth])


@gluon.jit
def multiply(
    turn: gl.tuple,
    steps: gl.tensor,
    stages: Stages,
    W: Operand,
    BANDS: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    """The sums of the ring's next `steps` stages, and the turn after them."""
    sums = empty_sums(BANDS, P)
    for _ in range(steps):
        await_filled(stages.ring, turn)
        fence_async_shared()  # MMAs read through another proxy than the copies wrote.
        if P.has_step_scales:
            sums = _add_scaled_step(sums, stages, turn[0], BANDS, P)
        else:
            sums = _add_step(sums, stages, turn[0], W, P)
        turn = next_turn(stages.ring, turn)
    return sums, turn


@gluon.jit
def _add_step(
    sums: gl.tuple, stages: Stages, slot: gl.tensor, W: Operand, P: gl.constexpr
) -> gl.tuple:
    """No MMA outlasts its step, or ptxas would run them all one by one."""
    weights = ()
    for slab in gl.static_range(P.slabs):
        weights += (_slab_weights(stages, slot, P.first_row + 64 * slab, P),)
    for panel in gl.static_range(P.panels):
        added = ()
        for slab in gl.static_range(P.slabs):
            left = _decode(weights[slab], panel, W, P) if P.gemm.arranged else weights[slab]
            started = _start_mmas(left, stages, slot * P.panels + panel, sums[slab], True)
            # This frees the registers of the slab before, for the next to be decoded into.
            added += (_await_mmas(len(started), started),)
        sums = added
    ended = ()
    for slab in gl.static_range(P.slabs):
        ended += (_await_mmas(0, sums[slab]),)
    signal(stages.ring.drained, slot)
    return ended


@gluon.jit
def _add_scaled_step(
    sums: gl.tuple, stages: Stages, slot: gl.tensor, BANDS: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    added = ()
    for slab in gl.static_range(P.slabs):
        weights = _slab_weights(stages, slot, P.first_row + 64 * slab, P)
        started = _start_mmas(weights, stages, slot, empty_sums(BANDS, P)[slab], False)
        by_row, scales = stages.weight_scales.index(slot).slice(P.first_row + 64 * slab, 64), ()
        for band in gl.static_range(len(BANDS)):
            by_token = stages.token_scales[band].index(slot).slice(0, BANDS[band])
            scales += (
                _along(by_row, sums[slab][band], 0) * _along(by_token, sums[slab][band], 1),
            )
        products, scaled = _await_mmas(0, started), ()
        if slab == P.slabs - 1:
            signal(stages.ring.drained, slot)
        for band in gl.static_range(len(BANDS)):
            scaled += (sums[slab][band] + products[band] * scales[band],)
        added += (scaled,)
    return added


@gluon.jit
def _along(words: gl.shared_memory_descriptor, sums: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    values = words.load(gl.SliceLayout(1 - AXIS, sums.type.layout))
    return gl.expand_dims(values.to(gl.float32, bitcast=True), 1 - AXIS)


@gluon.jit
def _start_mmas(
    weights: gl.tensor, stages: Stages, panel: gl.tensor, slab: gl.tuple, ADD: gl.constexpr
) -> gl.tuple:
    """Starts an MMA for each band. The weights are in registers, or in shared memory."""
    started = ()
    for band in gl.static_range(len(slab)):
        tokens = stages.tokens[band].index(panel).slice(0, slab[band].shape[1]).permute([1, 0])
        left = weights
        if isinstance(weights, gl.tensor):
            left = gl.convert_layout(
                weights.to(tokens.dtype),
                gl.DotOperandLayout(0, slab[band].type.layout, 2),
                assert_trivial=True,
            )
        started += (warpgroup_mma(left, tokens, slab[band], use_acc=ADD, is_async=True),)
    return started


@gluon.jit
def _await_mmas(RUNNING: gl.constexpr, slab: gl.tuple) -> gl.tuple:
    """Waits until so few MMAs are left. What uses the returned sums comes after the wait."""
    if len(slab) == 1:
        return (warpgroup_mma_wait(RUNNING, slab),)
    else:
        return warpgroup_mma_wait(RUNNING, slab)


@gluon.jit
def _slab_weights(
    stages: Stages, slot: gl.tensor, FIRST: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Plain weights stay in shared memory. Arranged ones come as each panel's words, and scales."""
    weights = stages.weights.index(slot).slice(FIRST, 64)
    if P.gemm.arranged:
        words = weights.load(_words())
        panels, scales = gl.split(words.reshape(64, 4, 2, 2).permute(0, 1, 3, 2)), ()
        LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.split(panels[0])[0].type.layout)
        for index in gl.static_range(P.gemm.scale_words):
            by_row = stages.weight_scales.index(slot).slice(index * P.width + FIRST, 64)
            scales += (by_row.load(LAYOUT)[:, None],)
        return panels, scales
    else:
        return weights


@gluon.constexpr_function
def _words() -> gl.DistributedLinearLayout:
    """Each lane has the four words that hold its share of the MMA's left operand."""
    registers, warps = [[0, 1], [0, 2], [8, 0]], [[16, 0], [32, 0]]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, 16])


@gluon.jit
def _decode(weights: gl.tuple, PANEL: gl.constexpr, W: Operand, P: gl.constexpr) -> gl.tensor:
    panels, scales = weights
    even, odd = gl.split(panels[PANEL])
    values = gl.join(
        decode_words(even, scales, 2 * PANEL, W, P.gemm, P.chip),
        decode_words(odd, scales, 2 * PANEL + 1, W, P.gemm, P.chip),
    )  # row, q, p, j % 2, j // 2, w
    return values.permute(0, 5, 4, 3, 1, 2).reshape(64, 64)
