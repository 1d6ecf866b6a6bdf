"""Takes a layer's gate from vLLM, so that our kernels run from the hidden states on.

Some models hand their gate to the runner. Others call it themselves, in code that vLLM compiles
once for all batch sizes. There the gate passes its input on, and the runner computes the logits.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import GateLinear, MoERunner

from moetune.kernels.backends.triton.logs import gate_line
from moetune.kernels.engines.common import ranks
from moetune.kernels.engines.common.gates import PluginGate, gate_plans, require_agreement
from moetune.kernels.engines.common.plugin import Unsupported, error_of, refuse_any
from moetune.kernels.engines.vllm.allow_list import GATES_IN_BLOCKS
from moetune.kernels.engines.vllm.plugin import PLUGIN
from moetune.kernels.engines.vllm.plugin.experts import MoetuneExperts
from moetune.kernels.engines.vllm.plugin.routers import terms_of
from moetune.kernels.engines.vllm.plugin.verdicts import agreed
from moetune.kernels.runtime.tables import table_path


class CallingBlock(NamedTuple):
    """A model's MoE block that calls its gate itself, and the config that it was built under."""

    module: nn.Module
    gate: nn.Module
    server: VllmConfig


class DeferredGate(GateLinear):
    """Returns the hidden states in place of their logits, which the runner then computes."""

    def forward(self, x: Tensor) -> Any:
        return (x, None) if self.return_bias else x


class NoRows(Unsupported):
    """The usual reason to leave a gate to vLLM, and so not worth a warning."""


def calling_block(module: nn.Module) -> CallingBlock | None:
    """The module that has just been given a runner, if it is a block whose gate we can take."""
    name = f"{type(module).__module__.rpartition('.')[2]}.{type(module).__name__}"
    gate = module._modules.get(GATES_IN_BLOCKS.get(name, ""))
    return None if gate is None else CallingBlock(module, gate, get_current_vllm_config())


def take(
    runner: MoERunner, experts: MoetuneExperts, block: CallingBlock | None
) -> PluginGate | None:
    """The loaded layer's gate, if all ranks have the same rows for it and it passes the check."""
    taken: list[PluginGate] = []
    objection = error_of(lambda: taken.append(_checked(runner, experts, block)))
    # Other plans sum in another order, so ranks would choose differently at a near-tie.
    plans = str([gate.plans for gate in taken])
    if objection := agreed(runner, "gate", objection, ranks.LOAD_PATIENCE_S, terms=plans):
        if not isinstance(objection, NoRows):
            PLUGIN.warn_once("the gate to vLLM", objection)
        return None
    if block is not None:
        block.gate.__class__ = DeferredGate
        # vLLM keys its compiled graphs by this, and they now lack the gate's GEMM.
        block.server.additional_config.setdefault("moetune_gates", []).append(runner.layer_name)
    return taken[0]


def stock_logits(linear: nn.Module, x: Tensor) -> Tensor:
    logits = GateLinear.forward(linear, x)
    return logits[0] if isinstance(logits, tuple) else logits


def summary_lines(gates: Sequence[PluginGate | None]) -> Iterator[str]:
    counts = Counter(tuple(gate.plans) for gate in gates if gate)
    for buckets, count in counts.items():
        yield gate_line(count, len(gates), buckets, table_path("router", None))


@torch.no_grad()
def _checked(runner: MoERunner, experts: MoetuneExperts, block: CallingBlock | None) -> PluginGate:
    layer, config = experts.plugin_layer, runner.moe_config
    device = torch.device(config.device)
    if not (plans := gate_plans(layer, device)):
        raise NoRows("the router table has no row for it")
    linear: Any = runner.gate if block is None else block.gate
    if type(linear) is not GateLinear or runner._fse_fuse_gate:
        raise Unsupported("the model computes its logits in a way of its own")
    # A sweep races torch's GEMM, so its rows say nothing where vLLM has a faster one.
    theirs_up_to = linear.LL_BF16_MAX_TOKENS if linear.allow_ll_bf16_gemm else 0
    if not (plans := {bucket: plan for bucket, plan in plans.items() if bucket > theirs_up_to}):
        raise NoRows("vLLM has its low-latency GEMM for those token counts")
    if layer.routing is None or config.pcp_size > 1:
        raise Unsupported("vLLM routes these layers")
    refuse_any(
        {
            "its weights are not in the model's 16-bit type": (
                not linear.is_unquantized or linear.weight.dtype != config.in_dtype
            ),
            "the experts' input is padded": config.hidden_dim != linear.input_size,
        }
    )
    chance = torch.Generator().manual_seed(0)
    x = torch.randn(max(plans), config.hidden_dim, generator=chance, device="cpu")
    x = x.to(device, config.in_dtype)
    theirs = stock_logits(linear, x) if block is None else _logits_in(block.module, x)
    gate, terms = PluginGate(linear, plans, theirs.dtype), terms_of(runner.router, layer.routing)
    require_agreement(gate, layer, terms, x, theirs, experts.route_and_apply)
    return gate


def _logits_in(block: nn.Module, x: Tensor) -> Tensor:
    """The logits that a block hands to its runner, so that any step after the gate shows."""
    handed = []

    def runner(hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        if not hidden_states.equal(x):
            raise Unsupported("the gate and the experts have different inputs")
        handed.append(router_logits)
        return hidden_states

    vars(block)["experts"] = runner
    try:
        block(x)
    finally:
        del vars(block)["experts"]
    return handed[0]
