import pytest

from moetune.kernels.backends.triton.runner import TritonRunner
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, RouterShape
from tests.kernels.backends.contract import BackendContract


class InterpretedRunner(TritonRunner):
    torch_device = "cpu"

    def device(self):
        return Device("cpu", 0, "interpreter", "triton")

    def compile(self, device, shape, candidate):
        """The interpreter runs the source."""


class TestTriton(BackendContract):
    backend = "triton"
    sample_size = 1

    @pytest.fixture
    def runner(self, device):
        return TritonRunner({}) if device == "cuda" else InterpretedRunner({})

    @pytest.fixture(params=[MoeShape(16, 64, 32, 2, 1), RouterShape(16, 64, 8)], ids=str)
    def shape(self, request):
        return request.param


class H100Runner(InterpretedRunner):
    def device(self):
        return Device("sm_90", 132, "H100", "triton")


def test_a_deterministic_runner_races_the_shipped_tiles_without_their_atomic_sum():
    shape, runner = MoeShape(16, 2048, 768, 128, 8), H100Runner({"deterministic": True})
    usual, fixed = (each.space(shape).shipped for each in (H100Runner({}), runner))
    assert (
        fixed.kernel_name2 == usual.kernel_name2.replace("atomic", "reduce") != usual.kernel_name2
    )
    with pytest.raises(InvalidCandidate, match="sums atomically"), runner.launcher(shape, usual):
        pass


@pytest.mark.parametrize(("engine", "batches"), [("vllm", (72, 96)), ("none", ())])
def test_only_a_sweep_for_vllm_checks_the_other_batches_of_a_bucket(engine, batches):
    space = InterpretedRunner({"engine": engine}).space(MoeShape(128, 64, 32, 2, 1))
    assert space.bucket_tokens == batches


def test_the_first_layers_starts_compile_while_vllm_is_imported(monkeypatch):
    first, second = MoeShape(16, 64, 32, 2, 1), MoeShape(16, 128, 32, 2, 1)
    runner = H100Runner({})
    space = runner.space(first)
    monkeypatch.setattr(runner, "torch_device", "cuda")
    monkeypatch.setattr("moetune.kernels.engines.vllm.peer.find_spec", lambda name: name)
    early = [candidate for _, _, candidate in runner.early_compiles([first, second])]
    assert early == [space.default, *space.starts]
