"""Runs a loaded layer on vLLM's own kernels and on ours, and refuses it if they disagree.

Both sides run on twins, one after the other, so the layer itself can still go either way.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from moetune.kernels.engines.common import agreement
from moetune.kernels.engines.common.agreement import Batch
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm.plugin import PLUGIN
from moetune.kernels.engines.vllm.plugin.experts import our_experts
from moetune.kernels.engines.vllm.plugin.methods import READERS, adopt
from moetune.kernels.engines.vllm.plugin.twins import twin_of
from moetune.kernels.ops.router.launch import new_choices, select
from moetune.kernels.ops.router.selection import Choices, Scores
from moetune.kernels.quant import dequantize_weight
from moetune.kernels.runtime.tensors import chip_of

# How many experts' weights are read to estimate the layer's gain.
SAMPLED_EXPERTS = 4


def require_agreement(runner: MoERunner, plugin_layer: PluginLayer, server: VllmConfig) -> None:
    """Raises unless we compute a layer as vLLM does. Its weights must be as they were loaded.

    It also compiles every kernel of ours that the layer can launch.
    """
    started = time.perf_counter()
    with torch.no_grad(), _scratch_workspace(runner):
        batches = _batches(runner, plugin_layer)
        with twin_of(runner) as twin:
            layer = twin.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            stock = type(layer.quant_method.moe_kernel.fused_experts).__name__
            # vLLM's router may not be ready to run yet, so it runs only where it is compared.
            routes = plugin_layer.routing is not None or layer.quant_method.is_monolithic
            theirs = [_output(twin, batch, server, routes=routes) for batch in batches]
        stock_s = time.perf_counter() - started
        with twin_of(runner) as twin:
            adopt(twin.routed_experts, plugin_layer)
            compile_s = _warm_up(twin)
            ours = [_output(twin, batch, server, routes=routes) for batch in batches]
        gap = _routing_gap(runner, plugin_layer, batches[-1])
    errors = agreement.errors_of(plugin_layer, ours, theirs)
    if errors is None:
        raise Unsupported(f"the self-check cannot tell, as {stock} gives only zeros, NaN or inf")
    found = str(errors)
    if plugin_layer.routing is not None:
        found += (
            f", routing weights within {gap:.1e}" if gap < math.inf else ", other experts chosen"
        )
    agrees = errors.are_small and gap <= agreement.ROUTING_LIMIT
    PLUGIN.log.info(
        "moetune: self-check of %s beside %s %s: %s; took %.1f s (vLLM's side %.1f s), "
        "and our warm-up %.1f s",
        runner.layer_name,
        stock,
        "passed" if agrees else "failed",
        found,
        time.perf_counter() - started - compile_s,
        stock_s,
        compile_s,
    )
    if not agrees:
        raise Unsupported(f"the self-check disagrees with {stock}: {found}")


def _batches(runner: MoERunner, plugin_layer: PluginLayer) -> Sequence[Batch]:
    layer, config = runner.routed_experts, runner.moe_config
    gain, device = _gain(layer, plugin_layer), _device(runner)
    if not 0 < gain < math.inf:
        raise Unsupported("the self-check cannot tell, as the weights are zeros, NaN or inf")
    return [
        Batch(
            x.to(device, config.in_dtype),
            logits.to(device, config.router_logits_dtype),
            padding.to(device),
        )
        for x, logits, padding in agreement.batches(
            plugin_layer, config.hidden_dim_unpadded, gain, layer.expert_map
        )
    ]


def _gain(layer: RoutedExperts, plugin_layer: PluginLayer) -> float:
    """About how much larger the first GEMM's outputs are than its inputs."""
    config, sample = layer.moe_config, slice(SAMPLED_EXPERTS)
    if read := READERS.get(type(layer.quant_method).__name__):
        packed, scales, *_ = read(layer, "w13")
        experts, quant = range(plugin_layer.spec.experts)[sample], plugin_layer.spec.quant
        plain = [dequantize_weight(packed[e], scales.of_expert(e), quant) for e in experts]
        parts = [torch.stack(plain)]
    else:
        parts = [layer.w13_weight.data[sample]]
        if parts[0].element_size() == 1:
            scale = getattr(layer, "w13_weight_scale_inv", None)
            parts.append((layer.w13_weight_scale if scale is None else scale).data[sample])
    # What follows these rows and columns may be padding that nothing has written yet.
    width = config.hidden_dim_unpadded
    parts[0] = parts[0][:, : config.intermediate_size_per_partition_unpadded, :width]
    return math.sqrt(width * math.prod(part.float().square().mean().item() for part in parts))


def _warm_up(twin: MoERunner) -> float:
    """Compiles our kernels and returns the seconds taken, which are not the self-check's."""
    started, experts = time.perf_counter(), our_experts(twin.routed_experts)
    if experts is None:
        raise Unsupported("vLLM did not build the experts class that moetune gave it")
    experts.warm_up()
    return time.perf_counter() - started


def _output(twin: MoERunner, batch: Batch, server: VllmConfig, *, routes: bool) -> Tensor:
    """The layer's output on the CPU, without the rows and columns that are padding."""
    context = create_forward_context(None, server, is_padding=batch.padding if routes else None)
    # A loader makes the model's dtype the default, which it is not when requests are served.
    with override_forward_context(context), set_default_torch_dtype(torch.float32):
        if routes:
            out = twin._forward_impl(batch.x.clone(), batch.logits.clone(), None)
        else:
            best, ids = batch.logits.float().topk(twin.moe_config.experts_per_token)
            # At top-1 a softmax gives 1, which would hide where the weight is applied.
            weights = best.softmax(1) * 0.75
            out = twin.routed_experts.forward_modular(batch.x.clone(), weights, ids.int())
    return out[~batch.padding, : twin.moe_config.hidden_dim_unpadded].cpu()


def _routing_gap(runner: MoERunner, plugin_layer: PluginLayer, batch: Batch) -> float:
    """How far our routing weights are from vLLM's. In the output, FP8 would hide a small gap."""
    if plugin_layer.routing is None:
        return 0.0
    theirs = runner.router.select_experts(
        hidden_states=batch.x, router_logits=batch.logits, topk_indices_dtype=torch.int32
    )
    ours = new_choices(batch.logits, plugin_layer.spec.topk)
    scores = Scores(batch.logits, batch.padding, plugin_layer.routing)
    select(chip_of(batch.x.device), scores, ours)
    return agreement.routing_gap(ours, Choices(theirs[0], theirs[1], ours.stride), batch.padding)


def _device(runner: MoERunner) -> torch.device:
    """The layer's GPU. While it is laid out, even offloaded parameters are there."""
    return next(runner.routed_experts.parameters()).device


@contextmanager
def _scratch_workspace(runner: MoERunner) -> Iterator[None]:
    """Lends vLLM's kernels a throwaway workspace, since the server's own never shrinks."""
    kept, workspace._manager = workspace._manager, workspace.WorkspaceManager(_device(runner))
    try:
        with workspace.use_workspace_lane(0):
            yield
    finally:
        workspace._manager = kept
