import pytest

from moetune.kernels.engines.vllm import plugin


@pytest.fixture
def checked(stock_vllm, monkeypatch):
    """Turns the plug-in on, and gives the lines that it logs."""
    monkeypatch.setenv("MOETUNE_VLLM", "1")
    plugin.register()
    return stock_vllm


@pytest.fixture
def logged(checked, device, monkeypatch):
    """The same, but with no self-check on a CPU, which lacks many of vLLM's own kernels."""
    if device == "cpu":
        monkeypatch.setattr(f"{plugin.__name__}.self_check.require_agreement", lambda *_: None)
    return checked


@pytest.fixture
def strict(logged, monkeypatch):
    """A layer that would stay stock raises instead."""
    monkeypatch.setenv("MOETUNE_VLLM", "strict")
