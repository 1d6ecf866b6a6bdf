"""Host code: runs one call of a layer, with no host synchronisation."""

from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes
from moetune.kernels.ops.moe.families import FAMILIES
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.reference import MoeInputs

_LAUNCHES = {
    name: import_module(family.launch_module) for family in FAMILIES for name in family.names
}


class MoeLaunch(Call):
    """The launches of one call of a layer. Its arguments must be valid and contiguous.

    With `scores` it routes the tokens too, and fills the weights and ids of `inputs`.
    `out` may overlap `x`, and either may be a view that starts anywhere.
    """

    def __init__(
        self,
        layer: LayerSpec,
        plan: MoePlan,
        chip: Chip,
        w1: Operand,
        w2: Operand,
        inputs: MoeInputs,
        out: Tensor | None = None,
        scores: Scores | None = None,
    ) -> None:
        x = inputs.x
        if w1.input_scale is None and layer.format.fp8_scaling == "tensor":
            # A scale for each token is finer than one for the batch, and needs no pass over it.
            layer = replace(layer, quant="fp8_token")
        # An atomic sum zeroes its output while stage 1 still reads the tokens.
        is_overwritten = plan.down.atomic and out is not None and _share_storage(out, x)
        if is_overwritten or not _is_aligned(x):
            x = x.clone()
        super().__init__(
            layer=layer,
            chip=chip,
            gate_up=plan.gate_up,
            down=plan.down,
            ksplit=plan.ksplit,
            non_temporal=plan.non_temporal,
            x=x,
            w1=w1,
            w2=w2,
            routes=Routes(inputs.topk_weights, inputs.topk_ids, inputs.expert_map),
            out=out if out is not None and _is_aligned(out) else torch.empty_like(x),
            scores=scores,
        )
        self.plan, self._result = plan, self.out if out is None else out

    def run(self) -> Tensor:
        if self.tokens:
            _LAUNCHES[self.down.family].down(self, self.first_stage())
        return self.out if self._result is self.out else self._result.copy_(self.out)

    def first_stage(self) -> Rows:
        """Launches all that comes before stage 2, and returns that stage's input."""
        return _LAUNCHES[self.gate_up.family].gate_up(self)


def _is_aligned(tensor: Tensor) -> bool:
    """Whether a tensor starts at a multiple of 16 bytes, as the persistent kernels need."""
    return tensor.data_ptr() % 16 == 0


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
