"""Measures moetune's own kernels, through the same host code that `runtime` launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.chips import Chip
from moetune.kernels.harness.compiling import compile_only, invalid_if_triton_refuses
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.problems import RouterInputs, RouterWeights, problem_for
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.moe import rules, variants
from moetune.kernels.moe.layer import LayerCall
from moetune.kernels.moe.layouts import Operand, prepared_operand
from moetune.kernels.moe.space import moe_space
from moetune.kernels.moe.specs import LayerSpec
from moetune.kernels.reference import MoeInputs
from moetune.kernels.results import Device
from moetune.kernels.router.launch import new_choices, run_router
from moetune.kernels.router.space import router_space
from moetune.kernels.router.variants import Plan as RouterPlan
from moetune.kernels.shapes import MoeShape, RouterShape, Shape


class TritonRunner(TorchRunner):
    def device(self) -> Device:
        return describe_gpu("triton")

    def space(self, shape: Shape) -> Space:
        if isinstance(shape, MoeShape):
            return moe_space(shape, self._chip)
        return router_space(shape, self._chip)

    def arrange(self, shape: Shape, weights: Any) -> Any:
        return _arranged(shape, super().arrange(shape, weights), self._chip)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        with invalid_if_triton_refuses():
            yield _launcher(shape, candidate, self._chip)

    def compile(self, device: Device, shape: Shape, candidate: Candidate) -> None:
        compiled_kernels(Chip(device.arch, device.cu_num), shape, candidate)

    @cached_property
    def _chip(self) -> Chip:
        device = self.device()
        return Chip(device.arch, device.cu_num)


def compiled_kernels(chip: Chip, shape: Shape, candidate: Candidate) -> list[Any]:
    """Every kernel that a candidate launches, built for `chip` on any machine."""
    weights, inputs = problem_for(shape, "meta").outline(shape.token)
    with compile_only(chip.arch) as kernels:
        _launcher(shape, candidate, chip).run(_arranged(shape, weights, chip), inputs)
    return kernels


def _arranged(shape: Shape, weights: Any, chip: Chip) -> Any:
    if isinstance(shape, RouterShape):
        return weights
    pairs = (weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale)
    return tuple(prepared_operand(weight, scale, weights.quant, chip) for weight, scale in pairs)


def _launcher(shape: Shape, candidate: Candidate, chip: Chip) -> Launcher:
    if isinstance(shape, MoeShape):
        return _moe_launcher(LayerSpec.of(shape), variants.Plan.of(candidate), chip)
    return _router_launcher(shape, RouterPlan.of(candidate, shape), chip)


def _moe_launcher(layer: LayerSpec, plan: variants.Plan, chip: Chip) -> Launcher:
    rules.require_runnable(plan, layer, chip)

    def call(weights: tuple[Operand, Operand], inputs: MoeInputs) -> LayerCall:
        return LayerCall(layer, plan, chip, *weights, inputs)

    return Launcher(lambda *data: call(*data).run(), lambda *data: call(*data).first_stage())


def _router_launcher(shape: RouterShape, plan: RouterPlan, chip: Chip) -> Launcher:
    def run(weights: RouterWeights, inputs: RouterInputs) -> tuple[Tensor, Tensor]:
        choices = new_choices(inputs.logits, shape.topk)
        run_router(plan, chip, *inputs, *weights, choices)
        return choices.weights, choices.ids

    return Launcher(run)
