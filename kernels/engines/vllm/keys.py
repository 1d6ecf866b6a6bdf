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
    Layer,
    interleaved,
    require_whole_blocks,
    separated,
    with_ep_topk,
)
from moetune.kernels.engines.vllm.allow_list import METHODS
from moetune.kernels.engines.vllm.file_names import dtype_name, file_name, spelled
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import (
    FP4,
    FP8,
    PER_1X32,
    PER_1X64,
    PER_32X32,
    PER_64X64,
    MoeShape,
    padded,
)

SITU_VARIABLE = "VLLM_ROCM_USE_AITER_MOE_SITUV2"
# Kimi K3's model code widens its experts to this under tensor parallelism.
NARROWEST_SITU_EXPERT = 256

_FP8_BLOCKS = {64: PER_64X64, 32: PER_32X32}
_INTEGER_GROUPS = {64: PER_1X64, 32: PER_1X32}
# These toolkits' loaders neither pad a shard nor split its scales.
_RIGID_METHODS = ("compressed-tensors", "quark", "modelopt")
_USE_ANOTHER_SPLIT = "use a smaller --tp, or split by --ep"


def own_key(layer: Layer) -> MoeShape:
    """The key under `--moe-backend triton`, which prefers smaller blocks to padding."""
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
        return require_whole_blocks(
            shape, f"vLLM loads no such {method} shard: {_USE_ANOTHER_SPLIT}"
        )
    refined = math.gcd(block, shape.inter_dim, shape.model_dim)
    if may_refine and refined in _FP8_BLOCKS:
        return replace(shape, q_type=_FP8_BLOCKS[refined])
    if not may_refine and refined in _FP8_BLOCKS:
        layer.note("vLLM pads this layer for AITER only under --moe-backend aiter")
    return require_whole_blocks(padded(shape, intermediate=block), "vLLM does not pad that")


def _with_integer_groups(layer: Layer) -> MoeShape:
    """The shape after `MoeWNA16Method` has halved its group until that divides the shard."""
    shape, method = layer.shape, layer.checkpoint.method
    group = math.gcd(shape.quant_block, shape.inter_dim, shape.model_dim)
    is_halved = group in _INTEGER_GROUPS and group < shape.quant_block
    if is_halved and method not in _RIGID_METHODS:
        shape = replace(shape, q_type=_INTEGER_GROUPS[group])
    if layer.checkpoint.reorders:
        layer.note("vLLM's Triton kernel lacks activation ordering, so this model reads no file")
    elif method == "awq" or (is_halved and method == "gptq"):
        layer.note("vLLM runs its Triton kernel on this model only with --quantization moe_wna16")
    return require_whole_blocks(shape, f"vLLM loads no such shard: {_USE_ANOTHER_SPLIT}")


def aiter_key(layer: Layer) -> MoeShape:
    """The key that `rocm_aiter_fused_experts` asks for, after `maybe_roundup_sizes`."""
    if reason := _why_not_aiter(layer):
        layer.note(f"warning: vLLM reads no AITER row for this layer: {reason}")
    shape = layer.shape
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
    # Only the buffer for fused shared experts has a dummy slot.
    return with_ep_topk(layer, shape, dummy_slots=int(shape.shared_experts > 0))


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
    return None


def _mxfp4_key(layer: Layer) -> MoeShape:
    """`mxfp4_round_up_hidden_size_and_intermediate_size`, and `mxfp4_w4a16_extra_kwargs`."""
    shape, checkpoint = layer.shape, layer.checkpoint
    if shape.quant == "mxfp4":
        return separated(padded(shape, intermediate=128, hidden=256))
    # Any other model's `Mxfp4MoEMethod` sets AITER's bound for FP8 activations to 0.
    is_gpt_oss = checkpoint.model_type in ("", "gpt_oss")
    is_gpt_oss = is_gpt_oss and (shape.quant, shape.activation) == ("mxfp4_w", "swiglu")
    keeps_bound = is_gpt_oss or checkpoint.method == "quark"
    alignment = 128 if shape.activation == "silu" and not keeps_bound else 256
    shape = padded(shape, intermediate=alignment, hidden=alignment)
    if not is_gpt_oss:  # Without biases, AITER is not told of this padding.
        shape = replace(shape, intermediate_pad=0)
    return interleaved(layer, shape, always_fp8=not keeps_bound)


def _situ_key(layer: Layer) -> MoeShape:
    """`_resolve_situv2_activation`: vLLM sets AITER's own switches from one of its own."""
    shape = layer.shape
    modes = {"a4w4": FP4, "a8w4": FP8, "a16w4": shape.dtype}
    setting = os.environ.get(SITU_VARIABLE, "").lower()
    mode = setting if setting in modes else "a16w4" if setting == "0" else "a4w4"
    if shape.quant != "mxfp4_w":  # The user has chosen.
        mode = "a4w4" if shape.quant == "mxfp4" else "a8w4"
    layer.note(f"these are the keys for {SITU_VARIABLE}={mode}; vLLM ignores AITER_SITUV2_*")
    if shape.ep == 1 and shape.inter_dim < NARROWEST_SITU_EXPERT:
        shape = padded(shape, intermediate=NARROWEST_SITU_EXPERT)
    gate_mode = "interleave" if mode == "a8w4" else "separated"
    shape = padded(shape, intermediate=128, hidden=128)
    return replace(shape, q_dtype_a=modes[mode], gate_mode=gate_mode)


def plugin_key(layer: Layer) -> MoeShape:
    """The key that the plug-in looks up. Raises InputError for a layer that it would decline."""
    reason = _why_stock(layer)
    if reason is None:
        shape = _as_allocated(layer)
        is_gpt_oss = layer.checkpoint.model_type == "gpt_oss"
        reason = refusals.layer_refusal(shape, interleaved=is_gpt_oss)
    if reason is not None:
        raise InputError(f"the vLLM plug-in leaves this layer to vLLM's own kernels: {reason}")
    is_gpu = (layer.arch or "").startswith(("sm_", "gfx"))
    if is_gpu and (reason := refusals.gpu_refusal(str(shape.quant), str(layer.arch))):
        layer.note(f"warning: the vLLM plug-in serves no such layer on {layer.arch}: {reason}")
    return shape


def _as_allocated(layer: Layer) -> MoeShape:
    """The shape that the plug-in gets, whose weights vLLM has padded for its own kernels."""
    # vLLM applies the routing weight to the input itself.
    shape = replace(layer.shape, doweight_stage1=0)
    is_before_hopper = (layer.arch or "").startswith("sm_8")
    # A list of shapes names no model, and there SwiGLU stands for gpt-oss.
    is_gpt_oss = shape.activation == "swiglu" and layer.checkpoint.model_type in ("", "gpt_oss")
    # FlashInfer's CuTe-DSL kernel pads. It needs Hopper, and gpt-oss's biases rule it out.
    if shape.format.unquantised and not (is_gpt_oss or is_before_hopper):
        shape = padded(shape, intermediate=32)
    elif shape.quant == "fp8_block":
        if layer.checkpoint.method != ONLINE and math.gcd(shape.model_dim, shape.inter_dim) % 32:
            require_whole_blocks(shape, "vLLM pads it only under an explicit --moe-backend")
        shape = _with_fp8_blocks(layer._replace(shape=shape), may_refine=True)
    elif shape.quant == "int4_w":
        require_whole_blocks(shape, "vLLM then runs its own kernel, which --backend vllm tunes")
    elif shape.format.mxfp4:
        shape = (
            padded(shape, intermediate=128, hidden=256)  # for Marlin
            if is_before_hopper
            else padded(shape, intermediate=64)
        )
        shape = shape.with_quant("mxfp4_w")
    # The plug-in computes the padding too.
    return replace(shape, hidden_pad=0, intermediate_pad=0)


def _why_stock(layer: Layer) -> str | None:
    """Why the plug-in would decline a layer of any width, as far as a model's config tells."""
    shape, checkpoint, method = layer.shape, layer.checkpoint, layer.checkpoint.method
    if shape.shared_experts:
        return f"{refusals.FUSED_SHARED}, so leave --fuse-shared out"
    if checkpoint.has_clamp and shape.activation != "swiglu":
        return f"its {shape.activation} is clamped (swiglu_limit)"
    if shape.format.mxfp4 and checkpoint.model_type.startswith("deepseek_v4"):
        return refusals.QUANTISED_INPUTS
    # vLLM hands other toolkits' checkpoints on to whichever method fits them.
    served = (shape.quant in each.quants for each in METHODS.values() if each.toolkit == method)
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
