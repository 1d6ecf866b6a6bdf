"""Device code: the work items, which programs take from a counter as they become free.

An item is `repeat` tiles of one block of tokens. The items that would leave most SMs idle in
the last wave are cut along K into pieces, which are items too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.launch import load_early
from moetune.kernels.ops.moe.device.sort import Sorted, place_tile


class Queue(NamedTuple):
    """`counters` start at zero. `partials` holds the pieces' sums, if tiles can be cut."""

    counters: Any
    partials: Any
    last_row: Any
    group: Any
    repeat: Any


class Schedule(NamedTuple):
    blocks: Any
    whole_items: Any
    pieces: Any
    items: Any


class Item(NamedTuple):
    """`piece` counts through the launch's pieces. A whole item is piece 0 of 1."""

    expert: Any
    start: Any
    tokens: Any
    first_tile: Any
    end_tile: Any
    piece: Any
    pieces: Any


@gluon.jit
def plan_items(SORTED: Sorted, QUEUE: Queue, P: gl.constexpr) -> Schedule:
    blocks = load_early(SORTED.blocks + 3 * QUEUE.last_row, P.chip)
    items = blocks * gl.cdiv(P.tiles, _repeat(QUEUE, P))
    rest = items % P.chip.cu_num
    pieces, least = 1, P.steps
    for count in gl.static_range(2, P.most_pieces + 1):
        # In steps. Each piece's sums take about one step to add.
        cost = gl.cdiv(rest * count, P.chip.cu_num) * (P.steps // count + 2) + count
        is_better = (cost < least) & (rest * count <= P.piece_count)
        pieces, least = gl.where(is_better, count, pieces), gl.where(is_better, cost, least)
    return Schedule(blocks, items - rest, pieces, items + rest * (pieces - 1))


@gluon.jit
def find_item(
    index: gl.tensor, schedule: Schedule, SORTED: Sorted, QUEUE: Queue, P: gl.constexpr
) -> Item:
    piece = gl.maximum(index - schedule.whole_items, 0)
    pieces = gl.where(index < schedule.whole_items, 1, schedule.pieces)
    repeat = _repeat(QUEUE, P)
    block, column = place_tile(
        index - piece + piece // pieces, schedule.blocks, gl.cdiv(P.tiles, repeat), QUEUE.group
    )
    row, first_tile = SORTED.blocks + 3 * block, column * repeat
    end_tile = gl.minimum(first_tile + repeat, P.tiles)
    expert, start = load_early(row, P.chip), load_early(row + 1, P.chip)
    return Item(expert, start, load_early(row + 2, P.chip), first_tile, end_tile, piece, pieces)


@gluon.jit
def step_range(item: Item, P: gl.constexpr) -> gl.tuple:
    if P.most_pieces == 1:
        return 0, P.steps
    else:
        nth = item.piece % item.pieces
        return P.steps * nth // item.pieces, P.steps * (nth + 1) // item.pieces


@gluon.jit
def _repeat(QUEUE: Queue, P: gl.constexpr) -> gl.tensor:
    return QUEUE.repeat if P.tile.repeat > 1 else 1
