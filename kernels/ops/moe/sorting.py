"""Host code: chooses and launches one of the sorts."""

from typing import Any

import torch

from moetune.kernels.ops.launch import Constants, cdiv, launch_options, next_power_of_2
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.counting_sort import Runs, merge_runs_kernel, sort_runs_kernel
from moetune.kernels.ops.moe.device.routed_sort import routed_sort_kernel
from moetune.kernels.ops.moe.device.sort import Sorted, sort_kernel
from moetune.kernels.ops.moe.routing import GateSort, route, run_gate
from moetune.kernels.ops.moe.specs import QUEUE_COUNTERS
from moetune.kernels.ops.router.variants import PAIRED

# The slots that a program of a sort takes at a time, and the values that it quantises.
RUN, QUANTISED_AT_ONCE = 512, 8192
# Slots times experts. Above it, one program's histogram takes longer than another launch.
QUICK_HISTOGRAM = 2**17
# Every program of the sort repeats the routing, so beyond these a launch of its own is faster.
MOST_ROUTED_EXPERTS, MOST_ROUTED_SLOTS = 32, 512
ROUTED_TILES = (8, 32, 128)


def sort_slots(call: Call) -> Rows:
    """Routes the tokens if need be, and fills `call.by_expert`. Returns stage 1's input."""
    layer, scores, quantises = call.layer, call.scores, call.layer.format.quantises_activations
    call.by_expert = Sorted(
        order=call.x.new_empty(call.slots, dtype=torch.int32),
        blocks=call.x.new_empty((call.block_count + 1, 3), dtype=torch.int32),
        counters=call.x.new_empty((2, QUEUE_COUNTERS), dtype=torch.int32),
    )
    x = call.new_rows(1) if quantises else Rows(call.x)
    bins = max(next_power_of_2(layer.experts), call.chip.warp_size)
    gate = scores and scores.gate
    if gate and gate.plan.variant.family == PAIRED:
        run_gate(call, GateSort(x, bins))
        return x

    step = min(next_power_of_2(layer.model_dim), QUANTISED_AT_ONCE)
    inputs: dict[str, Any] = dict(
        launch_options(call.chip, warps=8, LAYER=layer),
        ROUTES=call.routes,
        X=call.x,
        QUANTISED=x,
        token_count=call.tokens,
        GLOBAL=call.global_experts,
        BINS=bins,
        STEP=step,
    )
    cuts = {
        "SORTED": call.by_expert,
        "block_m": call.gate_up.block_m,
        "last_row": call.block_count,
    }
    quantised_tokens = call.tokens if quantises else 0
    grid = (1 + layer.experts + quantised_tokens,)
    if scores is not None and gate is None and (height := _routed_tile(call)):
        routed_sort_kernel[grid](
            LOGITS=scores.logits,
            PADDING=scores.padding,
            TERMS=scores.terms,
            TOKEN_IDS=scores.token_ids,
            TOKENS=height,
            ROUTING=Constants(scores.routing),
            **inputs,
            **cuts,
        )
        return x

    route(call)
    if call.slots * max(bins, 64) <= QUICK_HISTOGRAM:
        sort_kernel[grid](SCAN=RUN, **inputs, **cuts)
        return x
    count, rows = cdiv(call.slots, RUN), QUANTISED_AT_ONCE // step
    runs = Runs(*(call.by_expert.order.new_empty((count, size)) for size in (RUN, bins)))
    grid = (count + cdiv(quantised_tokens, rows),)
    sort_runs_kernel[grid](RUNS=runs, RUN=RUN, ROWS=rows, **inputs)
    options = launch_options(call.chip, warps=8)
    merge_runs_kernel[(1 + count,)](RUNS=runs, RUN=RUN, BINS=bins, **cuts, **options)
    return x


def _routed_tile(call: Call) -> int | None:
    """The height of the tile in which the sort routes the tokens itself, if that is faster."""
    if call.global_experts > MOST_ROUTED_EXPERTS:
        return None
    most = MOST_ROUTED_SLOTS // call.layer.topk
    return next((height for height in ROUTED_TILES if call.tokens <= height <= most), None)
