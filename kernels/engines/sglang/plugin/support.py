"""Describes a loaded SGLang layer in moetune's terms, or says why we cannot compute it."""

from dataclasses import replace

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_schedule, get_spec
from torch import Tensor

from moetune.kernels.buckets import LARGEST_BUCKET
from moetune.kernels.engines.common import refusals
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported, refuse, refuse_any, require_defaults
from moetune.kernels.engines.sglang.served import OTHER_FORMAT, plugin_refusal
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.quant import Scales
from moetune.kernels.runtime.dispatch import wants_fixed_order
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.runtime.tensors import FLOATS, chip_of, require, require_contiguous
from moetune.kernels.runtime.weights import checked_weights
from moetune.kernels.specs import ACTIVATIONS, Activation

# The fields that we read, or that SGLang's Triton runner ignores. Any other must have its default.
CONFIG_FIELDS = (
    "num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "params_dtype",
    "hidden_size", "intermediate_size_per_partition", "activation", "is_gated", "gemm1_alpha",
    "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit", "gate_up_interleaved",
    "apply_router_weight_on_input", "routed_scaling_factor", "inplace", "layer", "layer_id",
    "routing_method_type", "runner_backend",
)  # fmt: skip
WEIGHT_FIELDS = (
    "w13_weight", "w2_weight", "w13_scale", "w2_scale", "a13_scale", "a2_scale", "b13", "b2",
    "use_fp8_w8a8", "per_channel_quant", "block_shape", "w2_block_shape",
    "fuse_swiglu_interleaved",
)  # fmt: skip
# The most requests that SGLang runs at once, unless it is told another number.
MOST_REQUESTS = 4096


def require_plain_deployment() -> None:
    """Refuses the server's options whose effects the self-check cannot see."""
    options = get_exec()
    refuse_any(
        {
            "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
            "results must not depend on the batch, under --enable-deterministic-inference": (
                options.deterministic.enable_deterministic_inference
            ),
            "--enable-torch-compile traces into the experts": options.graph.enable_torch_compile,
            "experts are fetched from the host or from other GPUs as they are needed": (
                options.moe.enable_paged_experts
                or options.moe.kt_weight_path
                or get_parallel().dwdp_size > 1
            ),
        }
    )


def describe_layer(config: MoeRunnerConfig, weights: TritonMoeQuantInfo) -> PluginLayer:
    """How to serve the calls that bring this config and these weights. Raises if we cannot."""
    quant, block = _quant(weights)
    require_defaults(config, CONFIG_FIELDS)
    require_defaults(weights, WEIGHT_FIELDS)
    device = weights.w2_weight.device
    refuse(refusals.gpu_refusal(quant, _arch(device)))
    experts, model_dim, inter_dim = weights.w2_weight.shape
    act = _activation(config)
    is_gpt_oss = act.kind == "swiglu" and config.gate_up_interleaved
    interleaved = bool(is_gpt_oss or weights.fuse_swiglu_interleaved)
    if interleaved and quant not in ("bf16", "fp16"):
        raise Unsupported(f"its {quant} weights have interleaved gate and up rows")
    spec = LayerSpec(
        model_dim=model_dim,
        inter_dim=inter_dim,
        experts=experts,
        topk=config.top_k,
        quant=quant,
        act=act,
        gated=config.is_gated,
        doweight_stage1=config.apply_router_weight_on_input,
        fp16=config.params_dtype == torch.float16,
        block=block,
        interleaved=interleaved,
    )
    plugin_layer = PluginLayer(
        spec,
        config.num_experts,
        most_tokens=_most_tokens(),
        routing=None,
        table=table_path("moe", None),
        deterministic=wants_fixed_order(),
        shared_experts=config.num_fused_shared_experts or 0,
        scale=1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor,
    )
    refuse(plugin_refusal(plugin_layer.shape(1)))
    _require_plain_layout(spec, weights)
    plugin_layer.require_rows("sglang", device, _arch(device))
    return plugin_layer


def _arch(device: torch.device) -> str:
    return chip_of(device).arch


def _most_tokens() -> int:
    """A bound on the tokens of one call: a chunk of prompts, or every request's drafts."""
    schedule = get_schedule()
    if (chunk := schedule.chunked_prefill_size or 0) <= 0:
        return LARGEST_BUCKET
    if schedule.enable_dynamic_chunking:
        chunk = max(2 * chunk, schedule.max_prefill_tokens)
    requests = schedule.max_running_requests or MOST_REQUESTS
    drafts = get_spec().speculative_num_draft_tokens or 1
    return max(chunk * get_parallel().attn_dp_size, requests * drafts)


def _quant(weights: TritonMoeQuantInfo) -> tuple[str, int]:
    """The weights' format, and its block. A block of 0 is the usual one."""
    dtype = weights.w2_weight.dtype
    if dtype in (torch.bfloat16, torch.float16):
        return "bf16" if dtype == torch.bfloat16 else "fp16", 0
    if not weights.use_fp8_w8a8:
        raise Unsupported(OTHER_FORMAT)
    if weights.block_shape is None:
        return "fp8_token" if weights.per_channel_quant else "fp8_tensor", 0
    sides = *weights.block_shape, *(getattr(weights, "w2_block_shape", None) or ())
    if not set(sides) <= set(refusals.BLOCKS["fp8_block"]):
        raise Unsupported(f"the kernels lack fp8_block in blocks of {weights.block_shape}")
    return "fp8_block", min(sides)


def _activation(config: MoeRunnerConfig) -> Activation:
    """What SGLang's Triton runner computes, which reads these constants in each kind's own way."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    match config.activation, config.is_gated:
        case "silu", True if alpha is not None:
            return replace(ACTIVATIONS["swiglu"], alpha=alpha, limit=limit)
        case "silu", True if limit is not None:
            return replace(ACTIVATIONS["swiglustep"], limit=limit)
        case "silu", True:
            return replace(ACTIVATIONS["silu"], limit=config.swiglu_limit)
        case "situ", True:
            usual = ACTIVATIONS["situv2"]
            return replace(usual, gate_cap=alpha or usual.gate_cap, up_cap=limit)
        case ("gelu" | "gelu_tanh", True) | ("silu" | "gelu" | "relu2", False) if limit is None:
            return ACTIVATIONS[config.activation]
    clamped = "" if limit is None else f" with the limit {limit:g}"
    raise Unsupported(f"the kernels lack the activation {config.activation}{clamped}")


def _require_plain_layout(spec: LayerSpec, weights: TritonMoeQuantInfo) -> None:
    """Checks once what `fused_moe` checks on each call."""
    w1, w2 = weights.w13_weight, weights.w2_weight
    first, second = checked_weights(
        w1,
        w2,
        spec.quant,
        _scales(spec, w1, weights.w13_scale, weights.a13_scale),
        _scales(spec, w2, weights.w2_scale, weights.a2_scale),
    )
    if (first.rows, first.block) != (spec.gemm(1).rows, spec.block):
        raise Unsupported("its weights are not of the sizes that its config gives")
    for name, bias, rows in (("b13", weights.b13, first.rows), ("b2", weights.b2, second.rows)):
        if bias is not None:
            require_contiguous(name, require(name, bias, FLOATS, (spec.experts, rows), w1))


def _scales(
    spec: LayerSpec, weight: Tensor, scale: Tensor | None, input_scale: Tensor | None
) -> Scales | None:
    """The scales in the form that `fused_moe` would take."""
    if scale is None:
        return None
    require_contiguous("scale", scale)
    if spec.quant != "fp8_block":
        static = None if input_scale is None else input_scale.reshape(-1)
        return Scales(scale.reshape(len(weight), -1, 1), input_scale=static)
    # Where TP ends a width inside a block, SGLang narrows the blocks along that axis alone.
    for axis in (1, 2):
        if (repeats := weight.shape[axis] // spec.block // scale.shape[axis]) > 1:
            scale = scale.repeat_interleave(repeats, axis)
    return Scales(scale)
