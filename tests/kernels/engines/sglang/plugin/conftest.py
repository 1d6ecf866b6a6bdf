import logging

import pytest


@pytest.fixture
def log(stock_sglang, device, monkeypatch, caplog):
    """Turns the plug-in on in the real SGLang. Gives a function that reads the plug-in's log."""
    from moetune.kernels.engines.sglang.plugin import PLUGIN, support

    monkeypatch.setenv(PLUGIN.variable, "1")
    if device == "cpu":
        monkeypatch.setattr(support, "_arch", lambda _: "sm_90")
    PLUGIN._warned.clear()
    with caplog.at_level(logging.INFO, PLUGIN.log.name):
        yield lambda: caplog.text
