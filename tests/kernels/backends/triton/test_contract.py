import pytest

from moetune.kernels.backends.triton.runner import TritonRunner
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
