"""Decides which of a model's MoE layers moetune serves, once SGLang has loaded it.

That is before the KV cache is sized and graphs are captured. Declining a layer is to do nothing.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from torch import nn

from moetune.kernels.engines.common import ranks
from moetune.kernels.engines.common.layer import PluginLayer, summary_lines
from moetune.kernels.engines.common.plugin import Unsupported, error_of
from moetune.kernels.engines.sglang.plugin import PLUGIN, self_check, support
from moetune.kernels.engines.sglang.plugin.experts import Experts


def install() -> None:
    """Hooks the end of SGLang's loading. The registry would only log a method that is gone."""
    target = f"{ModelRunner.__module__}.ModelRunner.{ModelRunner.initialize.__name__}"
    HookRegistry.register(target, _after_loading, HookType.AFTER)


def _after_loading(_result: None, runner: ModelRunner, *_args: object, **_kwargs: object) -> None:
    # Newer versions keep a draft model's MoE options apart from its target's, in this context.
    with getattr(runner, "model_context", nullcontext)():
        serve(runner.model, is_loaded=getattr(runner, "startup_weight_load", None) is None)


@torch.no_grad()
def serve(model: nn.Module, *, is_loaded: bool = True) -> None:
    """Gives our kernels every MoE layer that all ranks can serve, and logs the summary."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, FusedMoE)}
    objection = error_of(support.require_plain_deployment)
    if not is_loaded:
        objection = Unsupported("the weights arrive after start-up, too late for the self-check")
    # Ranks have just loaded in step, so this vote shows soon whether one lacks the plug-in.
    objection = _agreed("loaded", objection, ranks.BUILD_PATIENCE_S)
    candidates, served = _Candidates(), []
    for name, layer in layers.items():
        found = objection or error_of(partial(candidates.examine, name, layer))
        if found := objection or _agreed(name, found, ranks.LOAD_PATIENCE_S):
            PLUGIN.decline(found)
        else:
            _runner_of(layer).fused_func = candidates.experts[name]
        served.append(None if found else candidates.experts[name].plugin_layer)
    for line in summary_lines(PLUGIN.title, served, candidates.device):
        PLUGIN.log.info("%s", line)


@dataclass
class _Candidates:
    """The layers that this rank could serve, and the self-check's verdict on each kind of them."""

    experts: dict[str, Experts] = field(default_factory=dict)
    verdicts: dict[tuple[PluginLayer | object, ...], Exception | None] = field(
        default_factory=dict
    )
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def examine(self, name: str, layer: FusedMoE) -> None:
        runner = _runner_of(layer)
        weights, config = _arguments_of_a_call(layer, runner)
        experts = Experts(support.describe_layer(config, weights), config, runner.fused_func)
        tensors = (each for each in vars(weights).values() if isinstance(each, torch.Tensor))
        kind = experts.plugin_layer, experts.stock, *((t.shape, t.dtype) for t in tensors)
        if kind not in self.verdicts:
            check = partial(self_check.require_agreement, name, experts, weights)
            self.verdicts[kind] = error_of(check)
        if objection := self.verdicts[kind]:
            raise objection
        self.experts[name], self.device = experts, weights.w2_weight.device


def _runner_of(layer: FusedMoE) -> MoeRunner:
    # compressed-tensors and Quark keep the runner in their scheme.
    runner = layer.runner or getattr(layer.scheme, "runner", None)
    if runner is None or not runner.runner_backend.is_triton():
        backend = (
            type(layer.quant_method).__name__ if runner is None else runner.runner_backend.value
        )
        raise Unsupported(f"SGLang runs it on {backend}, and not on its Triton runner")
    if runner.fused_func is None:
        raise Unsupported("its tokens come through an all-to-all backend")
    # A draft model may share a layer with its target.
    runner.fused_func = getattr(runner.fused_func, "stock", runner.fused_func)
    return runner


def _arguments_of_a_call(
    layer: FusedMoE, runner: MoeRunner
) -> tuple[TritonMoeQuantInfo, MoeRunnerConfig]:
    """What the layer hands its runner. Asking it spares a reader for each kind of checkpoint."""
    calls = []

    def record(tokens: StandardDispatchOutput, *arguments: object) -> StandardCombineInput:
        calls.append(arguments)
        return StandardCombineInput(tokens.hidden_states)

    config, device = runner.config, next(layer.parameters()).device
    x = torch.zeros((1, config.hidden_size), dtype=config.params_dtype, device=device)
    ids = x.new_zeros((1, config.top_k), dtype=torch.int32)
    stock, runner.fused_func = runner.fused_func, record
    try:
        layer.run_moe_core(
            StandardDispatchOutput(x, None, StandardTopKOutput(ids.float(), ids, x))
        )
    finally:
        runner.fused_func = stock
    if len(calls) != 1:
        raise Unsupported(f"its {type(layer.quant_method).__name__} has a kernel of its own")
    weights, config = calls[0]
    return weights, config


def _agreed(subject: str, objection: Exception | None, patience_s: float) -> Exception | None:
    """The objection of any rank that shares the model's layers, or None if there is none."""
    try:
        if not torch.distributed.is_initialized():
            return objection
        group = get_parallel().tp_group
        if group.world_size == 1:
            return objection
        voters = ranks.Voters(group.cpu_group.get_group_store(), group.rank, group.world_size)
        return ranks.agree(PLUGIN, voters, subject, objection, patience_s)
    except Exception as error:  # The other ranks then time out, and so decline too.
        return objection or error
