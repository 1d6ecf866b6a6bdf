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
from moetune.kernels.ops.moe.families.persistent.buffers import SmemBuffers
from moetune.kernels.ops.moe.families.persistent.pipeline import (
    PipelineState,
    advance,
    await_full,
    await_tensor_cores,
    pass_tensor_cores,
    signal,
)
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
    state: PipelineState,
    steps: gl.tensor,
    smem: SmemBuffers,
    W: Operand,
    BANDS: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    """Multiplies the pipeline's next `steps` slots. Returns the sums, and the next state."""
    sums = empty_sums(BANDS, P)
    for _ in range(steps):
        await_full(smem.pipeline, state)
        fence_async_shared()  # The MMAs read through another proxy than the copies wrote.
        if P.has_step_scales:
            sums = _add_scaled_step(sums, smem, state.index, BANDS, P)
        else:
            sums = _add_step(sums, smem, state.index, W, P)
        state = advance(smem.pipeline, state)
    return sums, state


@gluon.jit
def _add_step(
    sums: gl.tuple, smem: SmemBuffers, slot: gl.tensor, W: Operand, P: gl.constexpr
) -> gl.tuple:
    """Adds one step's products. No MMA outlasts its step, or ptxas would serialise them all."""
    weights = ()
    for slab in gl.static_range(P.slabs):
        weights += (load_slab(smem, slot, slab, P),)
    for panel in gl.static_range(P.panels):
        added = ()
        for slab in gl.static_range(P.slabs):
            left = panel_of(weights[slab], panel, W, P)
            if panel + slab == 0:
                await_tensor_cores(P)
            started = _start_mmas(left, smem, slot * P.panels + panel, sums[slab], True)
            if panel == P.panels - 1 and slab == P.slabs - 1:
                pass_tensor_cores(P)
            # This frees the registers of the slab before, for the next to be decoded into.
            added += (_await_mmas(len(started), started),)
        sums = added
    ended = ()
    for slab in gl.static_range(P.slabs):
        ended += (_await_mmas(0, sums[slab]),)
    signal(smem.pipeline.empty, slot)
    return ended


@gluon.jit
def _add_scaled_step(
    sums: gl.tuple, smem: SmemBuffers, slot: gl.tensor, BANDS: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    added = ()
    for slab in gl.static_range(P.slabs):
        weights = load_slab(smem, slot, slab, P)
        started = _start_mmas(weights, smem, slot, empty_sums(BANDS, P)[slab], False)
        scales = ()
        for band in gl.static_range(len(BANDS)):
            scales += (_step_scales(smem, slot, band, sums[slab][band], P),)
        products, scaled = _await_mmas(0, started), ()
        if slab == P.slabs - 1:
            signal(smem.pipeline.empty, slot)
        for band in gl.static_range(len(BANDS)):
            scaled += (sums[slab][band] + products[band] * scales[band],)
        added += (scaled,)
    return added


@gluon.jit
def _step_scales(
    smem: SmemBuffers, slot: gl.tensor, BAND: gl.constexpr, sums: gl.tensor, P: gl.constexpr
) -> gl.tensor:
    """The weights' scale times the token's, for each of a band's sums."""
    LAYOUT: gl.constexpr = sums.type.layout
    PAIR: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    pair, halves = smem.weight_scales.index(slot).load(PAIR), gl.arange(0, 2, PAIR)
    if P.gemm.gated:
        gate, up = gl.sum(gl.where(halves == 0, pair, 0)), gl.sum(gl.where(halves == 1, pair, 0))
        is_gate = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)) & 8 == 0
        by_row = gl.where(is_gate, gate, up)[:, None]
    else:
        by_row = gl.sum(gl.where(halves == P.consumer, pair, 0))
    by_token = smem.token_scales[BAND].index(slot).slice(0, sums.shape[1])
    by_token = by_token.load(gl.SliceLayout(0, LAYOUT))[None, :]
    return by_row.to(gl.float32, bitcast=True) * by_token.to(gl.float32, bitcast=True)


@gluon.jit
def _start_mmas(
    weights: gl.tensor, smem: SmemBuffers, panel: gl.tensor, slab: gl.tuple, ADD: gl.constexpr
) -> gl.tuple:
    """Starts an MMA for each band. The weights are in registers, or in shared memory."""
    started = ()
    for band in gl.static_range(len(slab)):
        tokens = smem.tokens[band].index(panel).slice(0, slab[band].shape[1]).permute([1, 0])
        left = as_left_operand(weights, tokens.dtype, slab[band])
        started += (warpgroup_mma(left, tokens, slab[band], use_acc=ADD, is_async=True),)
    return started


@gluon.jit
def _await_mmas(RUNNING: gl.constexpr, slab: gl.tuple) -> gl.tuple:
    """Waits until at most RUNNING MMAs are left. Using the returned sums orders code after it."""
    if len(slab) == 1:
        return (warpgroup_mma_wait(RUNNING, slab),)
    else:
        return warpgroup_mma_wait(RUNNING, slab)
