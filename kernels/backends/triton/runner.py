"""Measures moetune's own kernels, through the same host code that `runtime` launches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from moetune.kernels.backends.engines import Peer, ServingEngine, installed_peer, serving_engines
from moetune.kernels.backends.triton import DIALECT, gates
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.compiling import compile_only, invalid_if_triton_refuses
from moetune.kernels.harness.digest import SHARED_SOURCES, source_version
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.problems import (
    STATIC_ACTIVATION_SCALE,
    RouterInputs,
    RouterWeights,
    as_checkpointed,
    problem_for,
)
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import Operand, prepared_operand
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.ops.router.launch import new_choices, run_router
from moetune.kernels.ops.router.space import router_space
from moetune.kernels.ops.router.variants import RouterPlan
from moetune.kernels.reference import MoeInputs
from moetune.kernels.results import Device, Timing
from moetune.kernels.runtime.tables import SHIPPED, find_row
from moetune.kernels.shapes import MoeShape, RouterShape, Shape

KERNEL_SOURCES = (*SHARED_SOURCES, "ops/*.py", "ops/moe/**/*.py", "ops/router/*.py")


class TritonRunner(TorchRunner):
    input_scale = STATIC_ACTIVATION_SCALE

    def device(self) -> Device:
        gpu = describe_gpu("triton")
        return replace(gpu, software=f"{gpu.software} {source_version(*KERNEL_SOURCES)}")

    def early_compiles(self, shapes: Sequence[Shape]) -> Sequence[tuple[Device, Shape, Candidate]]:
        """The first layer's starts, if `space` will take seconds to import the peer's engine."""
        layer = shapes[0].layer()
        if not (self._peer and self._peer.may_run(layer)):
            return []
        device, early = self.device(), []
        for shape in shapes:
            if isinstance(shape, MoeShape) and shape.layer() == layer:
                space = moe_space(shape, self._chip, deterministic=self._deterministic)
                early += [(device, shape, start) for start in (space.default, *space.starts)]
        return early

    def space(self, shape: Shape) -> Space:
        chip = self._chip
        row, _ = find_row(str(SHIPPED[shape.kind]), chip, shape)
        shipped = row.candidate if row else None
        if not isinstance(shape, MoeShape):
            return replace(router_space(shape, chip), shipped=shipped)
        if shipped and self._deterministic:
            shipped = DIALECT.in_fixed_order(shipped)
        return replace(
            moe_space(shape, chip, deterministic=self._deterministic),
            shipped=shipped,
            peer=self._peer.candidate(shape) if self._peer else None,
            bucket_tokens=self._engine.padded_batches(shape.token) if self._engine else (),
        )

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        if self._peer and self._peer.owns(candidate):
            return self._peer.time(shape, count)
        return super().time(shape, candidate, count)

    def arrange(self, shape: Shape, weights: Any) -> Any:
        return _arranged(shape, super().arrange(shape, weights), self._chip)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        is_moe = isinstance(shape, MoeShape)
        if self._deterministic and is_moe and MoePlan.of(candidate).down.atomic:
            raise InvalidCandidate("it sums atomically, and the sweep is deterministic")
        with invalid_if_triton_refuses():
            yield _launcher(shape, candidate, self._chip)

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        compiled_kernels(Chip(device.arch, device.cu_num), shape, candidate, stage)

    @property
    def _deterministic(self) -> bool:
        return bool(self.settings.get("deterministic"))

    @cached_property
    def _engine(self) -> ServingEngine | None:
        """The engine that will call the kernels, if the sweep names one."""
        return serving_engines().get(self.settings.get("engine", ""))

    @cached_property
    def _peer(self) -> Peer | None:
        return installed_peer(self._engine) if self.torch_device == "cuda" else None

    @cached_property
    def _chip(self) -> Chip:
        device = self.device()
        return Chip(device.arch, device.cu_num)


def compiled_kernels(
    chip: Chip, shape: Shape, candidate: Candidate, stage: int | None = None
) -> list[Any]:
    """The kernels that a candidate launches, or one `stage` of it, built for `chip` anywhere."""
    weights, inputs = problem_for(shape, "meta").outline(shape.token)
    arguments = _arranged(shape, weights, chip), inputs
    launcher = _launcher(shape, candidate, chip)
    first_stage, skip = launcher.first_stage or launcher.run, 0
    if stage == 2:
        with compile_only(chip.arch, skip=math.inf) as first_launches:
            first_stage(*arguments)
        skip = len(first_launches)
    with compile_only(chip.arch, skip=skip) as kernels:
        (first_stage if stage == 1 else launcher.run)(*arguments)
    return kernels[skip:]


def _arranged(shape: Shape, weights: Any, chip: Chip) -> Any:
    if isinstance(shape, RouterShape):
        return weights
    weights = as_checkpointed(weights, shape)
    pairs = (weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale)
    return tuple(prepared_operand(weight, scale, weights.quant, chip) for weight, scale in pairs)


def _launcher(shape: Shape, candidate: Candidate, chip: Chip) -> Launcher:
    if isinstance(shape, MoeShape):
        return _moe_launcher(LayerSpec.of(shape), MoePlan.of(candidate), chip)
    launcher = gates.launcher if shape.is_gate else _router_launcher
    return launcher(shape, RouterPlan.of(candidate, shape), chip)


def _moe_launcher(layer: LayerSpec, plan: MoePlan, chip: Chip) -> Launcher:
    require_runnable(plan, layer, chip)

    def call(weights: tuple[Operand, Operand], inputs: MoeInputs) -> MoeLaunch:
        return MoeLaunch(layer, plan, chip, *weights, inputs)

    return Launcher(lambda *data: call(*data).run(), lambda *data: call(*data).first_stage())


def _router_launcher(shape: RouterShape, plan: RouterPlan, chip: Chip) -> Launcher:
    def run(weights: RouterWeights, inputs: RouterInputs) -> tuple[Tensor, Tensor]:
        choices = new_choices(inputs.logits, shape.topk)
        run_router(plan, chip, *inputs, *weights, choices)
        return choices.weights, choices.ids

    return Launcher(run)
