"""Device code: how the producer tells the consumers what comes next."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.launch import await_previous_kernel, load_early, padded_size
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.output import scaled
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.families.persistent.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    await_empty,
    await_full,
    by_thread,
    new_pipeline,
    signal,
    unswizzled,
)
from moetune.kernels.ops.moe.families.persistent.schedule import Item


class Mailbox(NamedTuple):
    """Room for two items. Each token has its output row or -1, its scale and routing weight."""

    pipeline: Pipeline
    items: Any
    rows: Any
    scales: Any
    routing: Any


@gluon.jit
def new_mailbox(P: gl.constexpr) -> Mailbox:
    SHAPE: gl.constexpr = (2, padded_size(P.tile.block_m))
    return Mailbox(
        new_pipeline(2, 1),
        gl.allocate_shared_memory(gl.int32, [2, 8], unswizzled()),
        gl.allocate_shared_memory(gl.int32, SHAPE, unswizzled()),
        gl.allocate_shared_memory(gl.float32, SHAPE, unswizzled()),
        gl.allocate_shared_memory(gl.float32, SHAPE, unswizzled()),
    )


@gluon.jit
def post(
    mailbox: Mailbox,
    state: PipelineState,
    item: Item,
    X: Rows,
    ROUTES: Routes,
    SORTED: Sorted,
    P: gl.constexpr,
) -> PipelineState:
    """Sends an item to the consumers. One with no tokens tells them to end."""
    within = gl.arange(0, mailbox.rows.shape[1], by_thread())
    live, positions = within < item.tokens, item.start + within
    slots = load_early(SORTED.order + positions, P.chip, live)
    routing = load_early(ROUTES.weights + slots, P.chip, live).to(gl.float32)
    scales = routing if P.tile.stage == 1 and P.layer.doweight_stage1 else 1.0
    if P.tile.stage == 2:  # Up to here, it has read only what the sort wrote.
        await_previous_kernel(P.chip)
    if P.gemm.format.fp8_scaling == "row" or P.tile.fp8:
        rows = slots // P.layer.topk if P.tile.stage == 1 else positions
        scales *= gl.load(X.scales + rows, live, 0.0)
    elif P.gemm.format.fp8_scaling == "tensor":
        scales *= gl.load(X.scales + within * 0)
    places = gl.arange(0, 8, by_thread())
    fields = gl.zeros_like(places)
    for place in gl.static_range(len(item)):
        fields = gl.where(places == place, item[place], fields)

    await_empty(mailbox.pipeline, state)
    mailbox.items.index(state.index).store(fields)
    targets = positions if P.tile.stage == 1 else slots // P.layer.topk if P.tile.atomic else slots
    mailbox.rows.index(state.index).store(gl.where(live, targets, -1))
    if P.has_token_scales:
        mailbox.scales.index(state.index).store(scales)
    if P.is_weighted_last:
        if P.layer.doweight_stage1:
            routing = gl.zeros_like(routing) + 1.0
        mailbox.routing.index(state.index).store(scaled(routing, ROUTES))
    signal(mailbox.pipeline.full, state.index)
    return advance(mailbox.pipeline, state)


@gluon.jit
def receive(mailbox: Mailbox, state: PipelineState) -> Item:
    WHOLE: gl.constexpr = gl.BlockedLayout([8], [32], [4], [0])
    await_full(mailbox.pipeline, state)
    packed, fields = mailbox.items.index(state.index).load(WHOLE), ()
    for place in gl.static_range(7):
        fields += (gl.sum(gl.where(gl.arange(0, 8, WHOLE) == place, packed, 0)),)
    return Item(*fields)  # type: ignore[call-arg]
