"""The keys that vLLM asks for: of its own Triton kernels, of AITER, and of our plug-in.

Names in comments are those of vLLM's `model_executor/layers`.
"""

import math
import os
from dataclasses import replace

from moetune.kernels.backends.json_configs.naming import QUANTS_OF_DTYPE
from moetune.kernels.engines.common import refusals
from moetune.kernels.engines.common.keys import (
    ONLINE,
    USE_ANOTHER_SPLIT,
    Layer,
    interleaved,
    is_set,
    require_whole_blocks,
    separated,
    with_ep_topk,
    with_halved_groups,
)
from moetune.kernels.engines.vllm.allow_list import METHODS, planned_refusal
from moetune.kernels.engines.vllm.file_names import dtype_name, file_name, spelled
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import (
    FP4,
    FP8,
    PER_1X32,
    PER_32X32,
    PER_64X64,
    MoeShape,
    padded,
)

SITU_VARIABLE = "VLLM_ROCM_USE_AITER_MOE_SITUV2"
A4W4_VARIABLE = "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4"
FUSION_VARIABLE = "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
# The code of Kimi K3 and Kimi Linear widens their experts to this under tensor parallelism.
NARROWEST_KIMI_EXPERT = 256

_FP8_BLOCKS = {64: PER_64X64, 32: PER_32X32}
# These toolkits' loaders neither pad a shard nor split its scales.
_RIGID_METHODS = ("compressed-tensors", "quark", "modelopt")
# The families whose code heeds FUSION_VARIABLE. Those of the second list do so only without EP.
_FUSING = ("deepseekv2", "deepseekv3", "kimik2", "glm", "qwen3next", "qwen35", "qwen4", "alice")
_FUSING_WITHOUT_EP = ("deepseekv4", "minimaxm3")
# The activations that AITER is given, where they are not those of `AiterExperts`.
_AITER_ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")
_FEWER_ACTIVATIONS = {"mxfp8": ("silu", "swiglu"), "int4_w": ("silu", "situv2")}


def fuses_shared(layer: Layer) -> bool:
    """`resolve_layer_fused_shared_expert`: vLLM fuses only for AITER, and only if told to."""
    checkpoint = layer.checkpoint
    families = _FUSING if layer.shape.ep > 1 else _FUSING + _FUSING_WITHOUT_EP
    is_able = checkpoint.is_of(*families) and not checkpoint.shared_differs
    return is_able and layer.is_on_amd and is_set(FUSION_VARIABLE)


def _as_built(layer: Layer) -> Layer:
    """The layer that the model's code asks vLLM for. In a list of shapes, SiTU stands for Kimi."""
    shape, checkpoint = layer.shape, layer.checkpoint
    is_kimi = checkpoint.is_of("kimik3", "kimilinear")
    is_kimi = is_kimi or (not checkpoint.names and shape.activation == "situv2")
    if is_kimi and shape.ep == 1 and shape.inter_dim < NARROWEST_KIMI_EXPERT:
        return layer._replace(shape=padded(shape, intermediate=NARROWEST_KIMI_EXPERT))
    return layer


def own_key(layer: Layer) -> MoeShape:
    """The key under `--moe-backend triton`, which prefers smaller blocks to padding."""
    layer = _as_built(layer)
    shape = layer.shape
    if shape.quant == "fp8_block":
        shape = _with_fp8_blocks(layer, may_refine=True)
    elif shape.format.integer_weights_only and shape.quant_block:
        shape = _with_integer_groups(layer)
    if shape.quant in ("fp8_block", *QUANTS_OF_DTYPE[dtype_name(shape)]):
        layer.note(f"vLLM asks for {spelled(file_name(shape, '<card>'))}")
    return shape


def _with_fp8_blocks(layer: Layer, *, may_refine: bool) -> MoeShape:
    """`resolve_fp8_moe_weight_block_shape`, for a shard that ends inside a block."""
    shape, method, block = layer.shape, layer.checkpoint.method, layer.shape.quant_block
    if shape.inter_dim % block == shape.model_dim % block == 0:
        return shape
    if method == ONLINE:
        layer.note(
            "vLLM pads a 16-bit checkpoint that it quantises in blocks as it loads. If you serve "
            "an FP8 checkpoint, name that one: its key may differ"
        )
        return padded(shape, intermediate=block, hidden=block)
    if method in _RIGID_METHODS:
        why = f"vLLM loads no such {method} shard: {USE_ANOTHER_SPLIT}"
        return require_whole_blocks(shape, why)
    refined = math.gcd(block, shape.inter_dim, shape.model_dim)
    if may_refine and refined in _FP8_BLOCKS:
        return replace(shape, q_type=_FP8_BLOCKS[refined])
    if not may_refine and refined in _FP8_BLOCKS:
        layer.note("vLLM pads this layer for AITER only under --moe-backend aiter")
    return require_whole_blocks(padded(shape, intermediate=block), "vLLM does not pad that")


def _with_integer_groups(layer: Layer) -> MoeShape:
    method, halved = layer.checkpoint.method, with_halved_groups(layer.shape)
    is_halved = halved != layer.shape
    shape = layer.shape if method in _RIGID_METHODS else halved
    if layer.checkpoint.reorders:
        layer.note("vLLM's Triton kernel lacks activation ordering, so this model reads no file")
    elif method == "awq" or (is_halved and method == "gptq"):
        layer.note("vLLM runs its Triton kernel on this model only with --quantization moe_wna16")
    return require_whole_blocks(shape, f"vLLM loads no such shard: {USE_ANOTHER_SPLIT}")


def aiter_key(layer: Layer) -> MoeShape:
    """The key that `rocm_aiter_fused_experts` asks for, after `maybe_roundup_sizes`."""
    layer = _as_built(layer)
    shape = layer.shape
    # Only the buffer for fused shared experts has a dummy slot.
    dummy_slots = int(shape.shared_experts > 0)
    if reason := _why_not_aiter(layer):
        layer.note(f"warning: vLLM reads no AITER row for this layer: {reason}")
        return with_ep_topk(layer, shape, dummy_slots)
    if shape.format.fp8 and shape.activation == "silu" and shape.act.limit:
        layer.note("vLLM gives AITER a clamped FP8 layer only from AITER v0.1.30 on")
    if shape.format.unquantised:
        shape = padded(shape, intermediate=64 if shape.inter_dim <= 192 else 128)
    elif shape.quant == "fp8_block":
        shape = _with_fp8_blocks(layer, may_refine=False)
    elif shape.quant == "mxfp8":
        shape = replace(shape, gate_mode="interleave")
    elif shape.format.mxfp4:
        shape = _situ_key(layer) if shape.activation == "situv2" else _mxfp4_key(layer)
    if shape.activation != "situv2":  # `aiter_moe_pads` declares only whole tiles of padding.
        hidden, intermediate = shape.hidden_pad // 128 * 128, shape.intermediate_pad // 64 * 64
        shape = replace(shape, hidden_pad=hidden, intermediate_pad=intermediate)
    return with_ep_topk(layer, shape, dummy_slots)


def _why_not_aiter(layer: Layer) -> str | None:
    shape, arch = layer.shape, layer.arch
    if shape.format.weights == "int8":
        return "it runs int8 on its Triton kernel"
    if shape.quant == "int4_w" and arch not in (None, "gfx942"):
        return "it gives AITER int4 only on gfx942"
    if shape.q_type == PER_1X32 and shape.quant != "int4_w" and arch not in (None, "gfx950"):
        return "it gives AITER's fused_moe MX weights only on gfx950"
    if shape.quant == "mxfp4_a8" and layer.checkpoint.method == "quark":
        return "it runs Quark's W4A8 on AITER's Triton kernels, which have no table"
    if shape.quant == "fp8_token" and shape.doweight_stage1:
        return "it calls asm_moe_tkw1, which has no table"
    if layer.checkpoint.is_of("gptoss") and not shape.format.mxfp4:
        return "it gives AITER experts with biases only in MXFP4"
    if shape.quant == "fp16" and shape.act.limit:
        return "it gives AITER a 16-bit clamp only in bf16"
    if shape.use_g1u1:
        is_given = shape.activation in _FEWER_ACTIVATIONS.get(str(shape.quant), _AITER_ACTIVATIONS)
    else:
        is_given = shape.activation == "relu2" and shape.format.mxfp4
    if not is_given:
        activation = f"{'' if shape.use_g1u1 else 'ungated '}{shape.activation}"
        return f"it gives AITER no {shape.quant} layer with {activation}"
    return None


def _mxfp4_key(layer: Layer) -> MoeShape:
    """`mxfp4_round_up_hidden_size_and_intermediate_size`, and `mxfp4_w4a16_extra_kwargs`."""
    shape, checkpoint = layer.shape, layer.checkpoint
    if shape.quant == "mxfp4":
        return separated(padded(shape, intermediate=128, hidden=256))
    # Quark's method does not tell that function its activation.
    alignment = 128 if shape.activation == "silu" and checkpoint.method != "quark" else 256
    shape = padded(shape, intermediate=alignment, hidden=alignment)
    if shape.quant == "mxfp4_w" and _is_gpt_oss(layer):  # `_uses_fixed_mxfp8` spares no other.
        return interleaved(layer, shape)
    shape = replace(shape, intermediate_pad=0)  # Without biases, AITER is not told of it.
    if shape.activation == "relu2":
        return replace(shape, q_dtype_a=shape.dtype, gate_mode="separated")
    if is_set(A4W4_VARIABLE) and checkpoint.is_of("deepseekv41"):
        return separated(shape)
    if is_set(A4W4_VARIABLE) and checkpoint.names:
        layer.note(f"warning: with {A4W4_VARIABLE}=1, vLLM loads no model but DeepSeek-V4.1")
    is_pro_at_tp_8 = (shape.model_dim, shape.inter_dim, shape.expert) == (7168, 384, 384)
    if is_set(FUSION_VARIABLE) and checkpoint.is_of("deepseekv4") and is_pro_at_tp_8:
        layer.note(
            f"warning: with {FUSION_VARIABLE}=1 and --moe-backend aiter, vLLM looks this layer "
            "up in AITER's FHMoE table first, which no backend tunes"
        )
    return interleaved(layer, shape, always_fp8=True)


def _is_gpt_oss(layer: Layer) -> bool:
    """A list of shapes names no model, and there SwiGLU stands for gpt-oss."""
    checkpoint = layer.checkpoint
    return checkpoint.is_of("gptoss") if checkpoint.names else layer.shape.activation == "swiglu"


def _situ_key(layer: Layer) -> MoeShape:
    """`_resolve_situv2_activation`: vLLM sets AITER's own switches from one of its own."""
    shape = layer.shape
    modes = {"a4w4": FP4, "a8w4": FP8, "a16w4": shape.dtype}
    setting = os.environ.get(SITU_VARIABLE, "").lower()
    mode = setting if setting in modes else "a16w4" if setting == "0" else "a4w4"
    if shape.quant != "mxfp4_w":  # The user has chosen.
        mode = "a4w4" if shape.quant == "mxfp4" else "a8w4"
    layer.note(f"these are the keys for {SITU_VARIABLE}={mode}; vLLM ignores AITER_SITUV2_*")
    gate_mode = "interleave" if mode == "a8w4" else "separated"
    shape = padded(shape, intermediate=128, hidden=128)
    return replace(shape, q_dtype_a=modes[mode], gate_mode=gate_mode)


def plugin_key(layer: Layer) -> MoeShape:
    """The key that the plug-in looks up. Raises InputError for a layer that it would decline."""
    reason = _why_stock(layer)
    if reason is None:
        shape = _as_allocated(_as_built(layer))
        reason = refusals.layer_refusal(shape, interleaved=layer.checkpoint.is_of("gptoss"))
    if reason is not None:
        raise InputError(f"the vLLM plug-in leaves this layer to vLLM's own kernels: {reason}")
    if layer.is_on_gpu and (reason := refusals.gpu_refusal(str(shape.quant), str(layer.arch))):
        layer.note(f"warning: the vLLM plug-in serves no such layer on {layer.arch}: {reason}")
    return shape


def _as_allocated(layer: Layer) -> MoeShape:
    """The shape that the plug-in gets, whose weights vLLM has padded for its own kernels."""
    # vLLM applies the routing weight to the input itself.
    shape = replace(layer.shape, doweight_stage1=0)
    is_before_hopper = (layer.arch or "").startswith("sm_8")
    # FlashInfer's CuTe-DSL kernel pads. It needs Hopper, and gpt-oss's biases rule it out.
    is_cute = shape.activation not in ("gelu", "swiglustep") and not _is_gpt_oss(layer)
    if shape.format.unquantised and is_cute and not is_before_hopper:
        shape = padded(shape, intermediate=32)
    elif shape.quant == "fp8_block":
        if layer.checkpoint.method != ONLINE and math.gcd(shape.model_dim, shape.inter_dim) % 32:
            require_whole_blocks(shape, "vLLM pads it only under an explicit --moe-backend")
        shape = _with_fp8_blocks(layer._replace(shape=shape), may_refine=True)
    elif shape.quant == "int4_w":
        require_whole_blocks(shape, "vLLM then runs its own kernel, which --backend vllm tunes")
    elif shape.format.mxfp4:
        # Marlin pads more, but DeepSeek-V4.1's own method takes the width's share back.
        is_wide = is_before_hopper and not layer.checkpoint.is_of("deepseekv41")
        hidden = 256 if is_before_hopper else 1
        shape = padded(shape, intermediate=128 if is_wide else 64, hidden=hidden)
        shape = shape.with_quant("mxfp4_w")
    # The plug-in computes the padding too.
    return replace(shape, hidden_pad=0, intermediate_pad=0)


def _why_stock(layer: Layer) -> str | None:
    """Why the plug-in would decline a layer of any width, as far as a model's config tells."""
    shape, checkpoint, method = layer.shape, layer.checkpoint, layer.checkpoint.method
    if shape.shared_experts:
        return f"{refusals.FUSED_SHARED}, so leave --fuse-shared out"
    if reason := planned_refusal(shape, checkpoint):
        return reason
    # vLLM hands other toolkits' checkpoints on to whichever method fits them.
    quant = "mxfp4_w" if shape.format.mxfp4 else shape.quant  # Hopper has no FP4 activations.
    served = (quant in each.quants for each in METHODS.values() if each.toolkit == method)
    if method in _RIGID_METHODS and not any(served):
        return f"it is in {method}'s {shape.quant}"
    if shape.quant != "int4_w":
        return None
    # vLLM then takes `MoeWNA16Method`, which only `--backend vllm` tunes.
    if method in ("awq", "gptq") and shape.model_dim % 128:
        return f"its hidden size of {shape.model_dim} is no multiple of 128"
    return refusals.int4_refusal(
        method, zero_points=bool(shape.zero_points), reorders=checkpoint.reorders
    )
