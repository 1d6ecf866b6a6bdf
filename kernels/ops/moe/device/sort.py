"""The launch that sorts tokens by expert, and quantises them.

A slot is one of a token's top-k choices. `order` lists the slots expert by expert, with no
padding. `blocks` cuts that list into rows of (expert, start, count), with at most `block_m`
slots in each. Spare rows are zeros, and the last row starts with the number of blocks.
The sort also zeroes `counters`, which saves the persistent kernels a launch to clear their queues.

No program waits for another: each expert's program counts for itself how many slots come before
its own. One more program counts them all and cuts the blocks. A long batch takes `counting_sort`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.ops.launch import await_previous_kernel, kernel, load_early
from moetune.kernels.ops.moe import specs
from moetune.kernels.ops.moe.device.activations import Rows, quantise_rows


class Routes(NamedTuple):
    """Each slot's routing weight and global expert, and the map to this rank's experts.

    `scale` multiplies the layer's output. Only the kernel that sums over the experts is given it.
    """

    weights: Tensor
    ids: Tensor
    expert_map: Tensor | None
    scale: float | None = None


class Sorted(NamedTuple):
    order: Tensor
    blocks: Tensor
    counters: Tensor


@triton.jit
def local_experts(
    ROUTES: Routes,
    slots: tl.tensor,
    live: tl.tensor,
    GLOBAL: tl.constexpr,
    LAYER: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tl.tensor:
    """Each slot's expert on this rank, or -1."""
    ids = tl.load(ROUTES.ids + slots, live, -1, cache_modifier=".cg" if EARLY else "")
    return to_local(ROUTES, ids, GLOBAL, LAYER)


@triton.jit
def to_local(
    ROUTES: Routes, ids: tl.tensor, GLOBAL: tl.constexpr, LAYER: tl.constexpr
) -> tl.tensor:
    """Global ids as this rank's, or -1. An id or a map's entry out of range is on no rank."""
    if ROUTES.expert_map is not None:
        ids = tl.load(ROUTES.expert_map + ids, (ids >= 0) & (ids < GLOBAL), -1)
    return tl.where((ids >= 0) & (ids < LAYER.experts), ids, -1).to(tl.int32)


@triton.jit
def claim_tile(
    SORTED: Sorted,
    block_count: tl.tensor,
    columns: tl.tensor,
    group: tl.tensor,
    CHIP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's expert, start, count and column tile."""
    block, column = place_tile(tl.program_id(0), block_count, columns, group)
    row = SORTED.blocks + 3 * block
    expert, start = load_early(row, CHIP), load_early(row + 1, CHIP)
    return expert.to(tl.int64), start, load_early(row + 2, CHIP), column


@triton.jit
def place_tile(
    index: tl.tensor, block_count: tl.tensor, columns: tl.tensor, group: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The block and the column of a tile, in an order in which `group` blocks share a column."""
    first = index // (group * columns) * group
    height = tl.minimum(block_count - first, group)
    within = index % (group * columns)
    return first + within % height, within // height


@kernel(do_not_specialize=["token_count", "block_m", "last_row"])
def sort_kernel(
    ROUTES: Routes,
    SORTED: Sorted,
    X: tl.tensor,
    QUANTISED: Rows,
    token_count: tl.tensor,
    block_m: tl.tensor,
    last_row: tl.tensor,
    GLOBAL: tl.constexpr,
    SCAN: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    await_previous_kernel(CHIP, admits_next=False)
    program, slot_count = tl.program_id(0), token_count * LAYER.topk
    if program == 0:
        counts = tl.zeros((BINS,), tl.int32)
        for first in range(0, slot_count, SCAN):
            experts = _scan(ROUTES, first, slot_count, GLOBAL, SCAN, LAYER)
            counts += tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)
        cut_blocks(counts, SORTED, block_m, last_row)
    elif program <= LAYER.experts:
        _gather_slots(ROUTES, SORTED, program - 1, slot_count, GLOBAL, SCAN, LAYER)
    elif LAYER.format.quantises_activations:
        token = program - 1 - LAYER.experts
        quantise_rows(X, QUANTISED, token, token_count, 1, LAYER.model_dim, STEP, LAYER)


@triton.jit
def cut_blocks(counts: tl.tensor, SORTED: Sorted, block_m: tl.tensor, last_row: tl.tensor) -> None:
    BINS: tl.constexpr = counts.shape[0]
    blocks = tl.cdiv(counts, block_m)
    starts = tl.cumsum(counts) - counts
    rows = SORTED.blocks + 3 * (tl.cumsum(blocks) - blocks)
    for nth in range(tl.max(blocks)):
        tl.store(rows + 3 * nth, tl.arange(0, BINS), nth < blocks)
        tl.store(rows + 3 * nth + 1, starts + nth * block_m, nth < blocks)
        tl.store(rows + 3 * nth + 2, tl.minimum(counts - nth * block_m, block_m), nth < blocks)
    for first in range(3 * tl.sum(blocks), 3 * last_row, BINS):
        spare = first + tl.arange(0, BINS)
        tl.store(SORTED.blocks + spare, 0, spare < 3 * last_row)
    tl.store(SORTED.blocks + 3 * last_row, tl.sum(blocks))
    tl.store(SORTED.counters + tl.arange(0, 2 * specs.QUEUE_COUNTERS), 0)


@triton.jit
def _gather_slots(
    ROUTES: Routes,
    SORTED: Sorted,
    expert: tl.tensor,
    slot_count: tl.tensor,
    GLOBAL: tl.constexpr,
    SCAN: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Writes one expert's slots to `order`.

    Each lane of the scan gets its own stretch of `order`, so the loops need no barrier.
    """
    earlier, found = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
    for first in range(0, slot_count, SCAN):
        experts = _scan(ROUTES, first, slot_count, GLOBAL, SCAN, LAYER)
        earlier += ((experts >= 0) & (experts < expert)).to(tl.int32)
        found += (experts == expert).to(tl.int32)
    positions = tl.sum(earlier) + tl.cumsum(found) - found
    for first in range(0, slot_count, SCAN):
        mine = _scan(ROUTES, first, slot_count, GLOBAL, SCAN, LAYER) == expert
        tl.store(SORTED.order + positions, first + tl.arange(0, SCAN), mine)
        positions += mine.to(tl.int32)


@triton.jit
def _scan(
    ROUTES: Routes,
    first: tl.tensor,
    slot_count: tl.tensor,
    GLOBAL: tl.constexpr,
    SCAN: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    slots = first + tl.arange(0, SCAN)
    return local_experts(ROUTES, slots, slots < slot_count, GLOBAL, LAYER)
