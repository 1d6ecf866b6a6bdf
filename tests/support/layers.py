"""A seeded MoE layer with one call's inputs, and a check of its output."""

from dataclasses import replace

import torch

from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.harness.problems import (
    STATIC_ACTIVATION_SCALE,
    MoeProblem,
    Routes,
    as_checkpointed,
    torch_dtype,
)
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import plain_operand, prepacked_operand, prepared_operand
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.variants import GemmVariant
from moetune.kernels.reference import Numerics
from moetune.kernels.runtime import fused_moe, prepare
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import quant_columns
from moetune.kernels.specs import ACTIVATIONS, Activation

# Each is a format's name. After a slash come an unusual block, and `z` for zero points.
QUANTS = (
    "bf16", "fp16", "fp8_block", "fp8_block/64", "fp8_token", "fp8_tensor",
    "mxfp4", "mxfp4_w", "mxfp4_a8", "nvfp4_w", "int4_w", "int4_w/128z",
)  # fmt: skip
# Their constants are low, so that inputs of a usual size tell each from its likes.
NEWER_ACTIVATIONS = (
    Activation("silu", limit=1.5),
    Activation("swiglu", alpha=1.2, limit=2.0, up_offset=0.5),
    Activation("swiglustep", limit=1.0),
    Activation("gelu_tanh"),
    Activation("situv2", gate_cap=2.0, up_cap=3.0),
)


def in_quant(shape, name):
    quant, _, block = name.partition("/")
    columns = quant_columns(quant, shape.dtype, int(block.rstrip("z")) if block else None)
    return replace(shape, **columns, zero_points=int(block.endswith("z")))


def in_whole_blocks(shape):
    block = shape.quant_block or 1
    model_dim, inter_dim = (
        -(-width // block) * block for width in (shape.model_dim, shape.inter_dim)
    )
    return replace(shape, model_dim=model_dim, inter_dim=inter_dim)


def plan(first, second, ksplit=0, non_temporal=False):
    tiles = GemmVariant.parse(f"moetune_moe1_{first}"), GemmVariant.parse(f"moetune_moe2_{second}")
    return MoePlan(*tiles, ksplit, non_temporal)


def interleaved(spec, w1, w2):
    def alternating(rows):
        return torch.stack(rows.chunk(2, 1), 2).flatten(1, 2)

    w1 = w1._replace(data=alternating(w1.data), bias=alternating(w1.bias))
    return replace(spec, interleaved=True), w1, w2


def one_scale_each(spec, *weights):
    return spec, *(w._replace(row_scales=w.row_scales[:, :1].contiguous()) for w in weights)


class Layer:
    def __init__(self, shape, device, routing=Routes.UNEQUAL, biased=False):
        self.shape, self.problem = shape, MoeProblem(shape, device)
        self.weights, self.inputs = (
            as_checkpointed(self.problem.weights(), shape),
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
        scaling = {"block": self.shape.quant_block, "input_scale": STATIC_ACTIVATION_SCALE}
        numerics = Numerics.of(self.shape.quant, torch_dtype(self.shape.dtype), **scaling)
        return self.problem.judge(self.weights, self.inputs, numerics)(out)

    def arguments(self, **changes):
        is_usual = self.shape.act == ACTIVATIONS[self.shape.activation]
        return {
            **self.weights._asdict(),
            **self.inputs._asdict(),
            "activation": self.shape.activation if is_usual else self.shape.act,
            "doweight_stage1": self.shape.doweight_stage1,
            **changes,
        }

    def prepared(self):
        quant, w1, w2, w1_scale, w2_scale, *_ = self.weights
        w1, w2 = prepare(w1, w2, quant=quant, w1_scale=w1_scale, w2_scale=w2_scale)
        return {"w1": w1, "w2": w2}

    def run(self, **changes):
        return fused_moe(**self.arguments(**changes))

    def launch(self, chosen, prepacked=False, scores=None, out=None, scale=1.0, stored=None):
        """Runs one plan. With `prepacked`, 4-bit weights take Hopper's layout on any chip.

        `stored` is a function that gives the spec and both operands as an engine would hold them.
        """
        weights, chip, spec = self.weights, chip_of(self.inputs.x.device), LayerSpec.of(self.shape)
        pairs = (weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale)
        w1, w2 = (
            prepacked_operand(plain_operand(*pair, weights.quant), weights.quant)
            if prepacked
            else prepared_operand(*pair, weights.quant, chip)
            for pair in pairs
        )
        w1, w2 = w1._replace(bias=weights.w1_bias), w2._replace(bias=weights.w2_bias)
        if stored:
            spec, w1, w2 = stored(spec, w1, w2)
        require_runnable(chosen, spec, Chip("sm_90", 132) if prepacked else chip)
        with poisoned_allocations():
            return MoeLaunch(spec, chosen, chip, w1, w2, self.inputs, out, scores, scale).run()
