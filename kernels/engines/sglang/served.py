"""The layers that the SGLang plug-in serves. Sweeps and servers both ask here."""

from moetune.kernels.engines.common import refusals
from moetune.kernels.shapes import MoeShape

# The formats that SGLang's Triton runner holds in the layout that our kernels read. The plug-in
# lays nothing out anew, since SGLang updates, moves and exports weights in place.
QUANTS = ("bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor")
OTHER_FORMAT = "only 16-bit and FP8 experts are served under SGLang"


def plugin_refusal(shape: MoeShape) -> str | None:
    """Why a layer, as the plug-in would look it up, stays on SGLang's kernels; or None."""
    if shape.quant not in QUANTS:
        return OTHER_FORMAT
    return refusals.layer_refusal(shape, interleaved=shape.gate_mode == "interleave")
