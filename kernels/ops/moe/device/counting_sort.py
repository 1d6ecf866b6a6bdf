"""The sort of a long batch, in two launches. It fills `Sorted` as `sort` does.

In `sort`, every expert's program reads all the slots. Here a program sorts one *run* of them,
and counts its experts. The second launch moves each run's slots into place, and cuts the blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.ops.launch import await_previous_kernel, kernel
from moetune.kernels.ops.moe.device.activations import Rows, quantise_rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, cut_blocks, local_experts


class Runs(NamedTuple):
    """For each run, the sorted `expert * RUN + place` of its slots, and its experts' counts."""

    keys: Tensor
    counts: Tensor


@kernel(do_not_specialize=["token_count"])
def sort_runs_kernel(
    ROUTES: Routes,
    RUNS: Runs,
    X: tl.tensor,
    QUANTISED: Rows,
    token_count: tl.tensor,
    GLOBAL: tl.constexpr,
    RUN: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Fills RUNS. The programs after the last run quantise ROWS tokens each."""
    await_previous_kernel(CHIP)
    run, slot_count = tl.program_id(0), token_count * LAYER.topk
    run_count = tl.cdiv(slot_count, RUN)
    if run < run_count:
        places = tl.arange(0, RUN)
        slots = run * RUN + places
        experts = local_experts(ROUTES, slots, slots < slot_count, GLOBAL, LAYER)
        counts = tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)
        tl.store(RUNS.counts + run.to(tl.int64) * BINS + tl.arange(0, BINS), counts)
        tl.store(RUNS.keys + slots, tl.sort(tl.where(experts >= 0, experts, BINS) * RUN + places))
    elif LAYER.format.quantises_activations:
        quantise_rows(
            X, QUANTISED, run - run_count, token_count, ROWS, LAYER.model_dim, STEP, LAYER
        )


@kernel(do_not_specialize=["block_m", "last_row"])
def merge_runs_kernel(
    RUNS: Runs,
    SORTED: Sorted,
    block_m: tl.tensor,
    last_row: tl.tensor,
    RUN: tl.constexpr,
    BINS: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The first program cuts the blocks, and each other one places a run."""
    await_previous_kernel(CHIP)
    run = tl.program_id(0) - 1
    slots = run * RUN + tl.arange(0, RUN)
    keys = tl.load(RUNS.keys + slots, run >= 0, 0)
    own = tl.load(RUNS.counts + run.to(tl.int64) * BINS + tl.arange(0, BINS), run >= 0, 0)
    totals, earlier = _sum_counts(RUNS, run, tl.num_programs(0) - 1, BINS)
    if run < 0:
        cut_blocks(totals, SORTED, block_m, last_row)
    else:
        # How far each expert's slots move from their places in the sorted run.
        shifts = tl.cumsum(totals - own) - (totals - own) + earlier
        positions = tl.gather(shifts, keys // RUN % BINS, 0) + tl.arange(0, RUN)
        tl.store(SORTED.order + positions, run * RUN + keys % RUN, keys < BINS * RUN)


@triton.jit
def _sum_counts(
    RUNS: Runs, run: tl.tensor, run_count: tl.tensor, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's slots in all the runs, and in those before this one."""
    HEIGHT: tl.constexpr = max(8192 // BINS, 1)
    totals, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, run_count, HEIGHT):
        runs = first + tl.arange(0, HEIGHT)[:, None]
        pointers = RUNS.counts + runs.to(tl.int64) * BINS + tl.arange(0, BINS)[None, :]
        counts = tl.load(pointers, runs < run_count, 0)
        totals += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(runs < run, counts, 0), 0)
    return totals, earlier
