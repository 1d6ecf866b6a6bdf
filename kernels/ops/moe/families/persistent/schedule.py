"""Device code: the work items, which programs take from a counter as they become free.

An item is `repeat` tiles of one block of tokens. The items that would leave most SMs idle in
the last wave are split along K, and each K split is an item too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.launch import load_early
from moetune.kernels.ops.moe.device.sort import Sorted, place_tile


class Queue(NamedTuple):
    """The work queue. `counters` start at zero, and `partials` holds the K splits' sums."""

    counters: Any
    partials: Any
    last_row: Any
    group: Any
    repeat: Any


class Schedule(NamedTuple):
    """A launch's items: first the whole ones, and then the rest in `k_splits` parts each."""

    blocks: Any
    whole_items: Any
    k_splits: Any
    items: Any


class Item(NamedTuple):
    """A unit of work. `k_split` counts through the launch's splits; a whole item is 0 of 1."""

    expert: Any
    start: Any
    tokens: Any
    first_tile: Any
    end_tile: Any
    k_split: Any
    k_splits: Any


@gluon.jit
def plan_items(SORTED: Sorted, QUEUE: Queue, P: gl.constexpr) -> Schedule:
    blocks = load_early(SORTED.blocks + 3 * QUEUE.last_row, P.chip)
    items = blocks * gl.cdiv(P.tiles, _repeat(QUEUE, P))
    rest = items % P.chip.cu_num
    k_splits, least = 1, P.steps
    for count in gl.static_range(2, P.most_k_splits + 1):
        # The cost is in steps. Each split's sums take about one step to add.
        cost = gl.cdiv(rest * count, P.chip.cu_num) * (P.steps // count + 2) + count
        is_better = (cost < least) & (rest * count <= P.k_split_capacity)
        k_splits, least = gl.where(is_better, count, k_splits), gl.where(is_better, cost, least)
    return Schedule(blocks, items - rest, k_splits, items + rest * (k_splits - 1))


@gluon.jit
def find_item(
    index: gl.tensor, schedule: Schedule, SORTED: Sorted, QUEUE: Queue, P: gl.constexpr
) -> Item:
    k_split = gl.maximum(index - schedule.whole_items, 0)
    k_splits = gl.where(index < schedule.whole_items, 1, schedule.k_splits)
    repeat = _repeat(QUEUE, P)
    block, column = place_tile(
        index - k_split + k_split // k_splits,
        schedule.blocks,
        gl.cdiv(P.tiles, repeat),
        QUEUE.group,
    )
    row, first_tile = SORTED.blocks + 3 * block, column * repeat
    end_tile = gl.minimum(first_tile + repeat, P.tiles)
    expert, start = load_early(row, P.chip), load_early(row + 1, P.chip)
    return Item(
        expert, start, load_early(row + 2, P.chip), first_tile, end_tile, k_split, k_splits
    )


@gluon.jit
def step_range(item: Item, P: gl.constexpr) -> gl.tuple:
    if P.most_k_splits == 1:
        return 0, P.steps
    else:
        nth = item.k_split % item.k_splits
        return P.steps * nth // item.k_splits, P.steps * (nth + 1) // item.k_splits


@gluon.jit
def _repeat(QUEUE: Queue, P: gl.constexpr) -> gl.tensor:
    return QUEUE.repeat if P.tile.repeat > 1 else 1
