"""Device code: a warpgroup that multiplies its half of each tile, and stores the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier

from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.persistent.epilogue import (
    Outlet,
    finish,
    load_row_terms,
    new_staging,
)
from moetune.kernels.ops.moe.families.persistent.mailbox import Mailbox, receive
from moetune.kernels.ops.moe.families.persistent.products import empty_sums, multiply
from moetune.kernels.ops.moe.families.persistent.ring import (
    await_tensor_cores,
    first_turn,
    next_turn,
    pass_tensor_cores,
    signal,
)
from moetune.kernels.ops.moe.families.persistent.schedule import Item, Queue, step_range
from moetune.kernels.ops.moe.families.persistent.stages import Stages, for_fitting_height
from moetune.kernels.ops.moe.layouts import Operand


@gluon.jit
def consume(
    W: Operand,
    TARGET: Rows,
    QUEUE: Queue,
    stages: Stages,
    mailbox: Mailbox,
    P: gl.constexpr,
) -> None:
    turn, mail_turn, staging = first_turn(), first_turn(), new_staging(P)
    if P.consumer == 1:
        pass_tensor_cores(P)
    item = receive(mailbox, mail_turn)
    while item.tokens > 0:
        data = (item, Outlet(W, TARGET, staging, mailbox, mail_turn[0]), QUEUE, stages)
        turn = for_fitting_height(_compute_item, item.tokens, turn, data, P)
        signal(mailbox.ring.drained, mail_turn[0])
        mail_turn = next_turn(mailbox.ring, mail_turn)
        item = receive(mailbox, mail_turn)
    if P.consumer == 0:
        await_tensor_cores(P)


@gluon.jit
def _compute_item(
    turn: gl.tuple, data: gl.tuple, BANDS: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    item, outlet, QUEUE, stages = data
    first_step, end_step = step_range(item, P)
    for tile in range(item.first_tile, item.end_tile):
        row_terms = load_row_terms(outlet.W, item.expert, tile, P)
        sums, turn = multiply(turn, end_step - first_step, stages, outlet.W, BANDS, P)
        is_whole = item.pieces == 1
        if P.most_pieces > 1:
            if item.pieces > 1:
                is_whole, sums = _join_pieces(sums, item, QUEUE, BANDS, P)
        if is_whole:
            for slab in gl.static_range(P.slabs):
                for band in gl.static_range(len(BANDS)):
                    finish(
                        sums[slab][band], row_terms[slab], slab, band * BANDS[0], outlet, tile, P
                    )
    return turn


@gluon.jit
def _join_pieces(
    sums: gl.tuple, item: Item, QUEUE: Queue, BANDS: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Whether this is a tile's last piece to end. If so, it adds them all, in a fixed order."""
    for slab in gl.static_range(P.slabs):
        for band in gl.static_range(len(BANDS)):
            gl.store(_partials(sums, slab, band, item.piece, QUEUE, P), sums[slab][band])
    debug_barrier()
    cut = item.piece // item.pieces
    is_last = gl.atomic_add(QUEUE.counters + 1 + 2 * cut + P.consumer, 1) == item.pieces - 1
    totals = empty_sums(BANDS, P)
    for piece in range(cut * item.pieces, (cut + is_last) * item.pieces):
        added = ()
        for slab in gl.static_range(P.slabs):
            bands = ()
            for band in gl.static_range(len(BANDS)):
                part = gl.load(_partials(sums, slab, band, piece, QUEUE, P), cache_modifier=".cg")
                bands += (totals[slab][band] + part,)
            added += (bands,)
        totals = added
    return is_last, totals


@gluon.jit
def _partials(
    sums: gl.tuple,
    SLAB: gl.constexpr,
    BAND: gl.constexpr,
    piece: gl.tensor,
    QUEUE: Queue,
    P: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = sums[SLAB][BAND].type.layout
    rows = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    tokens = gl.arange(0, sums[SLAB][BAND].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    first = (piece * P.width + P.first_row + 64 * SLAB) * P.tile.block_m
    first += 64 * BAND * sums[SLAB][0].shape[1]
    # What a warp moves at once, 8 tokens of 8 rows, lies together.
    return QUEUE.partials + first + (tokens // 8 * 512 + rows * 8 + tokens % 8)
