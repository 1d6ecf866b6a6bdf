"""The layers that no plug-in serves. Planning a sweep and starting a server both ask here.

Each function gives the reason why a layer stays on the engine's kernels, or None if it may go.
"""

from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import FORMATS, UNNAMED_FORMAT

# The block sizes that the kernels take, where a quantisation has a choice.
BLOCKS = {"fp8_block": (128, 64, 32), "int4_w": (32, 64, 128)}
FUSED_SHARED = "shared experts are fused into the routed ones"


def gpu_refusal(quant: str, arch: str) -> str | None:
    # On Blackwell and on AMD, models read the experts' weights in the stock kernels' layouts.
    least = 89 if FORMATS.get(quant, UNNAMED_FORMAT).fp8 else 80
    if arch in (f"sm_{capability}" for capability in range(least, 91)):
        return None
    return f"{quant} is served on NVIDIA GPUs from sm_{least} to sm_90"


def layer_refusal(shape: MoeShape, *, interleaved: bool) -> str | None:
    """`shape` is a layer as the plug-in would look it up."""
    quant, block = str(shape.quant), shape.quant_block or 1
    if interleaved and not (shape.format.unquantised or quant == "mxfp4_w"):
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
