"""The table of what the vLLM plug-in serves. Planning a sweep and starting a server both read it.

Each function gives the reason why a layer stays on vLLM's own kernels, or None if it is served.
"""

from typing import NamedTuple

from moetune.kernels.shapes import MoeShape

SIXTEEN_BITS = ("bf16", "fp16")
FP8 = ("fp8_block", "fp8_token", "fp8_tensor")
# The block sizes that the kernels take, where a quantisation has a choice.
BLOCKS = {"fp8_block": (128, 64, 32), "int4_w": (32, 64, 128)}
# vLLM's name for gpt-oss's activation, whose gate and up rows alternate.
INTERLEAVED = "swigluoai"
# Our name for each of vLLM's activations.
ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "relu2_no_mul": "relu2",
    INTERLEAVED: "swiglu",
    "swigluoai_uninterleave": "swiglu",
}


class Method(NamedTuple):
    """One of vLLM's quantisation methods: whose checkpoints it loads, and what we serve of it."""

    toolkit: str
    quants: tuple[str, ...]


# By the name of vLLM's class. A subclass may compute anything, and so needs a row of its own.
METHODS = {
    "UnquantizedFusedMoEMethod": Method("", SIXTEEN_BITS),
    "Fp8MoEMethod": Method("fp8", ("fp8_block", "fp8_tensor")),
    "Fp8PerTensorOnlineMoEMethod": Method("online", ("fp8_tensor",)),
    "Fp8PerBlockOnlineMoEMethod": Method("online", ("fp8_block",)),
    "Fp8PtpcOnlineMoEMethod": Method("online", ("fp8_token",)),
    "GptOssMxfp4MoEMethod": Method("mxfp4", ("mxfp4_w",)),
    "Mxfp4MoEMethod": Method("mxfp4", ("mxfp4_w",)),
    "ModelOptFp8MoEMethod": Method("modelopt", ("fp8_tensor",)),
    "ModelOptNvFp4FusedMoE": Method("modelopt", ("nvfp4_w",)),
    "CompressedTensorsW8A8Fp8MoEMethod": Method("compressed-tensors", FP8),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Method("compressed-tensors", ("nvfp4_w",)),
    "CompressedTensorsWNA16MoEMethod": Method("compressed-tensors", ("int4_w",)),
    "AutoGPTQMoEMethod": Method("gptq", ("int4_w",)),
    "AutoAWQMoEMethod": Method("awq", ("int4_w",)),
}


def toolkit_refusal(toolkit: str, quant: str) -> str | None:
    if any(toolkit == each.toolkit and quant in each.quants for each in METHODS.values()):
        return None
    return f"it is in {toolkit}'s {quant}"


def gpu_refusal(quant: str, arch: str) -> str | None:
    # On Blackwell and on AMD, models read the experts' weights in the stock kernels' layouts.
    least = 89 if quant in FP8 else 80
    if arch in (f"sm_{capability}" for capability in range(least, 91)):
        return None
    return f"{quant} is served on NVIDIA GPUs from sm_{least} to sm_90"


def layer_refusal(shape: MoeShape, *, interleaved: bool) -> str | None:
    """`shape` is a layer as the plug-in would look it up."""
    quant, block = str(shape.quant), shape.quant_block or 1
    if shape.activation not in ACTIVATIONS.values():
        return f"the kernels lack the activation {shape.activation}"
    if interleaved and quant not in (*SIXTEEN_BITS, "mxfp4_w"):
        return f"its {quant} weights have interleaved gate and up rows"
    if quant in BLOCKS and block not in BLOCKS[quant]:
        return f"the kernels lack {quant} in blocks of {block}"
    if shape.model_dim % block or shape.inter_dim % block:
        widths = f"{shape.model_dim} and {shape.inter_dim}"
        return f"{quant} needs widths that are multiples of {block}, not {widths}"
    return None


def int4_refusal(toolkit: str, *, zero_points: bool, reorders: bool) -> str | None:
    if reorders:
        return "its weights have activation ordering"
    if toolkit == "gptq" and zero_points:
        return "it is asymmetric GPTQ"
    if toolkit == "awq" and not zero_points:
        return "it is AWQ without zero points"
    return None
