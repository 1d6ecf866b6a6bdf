"""Builds vLLM's real MoE layers with the plug-in on: on a GPU, or on a CPU that poses as one."""

import logging
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from inspect import unwrap
from unittest.mock import patch

import torch

from moetune.kernels.engines.vllm import plugin
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.reference import RouterTerms, route_reference, routing_reference
from moetune.kernels.specs import Routing
from tests.kernels.engines.vllm.fake_gpu import pretend_gpu
from tests.support.layers import Layer

MOST_TOKENS = 16
CUTLASS_PROBES = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
)


@contextmanager
def running_vllm(device):
    """Gives the lines that the plug-in logs. Whatever it registers is undone afterwards."""
    with ExitStack() as stack:
        if device == "cpu":
            _import_what_needs_extensions_on_a_gpu()
            stack.enter_context(pretend_gpu())
            stack.enter_context(patch.dict(os.environ, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1"))
            stack.enter_context(_routers_in_torch())
            stack.enter_context(patch("torch.accelerator.empty_cache"))
            platform = type(import_module("vllm.platforms").current_platform)
            stack.enter_context(patch.object(platform, "supports_fp8", staticmethod(lambda: True)))
            absent = dict.fromkeys(CUTLASS_PROBES, lambda *_: False)
            stack.enter_context(patch.multiple(torch.ops._C, create=True, **absent))
        from vllm.model_executor.custom_op import op_registry_oot
        from vllm.v1.worker import workspace

        stack.enter_context(patch.dict(op_registry_oot))
        stack.enter_context(patch.dict(torch.nn.modules.module._global_module_registration_hooks))
        manager = workspace.WorkspaceManager(torch.device(device))
        stack.enter_context(patch.object(workspace, "_manager", manager))
        lines = []
        stack.enter_context(
            patch.object(plugin.PLUGIN.log, "handle", lambda r: lines.append(r.getMessage()))
        )
        plugin.PLUGIN.log.setLevel(logging.INFO)
        plugin.PLUGIN._warned.clear()
        import_module(f"{plugin.__name__}.verdicts").kinds.clear()
        import_module(f"{plugin.__name__}.runner")._unreported.clear()
        yield lines


def _import_what_needs_extensions_on_a_gpu():
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR"):
        import_module("vllm.model_executor.models.gpt_oss")
        import_module("vllm.model_executor.model_loader")


@contextmanager
def _routers_in_torch():
    """vLLM's grouped router has a path in torch. Our twin stands in for the others' kernels."""
    grouped = import_module("vllm.model_executor.layers.fused_moe.router.grouped_topk_router")
    operators = {
        "topk_softmax": partial(_top_k, "softmax"),
        "topk_sigmoid": partial(_top_k, "sigmoid"),
        "topk_hash_softplus_sqrt": _softplus_top_k,
    }
    with (
        patch.multiple("vllm._custom_ops", **operators),
        patch.dict(os.environ, VLLM_USE_FUSED_MOE_GROUPED_TOPK="0"),
        patch.object(grouped, "grouped_topk", unwrap(grouped.grouped_topk)),
    ):
        yield


def _top_k(scoring, weights, ids, _, logits, renormalize, bias=None, scale=1.0, is_padding=None):
    routing = Routing(renormalize, scoring, scale=scale)
    weights[:], ids[:] = routing_reference(logits, ids.size(1), routing, RouterTerms(bias))


def _softplus_top_k(weights, ids, _, logits, renormalize, scale, bias, tokens, table, **named):
    first = named["image_sentinel_lo"]
    images = (first, first + 4) if first else None
    routing = Routing(renormalize, "sqrtsoftplus", scale=scale, image_ids=images)
    terms = RouterTerms(bias, None, table, named["bias_vl"])
    weights[:], ids[:] = routing_reference(logits, ids.size(1), routing, terms, tokens)


def checkpoint(method, **settings):
    """A function that makes the quantisation config, once vLLM can be imported."""

    def make():
        from vllm.model_executor.layers.quantization import get_quantization_config

        return get_quantization_config(method).from_config({"quant_method": method, **settings})

    return make


class VllmLayer:
    """One rank of a layer, as vLLM's factory builds it and its loaders fill it."""

    def __init__(self, shape, device, ranks=1, rank=0, ep=False, server=None, **options):
        from vllm.config import SchedulerConfig, set_current_vllm_config
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        from moetune.kernels.engines.vllm import stock

        batches = SchedulerConfig.default_factory(
            max_model_len=MOST_TOKENS, max_num_batched_tokens=MOST_TOKENS, max_num_seqs=1
        )
        self.config = stock.server_config(device, expert_parallel=ep, scheduler_config=batches)
        if server:
            server(self.config)
        with torch.device(device):
            torch.empty(0)  # torch lists its factories on first use, which must precede the poison
        options = {"reduce_results": False, **options}
        with set_current_vllm_config(self.config), torch.device(device), poisoned_allocations():
            self.runner = stock.build_layer(shape, ranks, rank, **options)
            record_metadata_for_reloading(self.runner)  # as a model's loader does
        self.method = self.runner.routed_experts.quant_method

    @property
    def awaits_weights(self):
        """Whether the plug-in has no objection so far, and will check the layer once loaded."""
        return "process_weights_after_loading" in vars(self.method)

    @property
    def is_served(self):
        return self.method.experts_cls.__name__ == "MoetuneExperts"

    def load(self, weights, finish=True):
        from vllm.config import set_current_vllm_config

        from moetune.kernels.engines.vllm import stock

        with set_current_vllm_config(self.config):
            stock.load_weights(self.runner.routed_experts, weights)
        if finish:
            self.runner.process_weights_after_loading()
        return self

    def __call__(self, x, logits, padding=None, **more):
        from vllm.forward_context import get_forward_context, set_forward_context

        with set_forward_context(None, self.config), poisoned_allocations():
            get_forward_context().is_padding = padding
            return self.runner(x, logits, **more)


class RoutedLayer(Layer):
    """A seeded layer whose routes come from logits."""

    def __init__(self, shape, device, biased=False):
        super().__init__(shape, device, biased=biased)
        chance = torch.Generator().manual_seed(0)
        self.x = self.inputs.x
        self.logits = torch.randn(shape.token, shape.expert, generator=chance).to(self.x)
        self.route(*route_reference(self.logits.float(), shape.topk))

    def route(self, weights, ids):
        self.inputs = self.inputs._replace(topk_weights=weights, topk_ids=ids)
