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

from moetune.kernels.ops.launch import Constants
from moetune.kernels.ops.moe.families.persistent.ring import (
    await_filled,
    await_tensor_cores,
    next_turn,
    pass_tensor_cores,
    signal,
)
from moetune.kernels.ops.moe.families.persistent.stages import Stages
from moetune.kernels.ops.moe.families.persistent.weights import (
    as_left_operand,
    load_slab,
    panel_of,
)
from moetune.kernels.ops.moe.layouts import Operand


@gluon.jit
def empty_sums(BANDS: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    slab, sums = (), ()
    for band in gl.static_range(len(BANDS)):
        slab += (gl.zeros([64, BANDS[band]], gl.float32, mma_layout(BANDS[band], P)),)
    for _ in gl.static_range(P.slabs):
        sums += (slab,)
    return sums


@gluon.constexpr_function
def mma_layout(tokens: int, program: Constants) -> gl.NVMMADistributedLayout:
    depth = program.panel_depth.value // 4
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
        fence_async_shared()  # The MMAs read through another proxy than the copies wrote.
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
        weights += (load_slab(stages, slot, slab, P),)
    for panel in gl.static_range(P.panels):
        added = ()
        for slab in gl.static_range(P.slabs):
            left = panel_of(weights[slab], panel, W, P)
            if panel + slab == 0:
                await_tensor_cores(P)
            started = _start_mmas(left, stages, slot * P.panels + panel, sums[slab], True)
            if panel == P.panels - 1 and slab == P.slabs - 1:
                pass_tensor_cores(P)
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
        weights = load_slab(stages, slot, slab, P)
        started = _start_mmas(weights, stages, slot, empty_sums(BANDS, P)[slab], False)
        scales = ()
        for band in gl.static_range(len(BANDS)):
            scales += (_step_scales(stages, slot, band, sums[slab][band], P),)
        products, scaled = _await_mmas(0, started), ()
        if slab == P.slabs - 1:
            signal(stages.ring.drained, slot)
        for band in gl.static_range(len(BANDS)):
            scaled += (sums[slab][band] + products[band] * scales[band],)
        added += (scaled,)
    return added


@gluon.jit
def _step_scales(
    stages: Stages, slot: gl.tensor, BAND: gl.constexpr, sums: gl.tensor, P: gl.constexpr
) -> gl.tensor:
    """The weights' scale times the token's, for each of a band's sums."""
    LAYOUT: gl.constexpr = sums.type.layout
    PAIR: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    pair, halves = stages.weight_scales.index(slot).load(PAIR), gl.arange(0, 2, PAIR)
    if P.gemm.gated:
        gate, up = gl.sum(gl.where(halves == 0, pair, 0)), gl.sum(gl.where(halves == 1, pair, 0))
        is_gate = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)) & 8 == 0
        by_row = gl.where(is_gate, gate, up)[:, None]
    else:
        by_row = gl.sum(gl.where(halves == P.consumer, pair, 0))
    by_token = stages.token_scales[BAND].index(slot).slice(0, sums.shape[1])
    by_token = by_token.load(gl.SliceLayout(0, LAYOUT))[None, :]
    return by_row.to(gl.float32, bitcast=True) * by_token.to(gl.float32, bitcast=True)


@gluon.jit
def _start_mmas(
    weights: gl.tensor, stages: Stages, panel: gl.tensor, slab: gl.tuple, ADD: gl.constexpr
) -> gl.tuple:
    """Starts an MMA for each band. The weights are in registers, or in shared memory."""
    started = ()
    for band in gl.static_range(len(slab)):
        tokens = stages.tokens[band].index(panel).slice(0, slab[band].shape[1]).permute([1, 0])
        left = as_left_operand(weights, tokens.dtype, slab[band])
        started += (warpgroup_mma(left, tokens, slab[band], use_acc=ADD, is_async=True),)
    return started


@gluon.jit
def _await_mmas(RUNNING: gl.constexpr, slab: gl.tuple) -> gl.tuple:
    """Waits until so few MMAs are left. What uses the returned sums comes after the wait."""
    if len(slab) == 1:
        return (warpgroup_mma_wait(RUNNING, slab),)
    else:
        return warpgroup_mma_wait(RUNNING, slab)
