"""Runs a loaded layer on vLLM's own kernels and on ours, and refuses it if they disagree.

Both sides run on twins, one after the other, so the layer itself can still go either way.
"""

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
from moetune.kernels.engines.vllm.plugin import PLUGIN, routers
from moetune.kernels.engines.vllm.plugin.experts import our_experts
from moetune.kernels.engines.vllm.plugin.methods import READERS, adopt
from moetune.kernels.engines.vllm.plugin.support import quantises_mxfp4_inputs
from moetune.kernels.engines.vllm.plugin.twins import twin_of
from moetune.kernels.quant import dequantize_weight


def require_agreement(runner: MoERunner, plugin_layer: PluginLayer, server: VllmConfig) -> None:
    """Raises unless we compute a layer as vLLM does. Its weights must be as they were loaded.

    It also compiles every kernel of ours that the layer can launch.
    """
    started, routing = time.perf_counter(), plugin_layer.routing
    with torch.no_grad(), _scratch_workspace(runner):
        batches = _batches(runner, plugin_layer)
        with twin_of(runner) as twin:
            layer = twin.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            stock = type(layer.quant_method.moe_kernel.fused_experts).__name__
            # vLLM's router may not be ready to run yet, and only the batches' logits are free of
            # near-ties. So where more than they decide, both sides are given the routes.
            routes = layer.quant_method.is_monolithic or bool(routing and routing.follows_logits)
            theirs = [_output(twin, batch, server, routes=routes) for batch in batches]
        stock_s = time.perf_counter() - started
        with twin_of(runner) as twin:
            adopt(twin.routed_experts, plugin_layer)
            compile_s = _warm_up(twin)
            ours = [_output(twin, batch, server, routes=routes) for batch in batches]
        # In the output, FP8's rounding would hide a small gap in the weights.
        gap = None if routing is None else routers.routing_gap(runner, routing, batches[-1].x)
    errors = agreement.errors_of(plugin_layer, ours, theirs)
    if errors is not None and quantises_mxfp4_inputs(runner.routed_experts):
        errors = errors._replace(limit=agreement.FP8_LIMIT)
    seconds = time.perf_counter() - started - compile_s, stock_s, compile_s
    agreement.Outcome(runner.layer_name, stock, errors, gap, seconds).conclude(PLUGIN)


def _batches(runner: MoERunner, plugin_layer: PluginLayer) -> Sequence[Batch]:
    layer, config = runner.routed_experts, runner.moe_config
    gain, device = _gain(layer, plugin_layer), _device(runner)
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
    config, sample = layer.moe_config, slice(agreement.SAMPLED_EXPERTS)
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
    return agreement.gain_of(parts, width)


def _warm_up(twin: MoERunner) -> float:
    """Compiles our kernels and returns the seconds taken, which are not the self-check's."""
    started, experts = time.perf_counter(), our_experts(twin.routed_experts)
    if experts is None:
        raise Unsupported("vLLM did not build the experts class that moetune gave it")
    experts.warm_up(twin.router)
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
