from importlib.util import find_spec

import pytest

from moetune.kernels.engines import vllm as plugin
from tests.kernels.engines.rig import running_vllm


@pytest.fixture
def stock_vllm(device):
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    with running_vllm(device) as lines:
        yield lines


@pytest.fixture
def logged(stock_vllm, monkeypatch):
    """Turns the plug-in on, and gives the lines that it logs."""
    monkeypatch.setenv("MOETUNE_VLLM", "1")
    plugin.register()
    return stock_vllm
