"""A seeded MoE layer with one call's inputs, and the verdict on an output."""

import torch

from moetune.kernels.harness.problems import MoeProblem, Routing, torch_dtype
from moetune.kernels.moe.variants import GemmVariant, MoePlan
from moetune.kernels.reference import Numerics
from moetune.kernels.runtime import fused_moe, prepare

QUANTS = ("bf16", "fp16", "fp8_block", "fp8_token", "mxfp4", "mxfp4_w", "mxfp4_a8")


def plan(first, second, ksplit=0, non_temporal=False):
    tiles = GemmVariant.parse(f"moetune_moe1_{first}"), GemmVariant.parse(f"moetune_moe2_{second}")
    return MoePlan(*tiles, ksplit, non_temporal)


class Layer:
    def __init__(self, shape, device, routing=Routing.UNEQUAL, biased=False):
        self.shape, self.problem = shape, MoeProblem(shape, device)
        self.weights, self.inputs = (
            self.problem.weights(),
            self.problem.inputs(shape.token, routing),
        )
        if biased:
            chance = torch.Generator().manual_seed(0)
            w1_bias, w2_bias = (
                torch.randn(weight.shape[:2], generator=chance).to(device)
                for weight in (self.weights.w1, self.weights.w2)
            )
            self.weights = self.weights._replace(w1_bias=w1_bias, w2_bias=w2_bias)

    def error(self, out):
        """Raises WrongResult where `out` breaks the accuracy rules."""
        numerics = Numerics.of(self.shape.quant, torch_dtype(self.shape.dtype))
        return self.problem.judge(self.weights, self.inputs, numerics)(out)

    def arguments(self, **changes):
        weights, inputs = self.weights._asdict(), self.inputs._asdict()
        settings = {
            "activation": self.shape.activation,
            "doweight_stage1": self.shape.doweight_stage1,
        }
        return {**weights, **inputs, **settings, **changes}

    def prepared(self):
        quant, w1, w2, w1_scale, w2_scale, *_ = self.weights
        w1, w2 = prepare(w1, w2, quant=quant, w1_scale=w1_scale, w2_scale=w2_scale)
        return {"w1": w1, "w2": w2}

    def run(self, **changes):
        return fused_moe(**self.arguments(**changes))
