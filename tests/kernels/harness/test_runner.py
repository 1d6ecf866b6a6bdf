from contextlib import contextmanager
from dataclasses import replace

import pytest

from moetune.kernels.backends.cpu.runner import CpuRunner
from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.runner import Launcher
from moetune.kernels.shapes import MoeShape

SHAPE = MoeShape(8, 64, 32, 4, 2)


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
