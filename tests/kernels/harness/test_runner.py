from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from moetune.kernels.backends.cpu.runner import CpuRunner
from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.runner import Launcher
from moetune.kernels.reference import moe_reference
from moetune.kernels.shapes import SITUV2, SWIGLU, SWIGLUSTEP, MoeShape

SHAPE = MoeShape(8, 64, 32, 4, 2)


def checked(shape, layer):
    """The error of `layer`, a function of the plain weights and the inputs."""

    class Given(CpuRunner):
        def arrange(self, shape, weights):
            return weights

        @contextmanager
        def launcher(self, shape, candidate):
            yield Launcher(layer)

    return Given({}).check(shape, None)


@pytest.mark.parametrize("quant", ["bf16", "fp16", "fp8_tensor", "mxfp4"])
@pytest.mark.parametrize(
    ("columns", "fault"),
    [
        ({"swiglu_limit": 10.0}, {"limit": None}),
        ({"swiglu_limit": 10.0}, {"limit": 7.0}),
        ({"act_type": SWIGLU}, {"limit": None}),
        ({"act_type": SWIGLUSTEP}, {"limit": None}),
        ({"act_type": SITUV2}, {"up_cap": None}),
    ],
)
def test_a_kernel_must_apply_the_activations_clamp(quant, columns, fault):
    shape = replace(MoeShape(1, 256, 128, 4, 2).with_quant(quant), **columns)
    numerics = CpuRunner({}).numerics(shape, None)

    def layer(activation):
        return lambda *call: moe_reference(*call, activation=activation, numerics=numerics)

    assert checked(shape, layer(shape.act)) == 0
    with pytest.raises(WrongResult, match="reach the activation's clamp"):
        checked(shape, layer(replace(shape.act, **fault)))


def test_a_kernel_may_leave_the_padding_unwritten_and_nothing_else():
    shape = replace(SHAPE, hidden_pad=16)

    def skipping(count):
        unwritten = torch.arange(shape.model_dim) >= shape.model_dim - count
        return lambda *call: moe_reference(*call).masked_fill(unwritten, torch.nan)

    assert checked(shape, skipping(16)) < 0.01
    with pytest.raises(WrongResult, match="NaN"):
        checked(shape, skipping(17))


def test_a_kernel_that_is_wrong_only_when_calls_follow_each_other_fails_its_timing():
    class Stale(CpuRunner):
        @contextmanager
        def launcher(self, shape, candidate):
            outputs = []
            with super().launcher(shape, candidate) as launcher:
                yield Launcher(lambda *call: outputs.append(launcher.run(*call)) or outputs[0])

    runner = Stale({})
    default = runner.space(SHAPE).default
    assert runner.check(SHAPE, default) < 0.01
    with pytest.raises(WrongResult, match="as timed"):
        runner.time(SHAPE, default, 1)


@pytest.mark.parametrize(("free_bytes", "loads"), [(2**40, 2), (2**10, 4)])
def test_layers_stay_loaded_side_by_side_only_if_they_fit(free_bytes, loads):
    arranged = []

    class Counting(CpuRunner):
        def device(self):
            return replace(super().device(), memory_bytes=free_bytes)

        def arrange(self, shape, weights):
            arranged.append(shape)
            return weights

    runner, shapes = Counting({}), [SHAPE, replace(SHAPE, inter_dim=64)]
    assert runner.hold(shapes) == (loads == 2)
    for shape in shapes * 2:
        runner.check(shape, runner.space(shape).default)
    assert len(arranged) == loads
