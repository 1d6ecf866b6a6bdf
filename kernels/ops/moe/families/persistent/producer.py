"""Device code: the warps that take items from the queue, and copy their operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.families.persistent.buffers import (
    SmemBuffers,
    for_fitting_height,
    weight_rows,
)
from moetune.kernels.ops.moe.families.persistent.mailbox import Mailbox, post
from moetune.kernels.ops.moe.families.persistent.pipeline import (
    PipelineState,
    advance,
    await_empty,
    by_row,
    by_thread,
    initial_state,
)
from moetune.kernels.ops.moe.families.persistent.schedule import (
    Item,
    Queue,
    find_item,
    plan_items,
    step_range,
)
from moetune.kernels.ops.moe.layouts import Operand

# Triton 3.6 has only the long name, and Triton 3.9 only the short one.
async_load, tma_load = (
    getattr(module, "async_load", None) or module.async_copy_global_to_shared
    for module in (async_copy, tma)
)


@gluon.jit
def produce(
    X: Rows,
    W: Operand,
    W_TMA: tma.tensor_descriptor,
    ROUTES: Routes,
    SORTED: Sorted,
    QUEUE: Queue,
    OUT: gl.tensor,
    cleared: gl.tensor,
    smem: SmemBuffers,
    mailbox: Mailbox,
    P: gl.constexpr,
) -> None:
    schedule = plan_items(SORTED, QUEUE, P)
    index, state, mail_state = gl.program_id(0), initial_state(), initial_state()
    while index < schedule.items:
        item = find_item(index, schedule, SORTED, QUEUE, P)
        mail_state = post(mailbox, mail_state, item, X, ROUTES, SORTED, P)
        args = (item, X, W, W_TMA, SORTED, smem)
        state = for_fitting_height(_copy_item, item.tokens, state, args, P)
        index = P.chip.cu_num + gl.atomic_add(QUEUE.counters, 1, sem="relaxed")
    none = index * 0
    post(mailbox, mail_state, Item(none, none, none, none, none, none, none), X, ROUTES, SORTED, P)
    if P.tile.stage == 1:
        _clear(OUT, cleared.to(gl.int64) * P.layer.model_dim)
    # A thread must outlive the copies that it has started.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _clear(OUT: gl.tensor, size: gl.tensor) -> None:
    within = gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    for first in range(gl.program_id(0).to(gl.int64) * 1024, size, gl.num_programs(0) * 1024):
        offsets = gl.multiple_of(first, 1024) + within
        gl.store(OUT + offsets, 0.0, offsets < size)


@gluon.jit
def _copy_item(
    state: PipelineState, args: gl.tuple, BANDS: gl.constexpr, P: gl.constexpr
) -> PipelineState:
    item, X, W, W_TMA, SORTED, smem = args
    bands = ()
    for band in gl.static_range(len(BANDS)):
        bands += (_token_pointers(X, SORTED, item, band * BANDS[0], BANDS[band], P),)

    first_step, end_step = step_range(item, P)
    for tile in range(item.first_tile, item.end_tile):
        lacks_tokens = True
        if P.keeps_tokens:
            lacks_tokens = tile - item.first_tile < P.tile.num_stages // P.steps
        for step in range(first_step, end_step):
            await_empty(smem.pipeline, state)
            _copy_weights(W, W_TMA, smem, state.index, item.expert, tile, step, P)
            if W.block_scales is not None:
                _copy_weight_scales(W, smem, state.index, item.expert, tile, step, P)
            if lacks_tokens:
                _copy_tokens(bands, smem, state.index, step, P)
            async_copy.mbarrier_arrive(
                smem.pipeline.full.index(state.index), increment_count=False
            )
            state = advance(smem.pipeline, state)
    return state


@gluon.jit
def _token_pointers(
    X: Rows, SORTED: Sorted, item: Item, FIRST: gl.constexpr, HEIGHT: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Pointers to a band's first panel, and to its first scales if each step has its own."""
    LAYOUT: gl.constexpr = by_row(P.panel_depth, P.panel_depth // 8)
    rows = _token_rows(SORTED, item, FIRST + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), P)
    values = _row_pointers(X.data, rows * P.gemm.k, P.panel_depth)
    if P.has_step_scales:
        rows = _token_rows(SORTED, item, FIRST + gl.arange(0, HEIGHT, by_thread()), P)
        return values, X.scales.to(gl.pointer_type(gl.int32)) + rows * P.steps
    else:
        return values, 0


@gluon.jit
def _token_rows(SORTED: Sorted, item: Item, places: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """The tokens' rows in X. Places past the end repeat the last, which is cheaper than a mask."""
    rows = item.start + gl.minimum(places, item.tokens - 1)
    if P.tile.stage == 1:
        rows = gl.load(SORTED.order + rows) // P.layer.topk
    return rows.to(gl.int64)


@gluon.jit
def _row_pointers(BASE: gl.tensor, starts: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, starts.type.layout.parent))
    return BASE + (starts[:, None] + columns[None, :])


@gluon.jit
def _copy_panel(
    buffer: gl.shared_memory_descriptor, pointers: gl.tensor, k: gl.tensor, P: gl.constexpr
) -> None:
    """Copies the columns from `k` of the rows at `pointers`. Past K they are zeros."""
    if P.gemm.k % P.tile.block_k == 0:
        async_load(buffer, pointers + k)
    else:
        columns = k + gl.arange(0, P.panel_depth, gl.SliceLayout(0, pointers.type.layout))
        async_load(buffer, pointers + k, columns[None, :] < P.gemm.k)


@gluon.jit
def _copy_tokens(
    bands: gl.tuple, smem: SmemBuffers, slot: gl.tensor, step: gl.tensor, P: gl.constexpr
) -> None:
    for panel in gl.static_range(P.panels):
        for band in gl.static_range(len(bands)):
            pointers, scale_pointers = bands[band]
            k = step * P.tile.block_k + panel * P.panel_depth
            buffer = smem.tokens[band].index(slot * P.panels + panel).slice(0, pointers.shape[0])
            _copy_panel(buffer, pointers, k, P)
            if P.has_step_scales:
                scales = smem.token_scales[band].index(slot).slice(0, pointers.shape[0])
                async_load(scales, scale_pointers + step)


@gluon.jit
def _copy_weights(
    W: Operand,
    W_TMA: tma.tensor_descriptor,
    smem: SmemBuffers,
    slot: gl.tensor,
    expert: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    P: gl.constexpr,
) -> None:
    buffer, first, k = smem.weights.index(slot), tile * P.tile.block_n, step * P.tile.block_k
    DEPTH: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = by_row(DEPTH, 128 // buffer.dtype.primitive_bitwidth)
    rows = weight_rows(gl.arange(0, P.width, gl.SliceLayout(1, LAYOUT)), tile, P)
    if P.tile.tma:
        PITCH: gl.constexpr = P.gemm.n if P.gemm.interleaved else P.gemm.rows
        full, row = smem.pipeline.full.index(slot), expert * PITCH + first
        mbarrier.expect(full, 128 * P.width)
        box = buffer.reshape(W_TMA.block_shape)
        tma_load(W_TMA, [row // 8, 0, 0, k], full, box)
    elif P.gemm.prepacked:
        chunk = W.data + ((expert.to(gl.int64) * P.steps + step) * P.gemm.rows + first) * DEPTH
        async_load(buffer, _row_pointers(chunk, rows * DEPTH, DEPTH))
    else:
        corner = W.data + (expert.to(gl.int64) * P.gemm.rows + first) * P.gemm.k
        _copy_panel(buffer, _row_pointers(corner, rows * P.gemm.k, DEPTH), k, P)


@gluon.jit
def _copy_weight_scales(
    W: Operand,
    smem: SmemBuffers,
    slot: gl.tensor,
    expert: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    P: gl.constexpr,
) -> None:
    places, first = gl.arange(0, P.scale_count, by_thread()), tile * P.tile.block_n
    if P.gemm.prepacked:
        chunk = (expert.to(gl.int64) * P.steps + step) * (P.gemm.scale_words * P.gemm.rows)
        rows = first + weight_rows(places % P.width, tile, P)
        offsets = chunk + (places // P.width * P.gemm.rows + rows)
    else:
        # A gate row and an up row, or else a row of each consumer.
        rows = first + weight_rows(places * (8 if P.gemm.gated else P.width // 2), tile, P)
        offsets = (expert * P.gemm.rows + rows) // 128 * P.steps + step
    pointers = W.block_scales.to(gl.pointer_type(gl.int32)) + offsets
    async_load(smem.weight_scales.index(slot), pointers)
