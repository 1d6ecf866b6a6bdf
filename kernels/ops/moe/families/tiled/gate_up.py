"""Device code: stage 1 gathers, multiplies, activates and quantises. Rows come out sorted."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moetune.kernels.ops.launch import admit_next_kernel, await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.activations import (
    Rows,
    activate,
    adjust,
    quantise_values,
    to_fp8_blocks,
)
from moetune.kernels.ops.moe.device.microscaling import store_mx
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, claim_tile
from moetune.kernels.ops.moe.device.tiles import (
    Band,
    accumulate,
    empty_tiles,
    finish_tile,
    for_fitting_bands,
    load_inputs,
    split_halves,
)
from moetune.kernels.ops.moe.layouts import Operand


class Epilogue(NamedTuple):
    """What only the end of a tile needs. PARTIALS is None unless K is split."""

    ROUTES: Routes
    HIDDEN: Rows
    PARTIALS: Any
    slot_count: Any


@kernel(do_not_specialize=["slot_count", "block_count", "group", "cleared", "admits_down"])
def gate_up_kernel(
    X: Rows,
    W: Operand,
    W_TMA: tl.tensor_descriptor,
    ROUTES: Routes,
    SORTED: Sorted,
    HIDDEN: Rows,
    PARTIALS: tl.tensor,
    OUT: tl.tensor,
    slot_count: tl.tensor,
    block_count: tl.tensor,
    group: tl.tensor,
    cleared: tl.tensor,
    admits_down: tl.tensor,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The grouped gate and up GEMM, with the activation as its epilogue.

    With PARTIALS it is a split-K GEMM along the grid's second axis, and `merge_kernel` finishes.
    It also zeroes the first `cleared` rows of OUT, for a stage 2 that sums atomically.
    """
    await_previous_kernel(CHIP, admits_down != 0)
    columns = tl.cdiv(GEMM.n, TILE.block_n)
    expert, start, count, column = claim_tile(SORTED, block_count, columns, group, CHIP)
    epilogue = Epilogue(ROUTES, HIDDEN, PARTIALS, slot_count)
    args = (X, W, W_TMA, SORTED, epilogue, expert, column * TILE.block_n)
    for_fitting_bands(_gate_up_block, args, start, count, LAYER, GEMM, TILE, CHIP)
    if tl.program_id(1) == 0:
        _clear(OUT, cleared.to(tl.int64) * LAYER.model_dim, 256 * TILE.warps)


@triton.jit
def _clear(OUT: tl.tensor, size: tl.tensor, STEP: tl.constexpr) -> None:
    stride = tl.num_programs(0).to(tl.int64) * STEP
    for first in range(tl.program_id(0).to(tl.int64) * STEP, size, stride):
        offsets = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        tl.store(OUT + offsets, 0.0, offsets < size)


@triton.jit
def _gate_up_block(
    args: tl.tuple,
    bands: tl.tuple,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    X, W, W_TMA, SORTED, epilogue, expert, n = args
    slots, gathered = (), ()
    for band in tl.static_range(len(bands)):
        positions, live = bands[band]
        slots += (tl.load(SORTED.order + positions, live, 0),)
        gathered += (Band((slots[band] // LAYER.topk).to(tl.int64), live),)

    STEPS: tl.constexpr = (GEMM.k + TILE.block_k - 1) // TILE.block_k
    first_step, last_step = 0, STEPS
    if epilogue.PARTIALS is not None:
        first_step = STEPS * tl.program_id(1) // tl.num_programs(1)
        last_step = STEPS * (tl.program_id(1) + 1) // tl.num_programs(1)
    tiles = empty_tiles(bands, GEMM, TILE)
    for step in tl.range(first_step, last_step, num_stages=TILE.num_stages):
        k = step * TILE.block_k
        x = load_inputs(X, gathered, k, GEMM, TILE, CHIP)
        tiles = accumulate(tiles, x, W, W_TMA, expert, n, k, GEMM, TILE, CHIP)
    admit_next_kernel(CHIP)
    for band in tl.static_range(len(bands)):
        _finish_band(args, bands[band], slots[band], tiles[band], LAYER, GEMM, TILE, CHIP)


@triton.jit
def _finish_band(
    args: tl.tuple,
    band: Band,
    slots: tl.tensor,
    acc: tl.tensor,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    X, W, _, _, epilogue, expert, n = args
    ROUTES, HIDDEN, PARTIALS, slot_count = epilogue
    positions, live = band
    acc = finish_tile(acc, X, Band(slots // LAYER.topk, live), W, expert, n, GEMM, TILE)
    gate, up = split_halves(acc, GEMM)
    columns = n + tl.arange(0, TILE.block_n)
    in_range = below(columns, GEMM.n, TILE.block_n)
    rows = expert * GEMM.rows + columns
    if PARTIALS is not None:
        positions += tl.program_id(1).to(tl.int64) * slot_count
        pointers = PARTIALS + positions[:, None] * GEMM.rows + columns[None, :]
        tl.store(pointers, gate, live[:, None] & in_range[None, :])
        if GEMM.gated:
            tl.store(pointers + GEMM.n, up, live[:, None] & in_range[None, :])
    else:
        routing = tl.load(ROUTES.weights + slots, live, 0.0)[:, None]
        gate, up = adjust(gate, up, routing, W, rows[None, :], in_range[None, :], LAYER)
        _store_hidden(activate(gate, up, LAYER, CHIP), HIDDEN, positions, live, n, LAYER)


@kernel(do_not_specialize=["slot_count", "block_count", "splits", "admits_down"])
def merge_kernel(
    PARTIALS: tl.tensor,
    W: Operand,
    ROUTES: Routes,
    SORTED: Sorted,
    HIDDEN: Rows,
    slot_count: tl.tensor,
    block_count: tl.tensor,
    splits: tl.tensor,
    admits_down: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Sums the parts of a split K, and ends stage 1. The grid's second axis cuts a block."""
    expert, start, count, tile = claim_tile(SORTED, block_count, tl.cdiv(GEMM.n, BLOCK_N), 1, CHIP)
    await_previous_kernel(CHIP, admits_down != 0)
    within = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    live, positions = within < count, (start + within).to(tl.int64)
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_range = below(columns, GEMM.n, BLOCK_N)
    gate, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for split in range(splits):
        pointers = PARTIALS + (positions + split * slot_count)[:, None] * GEMM.rows + columns
        gate += tl.load(pointers, live[:, None] & in_range, 0.0)
        if GEMM.gated:
            up += tl.load(pointers + GEMM.n, live[:, None] & in_range, 0.0)
    routing = tl.load(ROUTES.weights + tl.load(SORTED.order + positions, live, 0))[:, None]
    gate, up = adjust(gate, up, routing, W, expert * GEMM.rows + columns, in_range, LAYER)
    _store_hidden(activate(gate, up, LAYER, CHIP), HIDDEN, positions, live, tile * BLOCK_N, LAYER)


@triton.jit
def _store_hidden(
    hidden: tl.tensor,
    HIDDEN: Rows,
    positions: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    """Stores the activation's output, quantised if the tile spans whole quantisation blocks."""
    WIDTH: tl.constexpr = hidden.shape[1]
    STORED: tl.constexpr = HIDDEN.data.dtype.element_ty
    hidden = hidden.to(tl.float16 if LAYER.fp16 else tl.bfloat16)
    if LAYER.format.mx_activations and HIDDEN.scales is not None:
        rows, values = positions[:, None], hidden.to(tl.float32)
        store_mx(HIDDEN, values, rows, live[:, None], n, LAYER.inter_dim, LAYER.format)
    else:
        if LAYER.format.fp8_scaling == "tile" and HIDDEN.scales is not None:
            COUNT: tl.constexpr = LAYER.inter_dim // LAYER.block
            blocks, scales = to_fp8_blocks(hidden.to(tl.float32), LAYER.block, STORED)
            if WIDTH == LAYER.block:
                pointers = HIDDEN.scales + positions * COUNT + n // WIDTH
                tl.store(pointers, scales.reshape(positions.shape), live)
            else:
                places = n // LAYER.block + tl.arange(0, scales.shape[1])[None, :]
                pointers = HIDDEN.scales + positions[:, None] * COUNT + places
                tl.store(pointers, scales, live[:, None] & (places < COUNT))
            hidden = blocks.reshape(positions.shape[0], WIDTH)
        else:
            hidden = quantise_values(hidden, HIDDEN, LAYER.format)
        columns = n + tl.arange(0, WIDTH)[None, :]
        mask = live[:, None] & below(columns, LAYER.inter_dim, WIDTH)
        tl.store(HIDDEN.data + positions[:, None] * LAYER.inter_dim + columns, hidden, mask)
