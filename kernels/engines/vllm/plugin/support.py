"""Describes a vLLM layer in moetune's terms, or says why our kernels cannot compute it.

`allow_list` names the methods and activations that are served, and `options` the server's options.
"""

import re
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.platforms import current_platform

from moetune.kernels.engines.common import refusals
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported, refuse
from moetune.kernels.engines.vllm import allow_list
from moetune.kernels.engines.vllm.allow_list import EXPERTS_CLASSES, INTERLEAVED, METHODS
from moetune.kernels.engines.vllm.plugin.options import require_plain_deployment
from moetune.kernels.engines.vllm.plugin.routers import routing_of
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.quant.nvfp4 import NVFP4_BLOCK
from moetune.kernels.quant.w8a8 import FP8_BLOCK
from moetune.kernels.runtime.dispatch import wants_fixed_order
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.specs import FORMATS, Activation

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
    refuse(refusals.gpu_refusal(quant, _arch()))
    _require_known_parameters(layer)
    if FORMATS[quant].four_bit:
        _require_free_activations(layer, server)
    interleaved = config.activation.value == INTERLEAVED
    spec = LayerSpec(
        model_dim=config.hidden_dim,
        inter_dim=config.intermediate_size_per_partition,
        experts=config.num_local_experts,
        topk=config.experts_per_token,
        quant=quant,
        act=_activation(config),
        gated=config.is_act_and_mul,
        fp16=config.in_dtype == torch.float16,
        block=block,
        # 4-bit rows are reordered as they are laid out.
        interleaved=interleaved and FORMATS[quant].unquantised,
    )
    plugin_layer = PluginLayer(
        spec,
        config.num_experts,
        most_tokens=config.max_num_tokens * config.dp_size * config.pcp_size,
        routing=routing_of(runner, quant),
        table=table_path("moe", None),
        deterministic=wants_fixed_order(),
        zero_points=zero_points,
    )
    refuse(refusals.layer_refusal(plugin_layer.shape(1), interleaved=interleaved))
    plugin_layer.require_rows("vllm", torch.device(config.device), _arch())
    return plugin_layer


def _arch() -> str:
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return "" if capability is None else f"sm_{capability.to_int()}"


def _require_known_parameters(layer: RoutedExperts) -> None:
    """Refuses experts with an extra parameter, since they must compute something more."""
    for name, parameter in layer.named_parameters():
        if parameter.numel() and not KNOWN_PARAMETERS.fullmatch(name):
            raise Unsupported(f"the experts have a parameter that moetune does not read, {name}")


def _require_free_activations(layer: RoutedExperts, server: VllmConfig) -> None:
    """Refuses 4-bit experts whose inputs must be quantised, since ours stay in 16 bits.

    A model's or a checkpoint's choice is only a default, which vLLM's own kernels depart from too.
    """
    if layer.moe_config.qat_activation_key is not None:
        raise Unsupported(allow_list.TRAINED_QUANTISED)
    is_asked_for = (
        getattr(server.model_config, "quantization_config", None) is not None
        or envs.VLLM_STRICT_QUANT_SCHEME
        or layer.activation.value == INTERLEAVED  # gpt-oss has no such default.
    )
    if is_asked_for and quantises_mxfp4_inputs(layer):
        raise Unsupported("the server's options have its MXFP4 experts take quantised activations")


def quantises_mxfp4_inputs(layer: RoutedExperts) -> bool:
    """Whether vLLM's own kernels may quantise the activations of a layer's MXFP4 experts."""
    method = layer.quant_method
    return hasattr(method, "mxfp4_backend") and method.activation_key is not None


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
    """A 4-bit method's scheme. Before Blackwell, vLLM too multiplies no FP4 inputs."""
    interleaves = config.activation.value == INTERLEAVED
    match name:
        # gpt-oss's method clamps under any activation, and the other MXFP4 ones never interleave.
        case _ if name in METHODS and "mxfp4_w" in METHODS[name].quants:
            return Scheme("mxfp4_w") if interleaves == (name == "GptOssMxfp4MoEMethod") else None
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
    refuse(refusals.int4_refusal(toolkit, zero_points=zero_points, reorders=reorders))
    return Scheme("int4_w", group, zero_points)


def _activation(config: FusedMoEConfig) -> Activation:
    arguments = {name: getattr(config, name, None) for name in allow_list.CONSTANTS}
    return allow_list.activation_of(config.activation.value, arguments)
