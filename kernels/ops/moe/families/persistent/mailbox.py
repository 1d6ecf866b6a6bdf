"""Device code: how the producer tells the consumers what comes next."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.launch import await_previous_kernel, load_early, next_power_of_2
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.families.persistent.ring import (
    Ring,
    await_drained,
    await_filled,
    by_thread,
    new_ring,
    next_turn,
    signal,
    unswizzled,
)
from moetune.kernels.ops.moe.families.persistent.schedule import Item


class Mailbox(NamedTuple):
    """Two items, and for each of their tokens the row of the output, or -1, and the factors."""

    ring: Ring
    items: Any
    rows: Any
    scales: Any
    routing: Any


@gluon.jit
def new_mailbox(P: gl.constexpr) -> Mailbox:
    SHAPE: gl.constexpr = (2, next_power_of_2(P.tile.block_m))
    return Mailbox(
        new_ring(2, 1),
        gl.allocate_shared_memory(gl.int32, [2, 8], unswizzled()),
        gl.allocate_shared_memory(gl.int32, SHAPE, unswizzled()),
        gl.allocate_shared_memory(gl.float32, SHAPE, unswizzled()),
        gl.allocate_shared_memory(gl.float32, SHAPE, unswizzled()),
    )


@gluon.jit
def post(
    mailbox: Mailbox,
    turn: gl.tuple,
    item: Item,
    X: Rows,
    ROUTES: Routes,
    SORTED: Sorted,
    P: gl.constexpr,
) -> gl.tuple:
    """An item with no tokens tells the consumers to end."""
    within = gl.arange(0, mailbox.rows.shape[1], by_thread())
    live, positions = within < item.tokens, item.start + within
    slots = load_early(SORTED.order + positions, P.chip, live)
    routing = load_early(ROUTES.weights + slots, P.chip, live).to(gl.float32)
    scales = routing if P.tile.stage == 1 and P.layer.doweight_stage1 else 1.0
    if P.tile.stage == 2:  # Up to here, it has read only what the sort wrote.
        await_previous_kernel(P.chip)
    if P.gemm.quant == "fp8_token" or P.tile.fp8:
        rows = slots // P.layer.topk if P.tile.stage == 1 else positions
        scales *= gl.load(X.scales + rows, live, 0.0)
    elif P.gemm.quant == "fp8_tensor":
        scales *= gl.load(X.scales + within * 0)
    places = gl.arange(0, 8, by_thread())
    fields = gl.zeros_like(places)
    for place in gl.static_range(len(item)):
        fields = gl.where(places == place, item[place], fields)

    await_drained(mailbox.ring, turn)
    mailbox.items.index(turn[0]).store(fields)
    targets = positions if P.tile.stage == 1 else slots // P.layer.topk if P.tile.atomic else slots
    mailbox.rows.index(turn[0]).store(gl.where(live, targets, -1))
    if P.has_token_scales:
        mailbox.scales.index(turn[0]).store(scales)
    if P.is_weighted_last:
        mailbox.routing.index(turn[0]).store(routing)
    signal(mailbox.ring.filled, turn[0])
    return next_turn(mailbox.ring, turn)


@gluon.jit
def receive(mailbox: Mailbox, turn: gl.tuple) -> Item:
    WHOLE: gl.constexpr = gl.BlockedLayout([8], [32], [4], [0])
    await_filled(mailbox.ring, turn)
    packed, fields = mailbox.items.index(turn[0]).load(WHOLE), ()
    for place in gl.static_range(7):
        fields += (gl.sum(gl.where(gl.arange(0, 8, WHOLE) == place, packed, 0)),)
    return Item(*fields)  # type: ignore[call-arg]
