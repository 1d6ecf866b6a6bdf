"""Describes a vLLM layer in moetune's terms, or says why our kernels cannot compute it.

`allow_list` names the methods and activations that are served, and `options` the server's options.
"""

import re
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.platforms import current_platform

from moetune.kernels.engines.common import refusals
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported, Untuned
from moetune.kernels.engines.vllm.allow_list import ACTIVATIONS, INTERLEAVED, METHODS
from moetune.kernels.engines.vllm.plugin.options import require_plain_deployment
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.quant.nvfp4 import NVFP4_BLOCK
from moetune.kernels.quant.w8a8 import FP8_BLOCK
from moetune.kernels.runtime.dispatch import wants_fixed_order
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.shapes import MAX_ROUTER_EXPERTS, MAX_ROUTER_TOPK
from moetune.kernels.specs import KERNEL_ACTIVATIONS, Routing

EXPERTS_CLASSES = ("RoutedExperts", "GptOssRoutedExperts")
# The parameters that we read, or that mean nothing to any kernel. The last is the router's.
KNOWN_PARAMETERS = re.compile(
    r"w(13|2)_(weight(_packed|_shape|_zero_point|_global_scale|_scale(_inv|_2)?)?"
    r"|input(_global)?_scale|bias|qweight|qzeros|scales)|e_score_correction_bias"
)


class Scheme(NamedTuple):
    """A layer's quantisation. A `block` of 0 is the usual one."""

    quant: str
    block: int = 0
    zero_points: bool = False


def describe_layer(runner: MoERunner, server: VllmConfig) -> PluginLayer:
    """How to serve a layer whose weights have not been laid out. Raises Unsupported."""
    layer, config = runner.routed_experts, runner.moe_config
    require_plain_deployment(server, config)
    if type(layer).__name__ not in EXPERTS_CLASSES:
        raise Unsupported(f"the model has experts of its own, {type(layer).__name__}")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise Unsupported(refusals.FUSED_SHARED)
    if not config.num_local_experts:
        raise Unsupported("this rank holds no expert")
    quant, block, zero_points = _scheme(layer)
    _refuse(refusals.gpu_refusal(quant, _arch()))
    _require_known_parameters(layer)
    spec = LayerSpec(
        model_dim=config.hidden_dim,
        inter_dim=config.intermediate_size_per_partition,
        experts=config.num_local_experts,
        topk=config.experts_per_token,
        quant=quant,
        act=KERNEL_ACTIVATIONS[_activation(config)],
        gated=config.is_act_and_mul,
        fp16=config.in_dtype == torch.float16,
        block=block,
    )
    plugin_layer = PluginLayer(
        spec,
        config.num_experts,
        most_tokens=config.max_num_tokens * config.dp_size * config.pcp_size,
        routing=Routing(runner.router.renormalize) if _can_route(runner) else None,
        table=table_path("moe", None),
        deterministic=wants_fixed_order(),
        zero_points=zero_points,
    )
    interleaved = config.activation.value == INTERLEAVED
    _refuse(refusals.layer_refusal(plugin_layer.shape(1), interleaved=interleaved))
    # On any GPU, this shows a table that cannot be read before the weights are loaded.
    untuned = plugin_layer.row_sources(torch.device(config.device))["untuned"]
    if untuned and _arch() != "sm_90":
        raise Untuned.of("vllm", untuned)
    return plugin_layer


def _refuse(reason: str | None) -> None:
    if reason is not None:
        raise Unsupported(reason)


def _arch() -> str:
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return "" if capability is None else f"sm_{capability.to_int()}"


def _require_known_parameters(layer: RoutedExperts) -> None:
    """Refuses experts with an extra parameter, since they must compute something more."""
    for name, parameter in layer.named_parameters():
        if parameter.numel() and not KNOWN_PARAMETERS.fullmatch(name):
            raise Unsupported(f"the experts have a parameter that moetune does not read, {name}")


def _scheme(layer: RoutedExperts) -> Scheme:
    method, config = layer.quant_method, layer.moe_config
    name = type(method).__name__
    scheme = _fp8_scheme(name, method) or _four_bit_scheme(name, method, config)
    if name == "UnquantizedFusedMoEMethod" and layer.params_dtype == config.in_dtype:
        scheme = Scheme("fp16" if config.in_dtype == torch.float16 else "bf16")
    if scheme is None or scheme.quant not in METHODS[name].quants:
        served = "16 bits, FP8, and MXFP4, NVFP4 or grouped int4 weights"
        raise Unsupported(f"this layer's {name} is none of the quantisations served: {served}")
    return scheme


def _fp8_scheme(name: str, method: Any) -> Scheme | None:
    match name:
        case "Fp8MoEMethod" if method.block_quant:
            for block in refusals.BLOCKS["fp8_block"]:
                if list(method.moe_block_shape) == list(method.scale_block_size) == [block] * 2:
                    return Scheme("fp8_block", block)
        case "CompressedTensorsW8A8Fp8MoEMethod":
            if method.weight_quant.strategy == "tensor":
                return Scheme("fp8_tensor")
            if method.input_quant.dynamic and method.weight_quant.strategy == "channel":
                return Scheme("fp8_token")
            if method.input_quant.dynamic and list(method.weight_block_size) == [FP8_BLOCK] * 2:
                return Scheme("fp8_block")
        case "Fp8MoEMethod" | "ModelOptFp8MoEMethod" | "Fp8PerTensorOnlineMoEMethod":
            return Scheme("fp8_tensor")
        case "Fp8PerBlockOnlineMoEMethod":
            return Scheme("fp8_block")
        case "Fp8PtpcOnlineMoEMethod":
            return Scheme("fp8_token")
    return None


def _four_bit_scheme(name: str, method: Any, config: FusedMoEConfig) -> Scheme | None:
    """A 4-bit method's scheme. Before Blackwell, vLLM too keeps NVFP4's inputs in 16 bits."""
    interleaves = config.activation.value == INTERLEAVED
    match name:
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod" if getattr(method, "activation_key", None):
            raise Unsupported(refusals.QUANTISED_INPUTS)
        # gpt-oss's method clamps under any activation, and Mxfp4MoEMethod never interleaves.
        case "GptOssMxfp4MoEMethod" if interleaves:
            return Scheme("mxfp4_w")
        case "Mxfp4MoEMethod" if not interleaves:
            return Scheme("mxfp4_w")
        case "ModelOptNvFp4FusedMoE" if not method.csf_scales:
            return Scheme("nvfp4_w") if method.quant_config.group_size == NVFP4_BLOCK else None
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Scheme("nvfp4_w")
        case "CompressedTensorsWNA16MoEMethod" if method.input_quant is None:
            return _int4_scheme(
                name,
                method.num_bits,
                method.group_size,
                zero_points=not method.symmetric,
                reorders=method.weight_quant.actorder == "group",
            )
        case "AutoGPTQMoEMethod" | "AutoAWQMoEMethod":
            settings, is_awq = method.quant_config, name == "AutoAWQMoEMethod"
            return _int4_scheme(
                name,
                settings.weight_bits,
                settings.group_size,
                zero_points=settings.zero_point if is_awq else not settings.is_sym,
                reorders=not is_awq and settings.desc_act,
            )
    return None


def _int4_scheme(
    name: str, bits: int, group: int, *, zero_points: bool, reorders: bool
) -> Scheme | None:
    if bits != 4 or group not in refusals.BLOCKS["int4_w"]:
        return None
    toolkit = METHODS[name].toolkit
    _refuse(refusals.int4_refusal(toolkit, zero_points=zero_points, reorders=reorders))
    return Scheme("int4_w", group, zero_points)


def _activation(config: FusedMoEConfig) -> str:
    name = config.activation.value
    if name not in ACTIVATIONS:
        raise Unsupported(f"the kernels lack the activation {name}")
    given = config.swiglu_alpha, config.swiglu_beta, config.swiglu_limit
    act = KERNEL_ACTIVATIONS[ACTIVATIONS[name]]
    computed = (None,) * 3 if act.limit is None else (act.alpha, act.up_offset, act.limit)
    for setting, value, ours in zip(("alpha", "beta", "limit"), given, computed, strict=True):
        # Only gpt-oss's activation has our constants as its defaults.
        if value != ours and not (value is None and name == INTERLEAVED):
            raise Unsupported(f"the kernels lack {name} with swiglu_{setting} {value}")
    return ACTIVATIONS[name]


def _can_route(runner: MoERunner) -> bool:
    """Whether routing is a plain top-k with softmax, whose result only the experts read."""
    router, config = runner.router, runner.moe_config
    return (
        type(router) is FusedTopKRouter
        and router.scoring_func == "softmax"
        and router.eplb_state is None
        and router.top_k == config.experts_per_token <= MAX_ROUTER_TOPK
        and config.num_experts <= MAX_ROUTER_EXPERTS
        and config.dp_size == 1
        and not config.moe_parallel_config.use_all2all_kernels
        and not runner.routed_experts.apply_router_weight_on_input
    )
