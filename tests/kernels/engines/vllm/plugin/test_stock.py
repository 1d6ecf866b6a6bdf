"""Every layer that must stay on vLLM's own kernels does, and the plug-in says why."""

import re
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm import plugin
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_1X64, SWIGLU, MoeShape
from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer
from tests.kernels.runtime.tables import write_table
from tests.support.layers import plan

SHAPE = MoeShape(3, 128, 128, 4, 2)


def setting(part, **values):
    return {"server": lambda config: vars(getattr(config, part)).update(values)}


def subclass(name):
    def make():
        from vllm.model_executor.layers import fused_moe

        return type(f"Own{name}", (getattr(fused_moe, name),), {})

    return make


def with_lora(config):
    from vllm.config import LoRAConfig

    config.lora_config = LoRAConfig()


def with_sparse_updates(config):
    from vllm.config import WeightTransferConfig

    config.weight_transfer_config = WeightTransferConfig(backend="sparse_nccl")


FP8 = SHAPE.with_quant("fp8_block")
CASES = {
    "gelu with swiglu_limit 10": (SHAPE, {"activation": "gelu", "swiglu_limit": 10.0}),
    "silu with swiglu_beta 1": (SHAPE, {"swiglu_beta": 1.0}),
    "swigluoai with swiglu_alpha 1.5": (replace(SHAPE, act_type=SWIGLU), {"swiglu_alpha": 1.5}),
    "trained with quantised activations": (
        SHAPE.with_quant("nvfp4_w"),
        {"qat_activation_key": "any"},
    ),
    "interleaved gate and up rows": (FP8, {"activation": "swigluoai"}),
    "LoRA": (SHAPE, {"server": with_lora}),
    "--moe-backend triton": (SHAPE, setting("kernel_config", moe_backend="triton")),
    "--load-format ipc_cache": (SHAPE, setting("load_config", load_format="ipc_cache")),
    "--load-format sharded_state": (SHAPE, setting("load_config", load_format="sharded_state")),
    "model sharing": (SHAPE, {"server": lambda config: vars(config).update(model_share_config=1)}),
    "weight transfer": (SHAPE, {"server": with_sparse_updates}),
    "deepep_v2_do_expand=True": (SHAPE, setting("kernel_config", deepep_v2_do_expand=True)),
    "monokernel=True": (SHAPE, setting("kernel_config", monokernel=True)),
    "elastic": (SHAPE, setting("parallel_config", enable_elastic_ep=True)),
    "activations are torch.float32": (SHAPE, {"params_dtype": torch.float32}),
    "int4_w weights have interleaved": (SHAPE.with_quant("int4_w"), {"activation": "swigluoai"}),
    "WNA16.* is none": (replace(SHAPE.with_quant("int8_w"), q_type=PER_1X64), {}),
    "Int8.* is none": (SHAPE.with_quant("int8_token"), {}),
    "a MoE runner of its own, OwnMoERunner": (SHAPE, {"runner_cls": subclass("MoERunner")}),
    "experts of its own, OwnRoutedExperts": (
        SHAPE,
        {"routed_experts_cls": subclass("RoutedExperts")},
    ),
}


@pytest.fixture
def stays_stock(device, logged, monkeypatch):
    def check(reason, shape=SHAPE, **options):
        lazy = ("quant_config", "runner_cls", "routed_experts_cls")
        options = {name: value() if name in lazy else value for name, value in options.items()}
        for built in [VllmLayer(shape, device, **options) for _ in range(2)]:
            assert not built.awaits_weights
            assert type(built.method).__module__.startswith("vllm.")
        [line] = logged
        assert line.startswith("moetune: leaving MoE layers to vLLM's own kernels: ")
        assert re.search(reason, line)
        monkeypatch.setenv("MOETUNE_VLLM", "strict")
        with pytest.raises(Unsupported, match=reason):
            VllmLayer(shape, device, **options)

    return check


@pytest.mark.parametrize("reason", CASES)
def test_a_layer_that_we_cannot_compute(stays_stock, reason):
    stays_stock(reason, CASES[reason][0], **CASES[reason][1])


def test_batch_invariance(stays_stock, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    stays_stock("VLLM_BATCH_INVARIANT")


def test_a_batched_all_to_all(stays_stock):
    exchange = setting("parallel_config", all2all_backend="alltoall_batched")
    stays_stock("alltoall_batched", ranks=2, ep=True, is_sequence_parallel=True, **exchange)


def test_fused_shared_experts(stays_stock, monkeypatch):
    manager = "vllm.model_executor.layers.fused_moe.expert_map_manager.ExpertMapManager"
    monkeypatch.setattr(f"{manager}._init_aiter_shared_experts_topK_buffer", lambda _: None)
    stays_stock("shared experts are fused", n_shared_experts=1, fuse_shared_experts=True)


def pretend_capability(monkeypatch, major, minor):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    capability = staticmethod(lambda device_id=0: DeviceCapability(major, minor))
    monkeypatch.setattr(type(current_platform), "get_device_capability", capability)


def test_blackwell(stays_stock, monkeypatch):
    pretend_capability(monkeypatch, 10, 0)
    stays_stock("from sm_80 to sm_90")


def test_off_hopper_a_layer_needs_tuned_rows(device, stays_stock, monkeypatch, tmp_path):
    pretend_capability(monkeypatch, 8, 9)
    row = plan("swap_t16x64x128_w4_s2", "swap_t16x128x128_w4_s2_reduce").candidate()
    rows = [(SHAPE.with_token(2**power), row) for power in range(5)]
    table = write_table(tmp_path / "tuned.csv", torch.empty(0, device=device).device, *rows)
    monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(table))
    assert VllmLayer(SHAPE, device).awaits_weights
    monkeypatch.delenv("MOETUNE_CONFIG_FMOE")
    stays_stock("off Hopper a layer is served only from tuned rows.* none for 1,2,4,8,16 tokens")


def test_a_table_that_cannot_be_read(stays_stock, monkeypatch, tmp_path):
    monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(tmp_path / "absent.csv"))
    stays_stock("absent.csv")


def test_an_activation_override_for_gpt_oss(stays_stock, monkeypatch):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    resolver = "vllm.model_executor.layers.quantization.mxfp4._resolve_activation_key"
    monkeypatch.setattr(resolver, lambda _: kMxfp8Dynamic)
    stays_stock(
        "take quantised activations", replace(SHAPE, act_type=SWIGLU).with_quant("mxfp4_w")
    )


def test_quantised_activations_that_the_user_insists_on(stays_stock, monkeypatch):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    resolver = "vllm.model_executor.layers.quantization.mxfp4._resolve_activation_key"
    monkeypatch.setattr(resolver, lambda _: kMxfp8Dynamic)
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    stays_stock("take quantised activations", SHAPE.with_quant("mxfp4_w"))


def test_a_known_runner_that_now_replaces_a_core_step(stays_stock):
    def make():
        return type("LatentMoERunner", (subclass("MoERunner")(),), {"_forward_impl": print})

    stays_stock("a MoE runner of its own, LatentMoERunner", runner_cls=make)


def test_a_layer_that_gains_a_parameter_after_it_is_built(device, logged):
    layer, built = RoutedLayer(SHAPE, device), VllmLayer(SHAPE, device)
    norm = torch.nn.Parameter(torch.ones(4, device=device), requires_grad=False)
    built.runner.routed_experts.register_parameter("expert_output_norm_scale", norm)
    assert not built.load(layer.weights).is_served
    assert logged[0].endswith("a parameter that moetune does not read, expert_output_norm_scale")


def test_a_layer_that_stays_stock_runs_on_vllms_kernels(device, logged):
    layer = RoutedLayer(SHAPE, device)
    built = VllmLayer(SHAPE, device, **setting("kernel_config", moe_backend="triton"))
    assert layer.error(built.load(layer.weights)(layer.x, layer.logits)) < 0.01
    assert logged[-1] == "moetune: serving none of the 1 MoE layers"


@pytest.mark.parametrize(
    ("capability", "variables", "summary"),
    [
        ((9, 0), {}, "would serve"),
        ((8, 9), {}, "would serve only layers that have tuned rows"),
        ((10, 0), {}, "would not serve: bf16 is served on NVIDIA GPUs from sm_80 to sm_90"),
        ((9, 0), {"VLLM_PLUGINS": "other"}, "would not serve: VLLM_PLUGINS: leaves moetune out"),
    ],
)
def test_doctors_trial(device, checked, monkeypatch, capability, variables, summary):
    from moetune.kernels.engines.vllm.plugin import trial

    pretend_capability(monkeypatch, *capability)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = trial.TRIAL.examine(torch.empty(0, device=device).device)
    assert found.summary == summary
    assert re.search(r"tuned_fmoe.csv sha256=\w{12} \(shipped\)", found.details[0])


def test_another_plug_ins_runner_is_kept(stock_vllm, monkeypatch):
    theirs = subclass("MoERunner")()
    theirs.register_oot(theirs, name="MoERunner")
    monkeypatch.setenv("MOETUNE_VLLM", "1")
    plugin.register()
    assert "another plug-in has replaced vLLM's MoERunner with OwnMoERunner" in stock_vllm[0]


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("MOETUNE_VLLM", "stict")
    with pytest.raises(InputError, match="MOETUNE_VLLM: must be 0 or 1 or strict, not 'stict'"):
        plugin.register()


def test_without_the_variable_the_entry_point_imports_nothing_heavy(monkeypatch):
    project = (Path(__file__).parents[5] / "pyproject.toml").read_text()
    declared = project.partition('[project.entry-points."vllm.general_plugins"]')[2].split('"')[1]
    entry = EntryPoint("moetune", declared, "vllm.general_plugins")
    assert entry.load() is plugin.register
    monkeypatch.delenv("MOETUNE_VLLM", raising=False)
    heavy = "{'torch', 'triton', 'vllm', 'numpy'}"
    script = f"import sys, {entry.module} as m; m.register(); print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
