"""Runs a gate for a sweep as a plug-in does: from the hidden states to the sorted routes."""

import torch

from moetune.kernels.harness.accuracy import GateOutput
from moetune.kernels.harness.problems import RouterInputs, RouterWeights
from moetune.kernels.harness.runner import Launcher
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.sorting import sort_slots
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.variants import SWAP, GemmVariant, Stages
from moetune.kernels.ops.router.launch import new_choices
from moetune.kernels.ops.router.selection import Gate, Scores
from moetune.kernels.ops.router.variants import LIBRARY, RouterPlan
from moetune.kernels.reference import MoeInputs
from moetune.kernels.shapes import FP16, RouterShape

# The experts that the tokens are sorted for. Only their `block_m` is read, since they never run.
EXPERT_STAGES = Stages(GemmVariant(1, SWAP, 16, 64, 64), GemmVariant(2, SWAP, 16, 64, 64))


def launcher(shape: RouterShape, plan: RouterPlan, chip: Chip) -> Launcher:
    quant = "fp16" if shape.dtype == FP16 else "bf16"
    layer = LayerSpec(shape.model_dim, 64, shape.expert, shape.topk, quant, fp16=quant == "fp16")

    def run(weights: RouterWeights, inputs: RouterInputs) -> GateOutput:
        weight, x = weights.expert_ground, inputs.hidden
        assert weight is not None
        assert x is not None
        if plan.variant.family == LIBRARY:
            scores = Scores(x @ weight.T)
        else:
            logits = torch.empty_like(inputs.logits)
            scores = Scores(logits, gate=Gate(weight, None, plan))
        routes, unread = new_choices(scores.logits, shape.topk)[:2], Operand(weight)
        call = Call(
            layer, EXPERT_STAGES, chip, unread, unread, MoeInputs(x, *routes), scores=scores
        )
        sort_slots(call)
        return GateOutput(scores.logits, *routes, call.by_expert.order, call.by_expert.blocks)

    return Launcher(run)
