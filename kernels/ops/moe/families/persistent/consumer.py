"""Device code: a warpgroup that multiplies its half of each tile, and stores the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier

from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.persistent.buffers import SmemBuffers, for_fitting_height
from moetune.kernels.ops.moe.families.persistent.epilogue import (
    EpilogueArgs,
    finish,
    load_row_terms,
    new_staging,
)
from moetune.kernels.ops.moe.families.persistent.mailbox import Mailbox, receive
from moetune.kernels.ops.moe.families.persistent.pipeline import (
    PipelineState,
    advance,
    await_tensor_cores,
    initial_state,
    pass_tensor_cores,
    signal,
)
from moetune.kernels.ops.moe.families.persistent.products import empty_sums, multiply
from moetune.kernels.ops.moe.families.persistent.schedule import Item, Queue, step_range
from moetune.kernels.ops.moe.layouts import Operand


@gluon.jit
def consume(
    W: Operand,
    TARGET: Rows,
    QUEUE: Queue,
    smem: SmemBuffers,
    mailbox: Mailbox,
    P: gl.constexpr,
) -> None:
    state, mail_state, staging = initial_state(), initial_state(), new_staging(P)
    if P.consumer == 1:
        pass_tensor_cores(P)
    item = receive(mailbox, mail_state)
    while item.tokens > 0:
        args = (item, EpilogueArgs(W, TARGET, staging, mailbox, mail_state.index), QUEUE, smem)
        state = for_fitting_height(_compute_item, item.tokens, state, args, P)
        signal(mailbox.pipeline.empty, mail_state.index)
        mail_state = advance(mailbox.pipeline, mail_state)
        item = receive(mailbox, mail_state)
    if P.consumer == 0:
        await_tensor_cores(P)


@gluon.jit
def _compute_item(
    state: PipelineState, args: gl.tuple, BANDS: gl.constexpr, P: gl.constexpr
) -> PipelineState:
    item, epilogue, QUEUE, smem = args
    first_step, end_step = step_range(item, P)
    for tile in range(item.first_tile, item.end_tile):
        row_terms = load_row_terms(epilogue.W, item.expert, tile, P)
        sums, state = multiply(state, end_step - first_step, smem, epilogue.W, BANDS, P)
        is_whole = item.k_splits == 1
        if P.most_k_splits > 1:
            if item.k_splits > 1:
                is_whole, sums = _join_k_splits(sums, item, QUEUE, BANDS, P)
        if is_whole:
            for slab in gl.static_range(P.slabs):
                for band in gl.static_range(len(BANDS)):
                    finish(
                        sums[slab][band], row_terms[slab], slab, band * BANDS[0], epilogue, tile, P
                    )
    return state


@gluon.jit
def _join_k_splits(
    sums: gl.tuple, item: Item, QUEUE: Queue, BANDS: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Stores one K split's sums. A tile's last split to end adds them all, in a fixed order.

    Returns whether this was the last, and the total if so.
    """
    for slab in gl.static_range(P.slabs):
        for band in gl.static_range(len(BANDS)):
            gl.store(_partials(sums, slab, band, item.k_split, QUEUE, P), sums[slab][band])
    debug_barrier()
    cut = item.k_split // item.k_splits
    is_last = gl.atomic_add(QUEUE.counters + 1 + 2 * cut + P.consumer, 1) == item.k_splits - 1
    totals = empty_sums(BANDS, P)
    for k_split in range(cut * item.k_splits, (cut + is_last) * item.k_splits):
        added = ()
        for slab in gl.static_range(P.slabs):
            bands = ()
            for band in gl.static_range(len(BANDS)):
                part = gl.load(
                    _partials(sums, slab, band, k_split, QUEUE, P), cache_modifier=".cg"
                )
                bands += (totals[slab][band] + part,)
            added += (bands,)
        totals = added
    return is_last, totals


@gluon.jit
def _partials(
    sums: gl.tuple,
    SLAB: gl.constexpr,
    BAND: gl.constexpr,
    k_split: gl.tensor,
    QUEUE: Queue,
    P: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = sums[SLAB][BAND].type.layout
    rows = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    tokens = gl.arange(0, sums[SLAB][BAND].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    first = (k_split * P.width + P.first_row + 64 * SLAB) * P.tile.block_m
    first += 64 * BAND * sums[SLAB][0].shape[1]
    # What a warp moves at once, 8 tokens of 8 rows, lies together.
    return QUEUE.partials + first + (tokens // 8 * 512 + rows * 8 + tokens % 8)
