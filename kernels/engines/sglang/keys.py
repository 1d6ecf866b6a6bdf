"""The keys that SGLang 1.0 asks AITER for. Names in comments are those of its `srt/layers`."""

import os
from dataclasses import replace

from moetune.kernels.backends.aiter.keys import SITUV2_SWITCHES
from moetune.kernels.engines.common.keys import Layer, interleaved, separated, with_ep_topk
from moetune.kernels.shapes import FP8, SWIGLU, MoeShape, padded

NO_TRITON_FILES = (
    "no backend writes SGLang's Triton files yet. The vllm backend's look alike, but SGLang "
    "does not find them, and renaming one can give wrong results"
)
# `get_moe_weight_sizes` pads the stored width to this, and MXFP4 stores two values in a byte.
STORED_ALIGNMENT = 128


def aiter_key(layer: Layer) -> MoeShape:
    """The key that `AiterRunnerCore.run` asks for, on the weights from `create_weights`."""
    shape = layer.shape
    if reason := _why_not_aiter(shape):
        layer.note(
            f"warning: SGLang reads no AITER row for this layer: {reason}, and {NO_TRITON_FILES}"
        )
    elif shape.format.mxfp4:
        shape = _mxfp4_key(layer)
    else:
        shape = _fp8_key(layer) if shape.q_dtype_w != shape.dtype else shape
        # `pre_permute_standard_to_aiter` applies the routing weight to the input itself.
        shape = replace(shape, doweight_stage1=0)
    return with_ep_topk(layer, shape, dummy_slots=0)


def _why_not_aiter(shape: MoeShape) -> str | None:
    if shape.format.weights in ("int4", "int8"):
        return "it runs integer weights on its Triton kernel"
    if shape.format.unquantised and shape.inter_dim % STORED_ALIGNMENT:
        return f"it runs a 16-bit width of {shape.inter_dim} on its Triton kernel"
    if shape.format.unquantised and shape.activation == "swiglu":
        return "it runs a 16-bit clamped SwiGLU on its Triton kernel"
    return None


def _fp8_key(layer: Layer) -> MoeShape:
    shape = layer.shape
    if layer.checkpoint.method != "quark":  # AITER is not told of this padding.
        shape = replace(padded(shape, intermediate=STORED_ALIGNMENT), intermediate_pad=0)
    if shape.quant == "mxfp8":
        return replace(shape, act_type=SWIGLU, gate_mode="interleave")
    # A tensor's scale is repeated for each channel.
    return shape.with_quant("fp8_token") if shape.quant == "fp8_tensor" else shape


def _mxfp4_key(layer: Layer) -> MoeShape:
    shape, checkpoint = layer.shape, layer.checkpoint
    if shape.quant == "mxfp4_a8" and checkpoint.method != "quark":  # DeepSeek-V4's `Fp8MoEMethod`
        shape = padded(shape, intermediate=STORED_ALIGNMENT)
        return interleaved(layer, shape, always_fp8=not checkpoint.has_clamp)
    alignment = STORED_ALIGNMENT * (1 if _is_set("SGLANG_AITER_K3_OPT") else 2)
    is_w4a4 = shape.quant == "mxfp4"
    shape = padded(shape, intermediate=alignment, hidden=1 if is_w4a4 else 256)
    if shape.activation == "situv2":
        return _situ_key(shape)
    if not is_w4a4 and (checkpoint.has_clamp or shape.activation == "swiglu"):
        return interleaved(layer, shape)
    return separated(shape)


def _situ_key(shape: MoeShape) -> MoeShape:
    """The key of a SiTU layer, whose activation type SGLang leaves to AITER's own switches."""
    if shape.quant == "mxfp4_w":
        chosen = (dtype for dtype, switch in SITUV2_SWITCHES.items() if _is_set(switch))
        shape = replace(shape, q_dtype_a=next(chosen, shape.dtype))
    return replace(shape, gate_mode="interleave" if shape.q_dtype_a == FP8 else "separated")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
