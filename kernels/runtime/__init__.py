"""Runs moetune's own kernels as a tuned table says. Needs only torch and, on a GPU, Triton."""

from moetune.kernels.quant import Scales
from moetune.kernels.runtime.moe import fused_moe
from moetune.kernels.runtime.router import grounded_top2, route
from moetune.kernels.runtime.weights import PreparedWeight, prepare
from moetune.kernels.specs import Activation

__all__ = [
    "Activation",
    "PreparedWeight",
    "Scales",
    "fused_moe",
    "grounded_top2",
    "prepare",
    "route",
]
