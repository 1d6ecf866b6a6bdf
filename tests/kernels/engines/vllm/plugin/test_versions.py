"""An unknown vLLM is served if it agrees with us, and otherwise runs on its own kernels."""

import re
import sys
from dataclasses import field, fields, make_dataclass
from functools import partial
from pkgutil import resolve_name

import pytest

from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm import plugin
from moetune.kernels.shapes import MoeShape
from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer

SHAPE = MoeShape(3, 128, 128, 4, 2)
MOE = "vllm.model_executor.layers.fused_moe"


@pytest.fixture
def start(device, stock_vllm, monkeypatch):
    """Starts the plug-in, loads a layer, and checks its output whoever computes it."""

    def run(mode="1", **options):
        monkeypatch.setenv("MOETUNE_VLLM", mode)
        plugin.register()
        layer = RoutedLayer(SHAPE, device)
        built = VllmLayer(SHAPE, device, **options).load(layer.weights)
        assert layer.error(built(layer.x, layer.logits)) < 0.01
        return built

    return run


def test_a_later_version_is_served(start, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    assert start("strict").is_served


@pytest.mark.parametrize(
    "name",
    [
        f"{MOE}.router.base_router.get_moe_padding_mask",
        f"{MOE}.runner.shared_experts.SharedExperts.wait",
        f"{MOE}.config.FusedMoEParallelConfig.use_passthrough_all2all",
        f"{MOE}.modular_kernel.FusedMoEExperts.post_gemm2_hook",
        "vllm.v1.worker.workspace.use_workspace_lane",
    ],
    ids=["on import", "on install", "as a layer is built", "in a call", "in the check"],
)
def test_without_an_attribute_that_we_use_layers_stay_stock(start, stock_vllm, monkeypatch, name):
    monkeypatch.delitem(sys.modules, f"{plugin.__name__}.runner")
    monkeypatch.setattr(plugin, "runner", plugin.runner)  # The next import would replace it.
    _hide_from_moetune(monkeypatch, name)
    assert not start().is_served
    assert re.search(f"does not fit this vLLM: .*{name.rpartition('.')[2]}", stock_vllm[0])
    with pytest.raises(Unsupported, match="is strict"):
        start("strict")


def _hide_from_moetune(monkeypatch, name):
    """Removes an attribute as a release would: vLLM's own code goes on working."""
    path, _, attribute = name.rpartition(".")
    owner = resolve_name(path)
    kept = vars(owner)[attribute]

    def look_up(holder, wanted):
        if wanted != attribute or sys._getframe(1).f_globals["__name__"].startswith("moetune"):
            raise AttributeError(wanted)
        return kept.__get__(holder) if isinstance(kept, property) else kept

    monkeypatch.delattr(owner, attribute)
    stand_in = look_up if isinstance(owner, type) else partial(look_up, owner)
    monkeypatch.setattr(owner, "__getattr__", stand_in, raising=False)


def test_a_runner_whose_arguments_have_changed_is_not_replaced(start, stock_vllm, monkeypatch):
    def renamed(self, *args, **named):
        return usual(self, *args, **named)

    runner = resolve_name(f"{MOE}.MoERunner")
    usual = runner._apply_quant_method
    monkeypatch.setattr(runner, "_apply_quant_method", renamed)
    assert type(start().runner) is runner
    assert "_apply_quant_method takes ['args', 'named']" in stock_vllm[0]


@pytest.mark.parametrize("is_on", [False, True])
def test_a_new_option_must_be_at_its_default(start, stock_vllm, is_on):
    def add_option(config):
        known = config.kernel_config
        members = [(each.name, object, field(default=None)) for each in fields(known)]
        newer = make_dataclass("KernelConfig", [*members, ("halve_experts", bool, False)])
        config.kernel_config = newer(**{name: getattr(known, name) for name, *_ in members})
        config.kernel_config.halve_experts = is_on

    assert start(server=add_option).is_served != is_on
    assert ("KernelConfig.halve_experts=True" in stock_vllm[0]) == is_on


def test_the_harmless_options_exist(stock_vllm):
    from moetune.kernels.engines.vllm.plugin import options

    for names, path in (
        (options.MOE_FIELDS, f"{MOE}.config.FusedMoEConfig"),
        (options.PARALLEL_FIELDS, f"{MOE}.config.FusedMoEParallelConfig"),
        (options.KERNEL_FIELDS, "vllm.config.KernelConfig"),
    ):
        assert set(names) <= {each.name for each in fields(resolve_name(path))}
