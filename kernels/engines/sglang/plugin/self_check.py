"""Runs a loaded layer on SGLang's own kernels and on ours, and refuses it if they disagree."""

import time

import torch
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

from moetune.kernels.engines.common import agreement
from moetune.kernels.engines.sglang.plugin import PLUGIN
from moetune.kernels.engines.sglang.plugin.experts import Experts, operands


def require_agreement(name: str, experts: Experts, weights: TritonMoeQuantInfo) -> None:
    """Raises unless we compute a layer as SGLang does. It also compiles all our kernels for it."""
    plugin_layer, started = experts.plugin_layer, time.perf_counter()
    theirs = [
        experts.stock(tokens, weights, experts.config).hidden_states[rows].cpu()
        for tokens, rows in _calls(experts, weights)
    ]
    stock_s = time.perf_counter() - started
    if weights.w2_weight.is_cuda:
        plugin_layer.warm_up(*operands(plugin_layer.spec, weights), None)
    warm_up_s = time.perf_counter() - started - stock_s
    ours = [
        experts.compute(tokens, weights)[rows].cpu() for tokens, rows in _calls(experts, weights)
    ]
    errors = agreement.errors_of(plugin_layer, ours, theirs)
    seconds = time.perf_counter() - started - warm_up_s, stock_s, warm_up_s
    agreement.Outcome(name, experts.stock.__name__, errors, None, seconds).conclude(PLUGIN)


def _calls(
    experts: Experts, weights: TritonMoeQuantInfo
) -> list[tuple[StandardDispatchOutput, Tensor]]:
    """Fresh calls, since SGLang writes over the tokens, each with a mask of its real rows."""
    plugin_layer, device, calls = experts.plugin_layer, weights.w2_weight.device, []
    spec, sample = plugin_layer.spec, slice(agreement.SAMPLED_EXPERTS)
    factors = [
        each[sample] for each in (weights.w13_weight, weights.w13_scale) if each is not None
    ]
    gain = agreement.gain_of(factors, spec.model_dim)
    # Which experts this rank holds makes no difference, since the ids are local by now.
    local = torch.arange(plugin_layer.global_experts, dtype=torch.int32, device="cpu")
    local[spec.experts :] = -1
    for x, logits, padding in agreement.batches(plugin_layer, spec.model_dim, gain, local):
        best, ids = logits.topk(spec.topk)
        ids = local[ids]
        if spec.experts < plugin_layer.global_experts:  # Only then does SGLang mark padding.
            ids[padding] = -1
        # At top-1 a softmax gives 1, which would hide where the weight is applied.
        routes = StandardTopKOutput(0.75 * best.softmax(1).to(device), ids.to(device), None)
        tokens = x.to(device, experts.config.params_dtype)
        calls.append((StandardDispatchOutput(tokens, None, routes), ~padding.to(device)))
    return calls
