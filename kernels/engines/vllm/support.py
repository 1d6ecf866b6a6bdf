"""Which of vLLM's MoE layers moetune's kernels compute exactly as vLLM's would.

Each rule lists what is known to be right, so that anything new in vLLM is refused.
"""

from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.platforms import current_platform

from moetune.kernels.engines.served import ServedLayer
from moetune.kernels.engines.vllm import Unsupported
from moetune.kernels.moe.specs import FP8_QUANTS, LayerSpec
from moetune.kernels.quant import FP8_BLOCK, NVFP4_BLOCK
from moetune.kernels.reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from moetune.kernels.runtime.dispatch import wants_fixed_order
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.runtime.tensors import HALVES
from moetune.kernels.shapes import MAX_ROUTER_EXPERTS, MAX_ROUTER_TOPK

# vLLM's name for gpt-oss's activation, whose gate and up rows alternate.
INTERLEAVED = "swigluoai"
ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "relu2_no_mul": "relu2",
    INTERLEAVED: "swiglu",
    "swigluoai_uninterleave": "swiglu",
}
EXPERTS_CLASSES = ("RoutedExperts", "GptOssRoutedExperts")
# These hand over unquantised tokens in a plain list.
ALL_TO_ALLS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_v2")
# These loaders bring weights that another process has laid out for its own kernels.
PROCESSED_LOAD_FORMATS = ("ipc_cache", "modelexpress")
INT4_GROUPS = (32, 64, 128)
FP8_BLOCKS = (128, 64, 32)
# Before Hopper, only these are served without rows, and only in their usual block. The others'
# default has been checked and timed on an H100 alone.
SERVED_UNTUNED = ("bf16", "fp16", "fp8_block", "fp8_token", "mxfp4_w")


class Scheme(NamedTuple):
    """A layer's quantisation. A `block` of 0 is the usual one."""

    quant: str
    block: int = 0
    zero_points: bool = False


def served_layer(runner: MoERunner) -> ServedLayer:
    """How to serve a layer whose weights are allocated but not loaded. Raises Unsupported."""
    layer, config = runner.routed_experts, runner.moe_config
    _require_plain_deployment(config)
    if type(layer).__name__ not in EXPERTS_CLASSES:
        raise Unsupported(f"the model has experts of its own, {type(layer).__name__}")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise Unsupported("shared experts are fused into the routed ones")
    quant, block, zero_points = _scheme(layer)
    _require_gpu(quant)
    spec = LayerSpec(
        model_dim=config.hidden_dim,
        inter_dim=config.intermediate_size_per_partition,
        experts=config.num_local_experts,
        topk=config.experts_per_token,
        quant=quant,
        activation=_activation(config, quant),
        gated=config.is_act_and_mul,
        fp16=config.in_dtype == torch.float16,
        block=block,
    )
    block = spec.block or 1
    if spec.model_dim % block or spec.inter_dim % block:
        widths = f"{spec.model_dim} and {spec.inter_dim}"
        raise Unsupported(f"{quant} needs widths that are multiples of {block}, not {widths}")
    if not spec.experts:
        raise Unsupported("this rank holds no expert")
    served = ServedLayer(
        spec,
        config.num_experts,
        most_tokens=config.max_num_tokens * config.dp_size * config.pcp_size,
        renormalise=runner.router.renormalize if _can_route(runner) else None,
        table=table_path("moe", None),
        deterministic=wants_fixed_order(),
        zero_points=zero_points,
    )
    needs_rows = quant not in SERVED_UNTUNED or spec.gemm(1).narrow_blocks
    if needs_rows and current_platform.get_device_capability().to_int() < 90:
        _require_rows(served, torch.device(config.device))
    return served


def _require_rows(served: ServedLayer, device: torch.device) -> None:
    """A sweep holds each row to the reference on this kind of GPU, and compares it with stock."""
    if untuned := served.row_sources(device)["untuned"]:
        blocks = f" in blocks of {served.spec.block}" if served.spec.block else ""
        raise Unsupported(
            f"{served.spec.quant}{blocks} is served before Hopper only from tuned rows, and there "
            f"are none for {','.join(map(str, untuned))} tokens; tune the model with `moetune "
            "sweep MODEL --backend triton --engine vllm`, and set MOETUNE_CONFIG_FMOE"
        )


def _require_plain_deployment(config: FusedMoEConfig) -> None:
    server, parallel = get_current_vllm_config(), config.moe_parallel_config
    load_format = server.load_config.load_format
    exchanges = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    refusals = {
        f"--moe-backend {config.moe_backend} was asked for": config.moe_backend != "auto",
        "LoRA is enabled": config.is_lora_enabled,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "elastic expert parallelism is enabled": server.parallel_config.enable_elastic_ep,
        f"--load-format {load_format} brings weights in another kernel's layout": (
            load_format in PROCESSED_LOAD_FORMATS
        ),
        f"the all-to-all backend {parallel.all2all_backend} has a format of its own": (
            exchanges and parallel.all2all_backend not in ALL_TO_ALLS
        ),
        "the model was trained with quantised activations": config.qat_activation_key is not None,
        f"the activations are {config.in_dtype}": config.in_dtype not in HALVES,
    }
    for reason, applies in refusals.items():
        if applies:
            raise Unsupported(reason)


def _require_gpu(quant: str) -> None:
    # On Blackwell and on AMD, models read the experts' weights in the stock kernels' layouts.
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    least = 89 if quant in FP8_QUANTS else 80
    if capability is None or not least <= capability.to_int() <= 90:
        raise Unsupported(f"{quant} is served on NVIDIA GPUs from sm_{least} to sm_90")


def _scheme(layer: RoutedExperts) -> Scheme:
    """By the method's exact class, since a subclass may compute anything."""
    method, config = layer.quant_method, layer.moe_config
    name = type(method).__name__
    if name == "UnquantizedFusedMoEMethod" and layer.params_dtype == config.in_dtype:
        return Scheme("fp16" if config.in_dtype == torch.float16 else "bf16")
    if scheme := _fp8_scheme(name, method) or _four_bit_scheme(name, method, config):
        return scheme
    served = "16 bits, FP8, and MXFP4, NVFP4 or grouped int4 weights"
    raise Unsupported(f"this layer's {name} is none of the quantisations served: {served}")


def _fp8_scheme(name: str, method: Any) -> Scheme | None:
    match name:
        case "Fp8MoEMethod" if method.block_quant:
            for block in FP8_BLOCKS:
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
    """Before Blackwell, vLLM too leaves NVFP4's activations in 16 bits."""
    interleaves = config.activation.value == INTERLEAVED
    match name:
        # gpt-oss's method clamps whatever the activation, and the other never interleaves.
        case "GptOssMxfp4MoEMethod" if interleaves:
            return Scheme("mxfp4_w")
        case "Mxfp4MoEMethod" if not interleaves and method.activation_key is None:
            return Scheme("mxfp4_w")
        case "ModelOptNvFp4FusedMoE" if not method.csf_scales:
            return Scheme("nvfp4_w") if method.quant_config.group_size == NVFP4_BLOCK else None
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Scheme("nvfp4_w")
        case "CompressedTensorsWNA16MoEMethod" if method.input_quant is None:
            if method.weight_quant.actorder != "group":
                return _int4_scheme(method.num_bits, method.group_size, not method.symmetric)
        case "AutoGPTQMoEMethod" if (
            method.quant_config.is_sym and not method.quant_config.desc_act
        ):
            return _int4_scheme(method.quant_config.weight_bits, method.quant_config.group_size)
        case "AutoAWQMoEMethod" if method.quant_config.zero_point:
            settings = method.quant_config
            return _int4_scheme(settings.weight_bits, settings.group_size, zero_points=True)
    return None


def _int4_scheme(bits: int, group: int, zero_points: bool = False) -> Scheme | None:
    return Scheme("int4_w", group, zero_points) if bits == 4 and group in INT4_GROUPS else None


def _activation(config: FusedMoEConfig, quant: str) -> str:
    name = config.activation.value
    if name not in ACTIVATIONS:
        raise Unsupported(f"the kernels lack the activation {name}")
    if name == INTERLEAVED and quant not in ("bf16", "fp16", "mxfp4_w"):
        raise Unsupported(f"its {quant} weights have interleaved gate and up rows")
    given = config.swiglu_alpha, config.swiglu_beta, config.swiglu_limit
    computed = (SWIGLU_ALPHA, 1.0, SWIGLU_LIMIT) if ACTIVATIONS[name] == "swiglu" else (None,) * 3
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
