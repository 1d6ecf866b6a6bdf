from dataclasses import replace
from itertools import islice

import pytest

from moetune.kernels.backends.triton import DIALECT
from moetune.kernels.backends.triton.runner import TritonRunner
from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.results import Device
from moetune.kernels.shapes import BF16, GATE, MoeShape, RouterShape
from tests.kernels.backends.contract import BackendContract


class InterpretedRunner(TritonRunner):
    torch_device = "cpu"

    def device(self):
        return Device("cpu", 0, "interpreter", "triton")

    def compile(self, device, shape, candidate, stage=None):
        """The interpreter runs the source."""


class TestTriton(BackendContract):
    backend = "triton"
    sample_size = 1

    @pytest.fixture
    def runner(self, device):
        return TritonRunner({}) if device == "cuda" else InterpretedRunner({})

    @pytest.fixture(
        params=[
            MoeShape(16, 64, 32, 2, 1),
            RouterShape(16, 64, 8),
            RouterShape(4, 256, 8, 2, BF16, GATE),
        ],
        ids=str,
    )
    def shape(self, request):
        return request.param


class H100Runner(InterpretedRunner):
    def device(self):
        return Device("sm_90", 132, "H100", "triton")


def test_a_deterministic_runner_runs_an_atomic_row_only_as_its_twin():
    shape, runner = MoeShape(16, 2048, 768, 128, 8), H100Runner({"deterministic": True})
    atomic = next(c for c in H100Runner({}).space(shape) if c.kernel_name2.endswith("atomic"))
    twin = DIALECT.in_fixed_order(atomic)
    assert twin == replace(atomic, kernel_name2=atomic.kernel_name2.replace("atomic", "reduce"))
    with pytest.raises(InvalidCandidate, match="sums atomically"), runner.launcher(shape, atomic):
        pass
    with runner.launcher(shape, twin):
        pass


@pytest.mark.parametrize(
    "shape", [MoeShape(16, 2048, 768, 128, 8), RouterShape(16, 64, 8)], ids=str
)
def test_what_a_deterministic_runner_offers_is_its_own_twin(shape):
    space = H100Runner({"deterministic": True}).space(shape)
    offered = filter(None, [space.default, space.shipped, *space.starts, *islice(space, 500)])
    assert all(DIALECT.in_fixed_order(candidate) == candidate for candidate in offered)


@pytest.mark.parametrize(("engine", "batches"), [("vllm", (72, 96)), ("none", ())])
def test_only_a_sweep_for_vllm_checks_the_other_batches_of_a_bucket(engine, batches):
    space = InterpretedRunner({"engine": engine}).space(MoeShape(128, 64, 32, 2, 1))
    assert space.bucket_tokens == batches


def test_the_first_layers_starts_compile_while_vllm_is_imported(monkeypatch):
    first, second = MoeShape(16, 64, 32, 2, 1), MoeShape(16, 128, 32, 2, 1)
    space, runner = H100Runner({}).space(first), H100Runner({})
    monkeypatch.setattr(runner, "torch_device", "cuda")
    monkeypatch.setattr(ENGINES["vllm"], "is_installed", lambda: True)
    early = [candidate for _, _, candidate in runner.early_compiles([first, second])]
    assert early == [space.default, *space.starts]
