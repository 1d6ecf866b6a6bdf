"""Host code: fills a call's routes from an engine's logits, or from its gate."""

from typing import NamedTuple

from moetune.kernels.ops.launch import cdiv, launch_options, next_power_of_2
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.gate import gate_kernel
from moetune.kernels.ops.router.launch import (
    multiply,
    new_partials,
    select,
    selection_for,
    splits_at_once,
)
from moetune.kernels.ops.router.selection import Choices
from moetune.kernels.ops.router.variants import PAIRED

# The partial sums that a thread of `gate_kernel` loads at once, and the values that it quantises.
VALUES_PER_THREAD = 32


class GateSort(NamedTuple):
    """Asks a gate's launch to fill `call.by_expert`, and `x` if the layer quantises its input."""

    x: Rows
    bins: int


def route(call: Call) -> None:
    """Fills `call.routes` from `call.scores`, if the caller gave any."""
    if call.scores is None:
        return
    if call.scores.gate is not None:
        return run_gate(call)
    select(call.chip, call.scores, Choices(call.routes.weights, call.routes.ids, call.layer.topk))


def run_gate(call: Call, sort: GateSort | None = None) -> None:
    """Computes the logits and routes by them. Only a PAIRED plan can take a `sort`."""
    assert call.scores is not None
    assert call.scores.gate is not None
    scores, gate, experts = call.scores, call.scores.gate, call.global_experts
    tile, partials = gate.plan.variant, new_partials(gate.plan, scores.logits)
    splits = gate.plan.splits
    if tile.family == PAIRED:
        height, warps = next_power_of_2(call.tokens), tile.warps
    else:
        selection = selection_for(call.tokens, experts, splits)
        height, warps = selection.block_m, selection.warps
    multiply(gate.plan, call.chip, call.x, gate.weight, partials)
    routers = cdiv(call.tokens, height)
    at_once = VALUES_PER_THREAD * warps * call.chip.warp_size
    quantised = sort.x if sort and call.layer.format.quantises_activations else None
    gate_kernel[(routers + (call.tokens if quantised else 0),)](
        X=call.x,
        BIAS=gate.bias,
        PARTIALS=partials,
        LOGITS=scores.logits,
        PADDING=scores.padding,
        TERMS=scores.terms,
        TOKEN_IDS=scores.token_ids,
        ROUTES=call.routes,
        SORTED=call.by_expert if sort else None,
        QUANTISED=quantised,
        token_count=call.tokens,
        splits=splits,
        routers=routers,
        block_m=call.gate_up.block_m,
        last_row=call.block_count,
        GLOBAL=experts,
        TOKENS=height,
        PARTS=splits_at_once(at_once, height, experts, splits),
        BINS=sort.bins if sort else 0,
        STEP=min(next_power_of_2(call.layer.model_dim), at_once),
        **launch_options(call.chip, warps, ROUTING=scores.routing, LAYER=call.layer),
    )
