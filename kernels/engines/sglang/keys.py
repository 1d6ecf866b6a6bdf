"""The keys that SGLang 1.0 asks for: of its own Triton kernel, of our plug-in, and of AITER.

Names in comments are those of its `srt/layers`.
"""

import math
from dataclasses import replace

from moetune.kernels.backends.aiter.keys import SITUV2_SWITCHES
from moetune.kernels.engines.common import refusals
from moetune.kernels.engines.common.keys import (
    USE_ANOTHER_SPLIT,
    Layer,
    Rule,
    interleaved,
    is_set,
    require_whole_blocks,
    separated,
    with_ep_topk,
    with_halved_groups,
)
from moetune.kernels.engines.sglang.file_names import file_name, spelled
from moetune.kernels.engines.sglang.served import plugin_refusal
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, GELU, MoeShape, padded, q_types_by_block
from moetune.kernels.specs import ACTIVATIONS

# `get_moe_weight_sizes` pads the stored width to this, and MXFP4 stores two values in a byte.
STORED_ALIGNMENT = 128
# The FP8 matrix instructions take no fewer values along K.
NARROWEST_FP8_BLOCK = 32

# These toolkits' MXFP4 is loaded by `Mxfp4MoEMethod`, which was written for gpt-oss.
_GPT_OSS_LOADERS = ("mxfp4", "compressed-tensors")
# Unlike `Fp8MoEMethod`, these toolkits' FP8 methods call AITER only per channel, or never.
_PER_CHANNEL_LOADERS = ("compressed-tensors", "quark")
_TRITON_FP8_LOADERS = ("modelopt", "w8a8_fp8")


def own_key(layer: Layer) -> MoeShape:
    """The key on the Triton runner. Its backend derives the blocks of a shard that splits one."""
    layer = _as_loaded(layer)
    shape, method = layer.shape, layer.checkpoint.method
    if advice := _why_not_triton(layer):
        layer.note(f"warning: SGLang reads its Triton files for this layer only {advice}")
    if shape.quant == "fp8_block":
        _fp8_block(layer)
    elif shape.format.integer_weights_only and shape.quant_block:
        shape = shape if method == "compressed-tensors" else with_halved_groups(shape)
        require_whole_blocks(shape, f"SGLang loads no such shard: {USE_ANOTHER_SPLIT}")
    elif shape.format.mxfp4 and method in _GPT_OSS_LOADERS:
        layer.note("SGLang's Triton runner expands MXFP4 weights to bf16")
        shape = replace(padded(shape, intermediate=64), intermediate_pad=0).with_quant("bf16")
    if shape.quant in (name := file_name(shape, "<card>")).quants:
        layer.note(f"SGLang asks for {spelled(name)}")
    return shape


def plugin_key(layer: Layer) -> MoeShape:
    """The key that the plug-in looks up. Raises InputError for a layer that it would decline."""
    layer = _as_loaded(layer)
    shape = layer.shape
    if shape.quant == "fp8_block":  # Repeating the scales makes SGLang's narrow blocks square.
        shape = replace(shape, q_type=q_types_by_block("fp8_block")[_fp8_block(layer)])
    stored = replace(shape, gate_mode="interleave") if layer.checkpoint.is_of("gptoss") else shape
    if reason := plugin_refusal(stored):
        raise InputError(f"the SGLang plug-in leaves this layer to SGLang's own kernels: {reason}")
    if advice := _why_not_triton(layer):
        layer.note(f"warning: the SGLang plug-in serves this layer only {advice}")
    if layer.is_on_gpu and (reason := refusals.gpu_refusal(str(shape.quant), str(layer.arch))):
        layer.note(f"warning: the SGLang plug-in serves no such layer on {layer.arch}: {reason}")
    return shape


def _as_loaded(layer: Layer) -> Layer:
    """The layer on any runner. `Fp8MoEMethod` may turn MX weights into block FP8."""
    shape = layer.shape
    if shape.activation == "gelu_tanh":  # Its Gemma 4 asks for the exact GELU.
        shape = replace(shape, act_type=GELU)
    is_fp4 = (shape.quant, layer.checkpoint.method) == ("mxfp4_a8", "fp8")
    converts_fp8 = layer.arch == "gfx942" or is_set("SGLANG_FORCE_MXFP8_BLOCK_CONVERT")
    if (is_fp4 and is_set("SGLANG_DSV4_FP4_DEQUANT")) or (shape.quant == "mxfp8" and converts_fp8):
        shape = shape.with_quant("fp8_block")
    return layer._replace(shape=shape)


def _fp8_block(layer: Layer) -> int:
    """The block along the width, after `_tp_refined_moe_block_sizes`."""
    shape, checkpoint = layer.shape, layer.checkpoint
    block = math.gcd(shape.quant_block, shape.inter_dim)
    is_refined = checkpoint.method in ("", "fp8", "modelopt") and block >= NARROWEST_FP8_BLOCK
    if checkpoint.is_of("bailingmoev3") and shape.ep == 1 and not layer.is_on_amd:
        why = "SGLang keeps this model's partial block, which no backend tunes"
        require_whole_blocks(shape, f"{why}: {USE_ANOTHER_SPLIT}")
    if not is_refined or shape.model_dim % shape.quant_block:
        require_whole_blocks(shape, f"SGLang loads no such shard: {USE_ANOTHER_SPLIT}")
    return block


def _why_not_triton(layer: Layer) -> str | None:
    """The option that puts a layer on the Triton runner, if `auto` would pick another."""
    shape, checkpoint, arch = layer.shape, layer.checkpoint, layer.arch or "sm_90"
    if checkpoint.method in ("awq", "gptq", "auto-round") and shape.format.integer_weights_only:
        return "under --quantization moe_wna16"
    if layer.is_on_amd:
        is_other = is_set("SGLANG_USE_AITER") and not _why_not_aiter(layer)
        return "without SGLANG_USE_AITER" if is_other else None
    # Marlin's and FlashInfer's kernels come first for these.
    is_other = (
        shape.format.integer_weights_only
        or (shape.format.mxfp4 and checkpoint.is_of("gptoss") and arch == "sm_90")
        or (checkpoint.is_of("nemotronh") and arch not in ("sm_80", "sm_86"))
        or arch.startswith("sm_10")
    )
    return "under --moe-runner-backend triton" if is_other else None


def aiter_key(layer: Layer) -> MoeShape:
    """The key that `AiterRunnerCore.run` asks for, on the weights from `create_weights`."""
    if reason := _why_not_aiter(layer):
        layer.note(f"warning: SGLang reads no AITER row for this layer: {reason}")
        return with_ep_topk(layer, layer.shape, dummy_slots=0)
    layer = _as_loaded(layer)
    if layer.shape.format.mxfp4:
        shape = _mxfp4_key(layer)
    else:
        shape = layer.shape if layer.shape.format.unquantised else _fp8_key(layer)
        # `pre_permute_standard_to_aiter` applies the routing weight to the input itself.
        shape = replace(shape, doweight_stage1=0)
    _note_dropped_clamp(layer, shape)
    return with_ep_topk(layer, shape, dummy_slots=0)


def _why_not_aiter(layer: Layer) -> str | None:
    shape, checkpoint = layer.shape, layer.checkpoint
    if shape.activation == "swiglustep":
        return "it gives AITER no clamp after SiLU"
    if shape.format.mxfp4:
        return _why_not_mxfp4(layer)
    if shape.quant == "mxfp8":
        if shape.act.alpha != ACTIVATIONS["swiglu"].alpha:
            return "it gives AITER MXFP8 only with gpt-oss's clamped SwiGLU"
        return "it gives AITER MXFP8 only on gfx950" if layer.arch == "gfx942" else None
    layers = "such layers"
    if shape.format.weights in ("int4", "int8"):
        layers = "integer weights"
    elif shape.format.unquantised and shape.inter_dim % STORED_ALIGNMENT:
        layers = f"a 16-bit width of {shape.inter_dim}"
    elif shape.format.unquantised and _has_gemm1_constants(layer):
        layers = f"16-bit {shape.activation}"
    elif shape.format.fp8 and _is_triton_fp8(shape, checkpoint.method):
        layers = f"{checkpoint.method}'s {shape.quant}"
    elif not checkpoint.is_of("step5"):
        return None
    return f"it runs {layers} on its Triton kernel, which --backend sglang tunes"


def _has_gemm1_constants(layer: Layer) -> bool:
    """`_aiter_ck_moe_unsupported_reason`. Two models' own defaults keep SwiGLU off gfx942 too."""
    activation = layer.shape.activation
    return activation == "swiglu" or (activation == "situv2" and layer.arch != "gfx942")


def _is_triton_fp8(shape: MoeShape, method: str) -> bool:
    if method in _PER_CHANNEL_LOADERS:
        return shape.quant != "fp8_token"
    # ModelOpt's blocks come only in `MIXED_PRECISION`, which hands them to `Fp8MoEMethod`.
    return method in _TRITON_FP8_LOADERS and shape.quant != "fp8_block"


def _why_not_mxfp4(layer: Layer) -> str | None:
    shape, method = layer.shape, layer.checkpoint.method
    if shape.activation == "relu2":
        return "it runs MXFP4 with relu2 on a kernel that has no table"
    if (method, shape.quant) == ("quark", "mxfp4_w"):
        return "it loads no Quark checkpoint with 16-bit activations"
    if (method, shape.quant, layer.arch) == ("quark", "mxfp4", "gfx942"):
        return "on gfx942 it runs Quark's MXFP4 on a Triton kernel that has no table"
    is_gpt_oss_loader = method in _GPT_OSS_LOADERS or (method, shape.quant) == (
        "quark",
        "mxfp4_a8",
    )
    if is_gpt_oss_loader and shape.activation not in ("swiglu", "situv2"):
        return f"it asks for gpt-oss's SwiGLU on {method}'s {shape.quant}, not {shape.activation}"
    return None


def _fp8_key(layer: Layer) -> MoeShape:
    shape = layer.shape
    if layer.checkpoint.method != "quark":  # AITER is not told of this padding.
        shape = replace(padded(shape, intermediate=STORED_ALIGNMENT), intermediate_pad=0)
    if shape.quant == "mxfp8":
        layer.note("warning: SGLang gives AITER MXFP8 only under --moe-runner-backend aiter")
        return replace(shape, gate_mode="interleave")
    # A tensor's scale is repeated for each channel.
    return shape.with_quant("fp8_token") if shape.quant == "fp8_tensor" else shape


def _mxfp4_key(layer: Layer) -> MoeShape:
    shape, checkpoint = layer.shape, layer.checkpoint
    may_interleave = is_set("SGLANG_USE_AITER_MOE_GU_ITLV", default=True)
    if shape.quant == "mxfp4_a8" and checkpoint.method != "quark":  # `Fp8MoEMethod`
        shape = padded(shape, intermediate=STORED_ALIGNMENT)
        # DeepSeek-V4's code sets `fp8_activations`. Any other model has them unless it clamps.
        is_pinned = checkpoint.is_of("deepseekv41") or not (
            checkpoint.is_of("deepseekv4") or shape.act.limit
        )
        if may_interleave:
            return interleaved(layer, shape, always_fp8=is_pinned)
        return separated(shape)
    is_w4a4 = shape.quant == "mxfp4" and checkpoint.method != "compressed-tensors"
    alignment = 2 * STORED_ALIGNMENT
    if is_set("SGLANG_AITER_K3_OPT") and shape.quant != "mxfp4_a8":
        alignment = 1 if is_w4a4 else STORED_ALIGNMENT
    shape = padded(shape, intermediate=alignment, hidden=1 if is_w4a4 else 256)
    if shape.activation == "situv2":
        return _situ_key(layer, shape, is_w4a4=is_w4a4)
    # MiniMax M3 builds its layer with `gate_up_interleaved=False`.
    may_interleave = may_interleave and not is_w4a4 and not checkpoint.is_of("minimaxm3")
    if may_interleave and (shape.act.limit or shape.gate_mode == "interleave"):
        return interleaved(layer, shape)
    return separated(shape)


def _situ_key(layer: Layer, shape: MoeShape, *, is_w4a4: bool) -> MoeShape:
    """The key of a SiTU layer, whose activation type SGLang leaves to AITER's own switches."""
    if shape.quant == "mxfp4_w":
        chosen = (dtype for dtype, switch in SITUV2_SWITCHES.items() if is_set(switch))
        shape = replace(shape, q_dtype_a=next(chosen, shape.dtype))
    is_separate = is_w4a4 or shape.q_dtype_a == FP4 or layer.arch == "gfx942"
    return replace(shape, gate_mode="separated" if is_separate else "interleave")


def _note_dropped_clamp(layer: Layer, key: MoeShape) -> None:
    drops_clamp = key.format.unquantised or (
        key.quant == "fp8_token" and layer.checkpoint.method in _PER_CHANNEL_LOADERS
    )
    if key.activation == "silu" and key.act.limit and drops_clamp:
        layer.note(
            f"warning: SGLang does not give AITER the clamp of a {key.quant} layer, and so "
            "computes another model. The rows are tuned with the clamp"
        )


RULES: dict[str, Rule] = {
    "sglang": own_key,
    "triton": plugin_key,
    "cpu": plugin_key,
    "aiter": aiter_key,
}
