"""How the plug-in enters SGLang, and when it leaves a layer alone."""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from moetune.kernels.engines.common import ranks
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.sglang import plugin
from moetune.kernels.shapes import MoeShape
from tests.kernels.engines.sglang.layers import SglangLayer, serve

SHAPE = MoeShape(3, 32, 32, 4, 2)


@pytest.fixture
def model_runner(log, monkeypatch):
    """SGLang's ModelRunner, whose loading does nothing, with its hook registry emptied."""
    from sglang.srt import plugins
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins.hook_registry import HookRegistry

    def initialize(self):
        pass

    pyproject = (Path(__file__).parents[5] / "pyproject.toml").read_text()
    group = plugins.GENERAL_PLUGINS_GROUP
    value = pyproject.split(f'[project.entry-points."{group}"]\nmoetune = "')[1].split('"')[0]
    monkeypatch.setattr(
        plugins, "entry_points", lambda group: [EntryPoint("moetune", value, group)]
    )
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(ModelRunner, "initialize", initialize)
    monkeypatch.delattr(ModelRunner, "model_context", raising=False)
    yield object.__new__(ModelRunner)
    HookRegistry.reset()


@pytest.mark.parametrize("setting", ["1", "strict", "0"])
def test_sglangs_own_registry_runs_the_plug_in(model_runner, device, monkeypatch, setting):
    monkeypatch.setenv("MOETUNE_SGLANG", setting)
    import_module("sglang.srt.plugins").load_plugins()
    layer = SglangLayer(SHAPE, device)
    model_runner.model = torch.nn.ModuleDict({"experts": layer.experts})
    model_runner.initialize()
    assert layer.is_served == (setting != "0")


def test_a_seam_that_is_gone_warns_or_stops_the_server(model_runner, log, monkeypatch):
    monkeypatch.delattr(type(model_runner), "initialize")
    plugin.register()
    assert "moetune does not fit this SGLang: AttributeError" in log()
    monkeypatch.setenv("MOETUNE_SGLANG", "strict")
    with pytest.raises(SystemExit, match="MOETUNE_SGLANG is strict"):
        import_module("sglang.srt.plugins").load_plugins()


def test_doctors_trial_serves_its_sample(log, device):
    from moetune.kernels.engines.sglang.plugin.trial import TRIAL

    with patch.dict(os.environ), patch.object(type(TRIAL), "_require_entry_point"):
        assert TRIAL.examine(torch.device(device)).summary == "would serve"
    import_module("sglang.srt.plugins.hook_registry").HookRegistry.reset()
    assert "serving 1 of 1" in log()


def test_one_self_check_speaks_for_equal_layers(log, device):
    shapes = SHAPE, SHAPE, replace(SHAPE, inter_dim=64)
    serve(*(SglangLayer(shape, device) for shape in shapes))
    assert log().count("self-check of") == 2
    assert "serving 2 of 3" in log()
    assert "serving 1 of 3" in log()


@pytest.mark.parametrize(
    ("options", "forgotten"),
    [
        ({"swiglu_limit": 10}, {"swiglu_limit": None}),
        ({"routed_scaling_factor": 1.1}, {"routed_scaling_factor": None}),
        ({"apply_router_weight_on_input": True}, {"apply_router_weight_on_input": False}),
    ],
    ids=["clamp", "scale", "weight"],
)
def test_the_self_check_catches_what_we_misread(log, device, monkeypatch, options, forgotten):
    from moetune.kernels.engines.sglang.plugin import support

    layer, describe = SglangLayer(SHAPE, device), support.describe_layer
    vars(layer.experts.moe_runner_config).update(options)
    stock = layer()
    monkeypatch.setattr(
        support,
        "describe_layer",
        lambda config, weights: describe(replace(config, **forgotten), weights),
    )
    serve(layer)
    assert "the self-check disagrees with" in log()
    assert not layer.is_served
    assert torch.equal(layer(), stock)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"no_combine": True, "inplace": False},
            "does not follow MoeRunnerConfig.no_combine=True",
        ),
        ({"activation": "silu_rounded"}, "the kernels lack the activation silu_rounded"),
        (
            {"activation": "relu2", "gemm1_clamp_limit": 8.0},
            "the kernels lack the activation relu2 with the limit 8",
        ),
    ],
)
def test_what_the_kernels_lack_stays_on_sglang(log, device, monkeypatch, options, reason):
    layer = SglangLayer(SHAPE, device, **options)
    serve(layer)
    assert reason in log()
    assert "serving none of the 1 MoE layers" in log()
    monkeypatch.setenv("MOETUNE_SGLANG", "strict")
    with pytest.raises(Unsupported, match=reason):
        serve(layer)


def test_an_option_that_a_newer_sglang_adds_is_refused(log, device):
    layer = SglangLayer(SHAPE, device)
    config = layer.experts.runner.config
    newer = dataclass(
        type("Newer", (type(config),), {"__annotations__": {"norm": bool}, "norm": False})
    )
    layer.experts.runner.config = newer(**vars(config), norm=True)
    serve(layer)
    assert "moetune does not follow Newer.norm=True" in log()


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("enable_lora", "LoRA"),
        ("enable_deterministic_inference", "must not depend on the batch"),
        ("enable_torch_compile", "traces into the experts"),
        ("enable_paged_experts", "fetched from the host"),
    ],
)
def test_server_options_that_we_do_not_follow(log, device, argument, reason):
    from moetune.kernels.engines.sglang.stock import lone_rank

    layer = SglangLayer(SHAPE, device)
    with lone_rank(**{argument: True}):
        serve(layer)
    assert reason in log()
    assert not layer.is_served


def test_weights_that_have_not_arrived_cannot_be_checked(log, device):
    layer = SglangLayer(SHAPE, device)
    serve(layer, is_loaded=False)
    assert "too late for the self-check" in log()
    assert not layer.is_served


@pytest.mark.parametrize("other", ["agrees", "objects", "is absent"])
def test_ranks_take_one_verdict(log, device, monkeypatch, other):
    """The second rank's votes are in the group's store before this one casts its own."""
    from sglang.srt.runtime_context import get_parallel

    layer, store = SglangLayer(SHAPE, device), torch.distributed.HashStore()
    if other != "is absent":
        store.add("moetune/loaded/1/ayes", 1)
        store.add("moetune/0/1/ayes", 1)
    if other == "objects":
        store.set("moetune/0/1", "on rank 1, the table is missing")
    monkeypatch.setattr(ranks, "BUILD_PATIENCE_S", 0.05)
    monkeypatch.setattr(ranks, "_ballots", type(ranks._ballots)())
    monkeypatch.setattr(ranks, "_absence", [])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    cpu_group = SimpleNamespace(get_group_store=lambda: store)
    group = SimpleNamespace(cpu_group=cpu_group, rank=0, world_size=2)
    with get_parallel().override(tp_size=2, attn_tp_size=2, moe_tp_size=2, tp_group=group):
        serve(layer)
    assert layer.is_served == (other == "agrees")
    said = {
        "objects": "on rank 1, the table is missing",
        "is absent": "set MOETUNE_SGLANG on every",
    }
    assert said.get(other, "serving 1 of 1") in log()
