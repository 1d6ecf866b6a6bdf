"""What the plug-in serves of vLLM's activations, quantisation methods and models.

Planning a sweep and starting a server both read these tables.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from moetune.kernels.engines.common.keys import Checkpoint
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import ACTIVATIONS, Activation

# vLLM's names for gpt-oss's activation, whose gate and up rows alternate, and for its like.
INTERLEAVED, UNINTERLEAVED = "swigluoai", "swigluoai_uninterleave"
# The arguments of vLLM's layer that set an activation's constants, and our fields for them.
CONSTANTS = {
    "swiglu_limit": "limit",
    "swiglu_alpha": "alpha",
    "swiglu_beta": "up_offset",
    "activation_situ_beta": "gate_cap",
    "activation_situ_linear_beta": "up_cap",
}


class StockActivation(NamedTuple):
    """One of vLLM's activations, as it is with no constants given.

    All of vLLM's kernels follow the constants in `settable`. They disagree on any other.
    """

    act: Activation
    settable: tuple[str, ...] = ()


STOCK_ACTIVATIONS = {
    "silu": StockActivation(ACTIVATIONS["silu"], ("limit",)),
    "gelu": StockActivation(ACTIVATIONS["gelu"]),
    "gelu_tanh": StockActivation(ACTIVATIONS["gelu_tanh"]),
    "swiglustep": StockActivation(ACTIVATIONS["swiglustep"], ("limit",)),
    "situ": StockActivation(Activation("situv2"), ("gate_cap", "up_cap")),
    INTERLEAVED: StockActivation(ACTIVATIONS["swiglu"]),
    UNINTERLEAVED: StockActivation(Activation("swiglu"), ("limit", "alpha", "up_offset")),
    **{
        f"{kind}_no_mul": StockActivation(ACTIVATIONS[kind])
        for kind in ("silu", "gelu", "gelu_tanh", "relu2")
    },
}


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
    "MarlinMxfp4MoEMethod": Method("mxfp4", ("mxfp4_w",)),  # DeepSeek-V4.1's
    "INCMxfp4MoEMethod": Method("auto-round", ("mxfp4_w",)),
    "ModelOptFp8MoEMethod": Method("modelopt", ("fp8_tensor",)),
    "ModelOptNvFp4FusedMoE": Method("modelopt", ("nvfp4_w",)),
    "CompressedTensorsW8A8Fp8MoEMethod": Method(
        "compressed-tensors", ("fp8_block", "fp8_token", "fp8_tensor")
    ),
    "PackedMxfp4MoEMethod": Method("compressed-tensors", ("mxfp4_w",)),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Method("compressed-tensors", ("mxfp4_w",)),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Method("compressed-tensors", ("mxfp4_w",)),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Method("compressed-tensors", ("nvfp4_w",)),
    "CompressedTensorsWNA16MoEMethod": Method("compressed-tensors", ("int4_w",)),
    "AutoGPTQMoEMethod": Method("gptq", ("int4_w",)),
    "AutoAWQMoEMethod": Method("awq", ("int4_w",)),
}

# The models' own classes that differ only in what surrounds the experts: how weights load, and
# what becomes of the tokens before and after. The self-check sees all that lies between.
EXPERTS_CLASSES = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
OWN_RUNNERS = ("LatentMoERunner", "TransformersMoERunner")
# The MoE blocks that call a 16-bit gate themselves and do nothing to its logits, and its name.
GATES_IN_BLOCKS = {
    "gpt_oss.MLPBlock": "router",
    "mixtral.MixtralMoE": "gate",
    "granitemoe.GraniteMoeMoE": "gate",
}
# How the names of those models start, and of the ones that hand such a gate to vLLM's runner.
GATED_MODELS = (
    *("gptoss", "mixtral", "granitemoe", "qwen", "olmoe", "mistral"),
    *("deepseekv3", "deepseekv4", "kimik2", "glmmoedsa", "glm5next"),
)

TRAINED_QUANTISED = "its 4-bit experts were trained with quantised activations"
# The models that a server refuses for their classes or parameters, by how their names start.
_STOCK_MODELS = {
    ("ergo", "musespark"): "the model normalises each expert's output before the sum",
    ("nemotron4", "nemotronshortcut"): "the model has experts and a MoE runner of its own",
}


def activation_of(name: str, arguments: dict[str, Any]) -> Activation:
    """What vLLM computes for an activation's name and its CONSTANTS. Raises Unsupported."""
    if name not in STOCK_ACTIVATIONS:
        raise Unsupported(f"the kernels lack the activation {name}")
    act, settable = STOCK_ACTIVATIONS[name]
    given: dict[str, Any] = {}
    for argument, field in CONSTANTS.items():
        value = arguments.get(argument)
        if value is None or value == getattr(act, field) or (field == "up_cap" and value <= 0):
            continue
        if field not in settable or (value <= 0 and field != "up_offset"):
            raise Unsupported(f"vLLM's kernels disagree on {name} with {argument} {value}")
        given[field] = float(value)
    return replace(act, **given)


def activation_name(shape: MoeShape) -> str:
    """vLLM's name for a shape's activation."""
    act = shape.act
    if not shape.use_g1u1:
        return f"{INTERLEAVED if act.kind == 'swiglu' else act.kind}_no_mul"
    if act == ACTIVATIONS["swiglu"]:
        return INTERLEAVED
    if act.kind == "swiglu" or act.alpha != 1 or act.up_offset:
        return UNINTERLEAVED
    return "situ" if act.kind == "situv2" else act.kind


def activation_arguments(shape: MoeShape) -> dict[str, float]:
    """The CONSTANTS that go with `activation_name`, where they are not vLLM's defaults."""
    stock = STOCK_ACTIVATIONS.get(activation_name(shape), StockActivation(shape.act))
    values = (
        (argument, field, getattr(shape.act, field)) for argument, field in CONSTANTS.items()
    )
    return {name: value for name, field, value in values if value != getattr(stock.act, field)}


def planned_refusal(shape: MoeShape, checkpoint: Checkpoint) -> str | None:
    """Why a server would refuse a layer's model or activation, as far as a config tells."""
    for names, reason in _STOCK_MODELS.items():
        if checkpoint.is_of(*names):
            return reason
    if shape.format.four_bit and checkpoint.is_of("minimaxm3"):
        return TRAINED_QUANTISED
    try:
        activation_of(activation_name(shape), activation_arguments(shape))
    except Unsupported as refusal:
        return str(refusal)
    return None
