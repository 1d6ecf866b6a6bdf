"""vLLM's activations and quantisation methods that the plug-in serves.

Planning a sweep and starting a server both read these tables.
"""

from typing import NamedTuple

from moetune.kernels.shapes import MoeShape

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


def activation_name(shape: MoeShape) -> str:
    """vLLM's name for a shape's activation."""
    name = INTERLEAVED if shape.activation == "swiglu" else shape.activation
    return name if shape.use_g1u1 else f"{name}_no_mul"


class Method(NamedTuple):
    """One of vLLM's quantisation methods: whose checkpoints it loads, and what we serve of it."""

    toolkit: str
    quants: tuple[str, ...]


# By the name of vLLM's class. A subclass may compute anything, and so needs a row of its own.
METHODS = {
    "UnquantizedFusedMoEMethod": Method("", ("bf16", "fp16")),
    "Fp8MoEMethod": Method("fp8", ("fp8_block", "fp8_tensor")),
    "Fp8PerTensorOnlineMoEMethod": Method("online", ("fp8_tensor",)),
    "Fp8PerBlockOnlineMoEMethod": Method("online", ("fp8_block",)),
    "Fp8PtpcOnlineMoEMethod": Method("online", ("fp8_token",)),
    "GptOssMxfp4MoEMethod": Method("mxfp4", ("mxfp4_w",)),
    "Mxfp4MoEMethod": Method("mxfp4", ("mxfp4_w",)),
    "ModelOptFp8MoEMethod": Method("modelopt", ("fp8_tensor",)),
    "ModelOptNvFp4FusedMoE": Method("modelopt", ("nvfp4_w",)),
    "CompressedTensorsW8A8Fp8MoEMethod": Method(
        "compressed-tensors", ("fp8_block", "fp8_token", "fp8_tensor")
    ),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Method("compressed-tensors", ("nvfp4_w",)),
    "CompressedTensorsWNA16MoEMethod": Method("compressed-tensors", ("int4_w",)),
    "AutoGPTQMoEMethod": Method("gptq", ("int4_w",)),
    "AutoAWQMoEMethod": Method("awq", ("int4_w",)),
}
