"""With no GPU, this process runs Triton's kernels in its interpreter. Child processes do not."""

import os
from importlib.util import find_spec

import pytest
import torch

from moetune.db import Database

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None

if not HAS_TRITON:
    collect_ignore = [
        "kernels/backends/triton",
        "kernels/ops/moe",
        "kernels/ops/router",
        "kernels/runtime",
    ]
elif not HAS_GPU:
    # Triton decides as each kernel is defined, and defines some of its own on import.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        import moetune.kernels.backends.triton.runner  # noqa: F401
        from tests.support.interpreter import repair, speed_up
    repair()
    speed_up()

# pytest already has a process on each core, and torch's threads would spin waiting for one.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_itemcollected(item):
    for fixture, marker in (("stock_vllm", "engines"), ("stock_sglang", "sglang")):
        if fixture in getattr(item, "fixturenames", ()):
            item.add_marker(marker)


def pytest_runtest_setup(item):
    """The marker `engines` takes the package that a test needs, which by default is vLLM."""
    if marker := item.get_closest_marker("engines"):
        (package,) = marker.args or ["vllm"]
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    if item.get_closest_marker("sglang") and find_spec("sglang") is None:
        pytest.skip("sglang is not installed")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "moetune.db") as database:
        yield database


@pytest.fixture
def device(monkeypatch):
    """Where Triton's kernels run."""
    if HAS_GPU:
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cpu"


@pytest.fixture
def stock_vllm(device):
    """Sets the real vLLM up to build layers, and gives the lines that the plug-in logs."""
    from tests.kernels.engines.vllm.layers import running_vllm

    with running_vllm(device) as lines:
        yield lines


@pytest.fixture
def stock_sglang(device):
    """Sets the real SGLang up to build and run MoE layers, as a server's only rank."""
    from tests.kernels.engines.sglang.fake_gpu import running_sglang

    with running_sglang(device):
        yield
