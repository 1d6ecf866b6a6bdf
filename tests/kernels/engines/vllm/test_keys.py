"""Holds vLLM's rules to vLLM: its own factory builds each rank's layer, with no values in it."""

import json
import os
from contextlib import contextmanager, suppress
from importlib import import_module
from unittest.mock import Mock, patch

import pytest
import torch

from moetune.kernels.backends import dialect
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm.backend.installed import PACKAGE
from moetune.kernels.engines.vllm.file_names import file_name, spelled
from moetune.kernels.errors import InputError
from moetune.tuner.sources import ShapeOptions
from tests.kernels.engines.vllm.fake_gpu import CARDS, pretend_gpu
from tests.kernels.engines.vllm.layers import running_vllm
from tests.tuner.sources.samples import CASES, SHARED, case, layer, read_content

pytestmark = pytest.mark.engines

SPLITS = [*((tp, False) for tp in range(1, 9)), *((tp, True) for tp in range(2, 9)), (16, False)]
OWN_MODELS = ("qwen3-235b-fp8", "glm47-fp8-token", "qwen3-30b-int8", "qwen35-awq", "kimi-k2-int4")
MODELS = [
    *sorted((SHARED / "models").glob("*.json")),
    *(CASES / f"{name}.json" for name in (*OWN_MODELS, "gpt-oss")),
]


@pytest.fixture
def moe(device):
    # On a GPU, importing the quantisation methods would ask for compiled extensions.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR"):
        import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    with pretend_gpu() as module:
        platform = type(module.current_platform)
        with patch.object(platform, "supports_fp8", staticmethod(lambda: True)):
            yield module


def quant_config(model, online, backend):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if online:
        from vllm.config.quantization import resolve_quantization_config

        return get_quantization_config("online")(resolve_quantization_config(online, None))
    if not (settings := model.get("quantization_config")):
        return None
    settings = json.loads(json.dumps(settings))
    for group in settings.get("config_groups", {}).values():
        is_packed = group["input_activations"] is None
        settings.setdefault("format", "pack-quantized" if is_packed else "float-quantized")
    # These are what vLLM itself chooses for gpt-oss, and what our notice asks for under AWQ.
    names = {"mxfp4": "gpt_oss_mxfp4", "awq": "moe_wna16" if backend == "triton" else "auto_awq"}
    names["modelopt"] = "modelopt_fp4" if settings.get("quant_algo") == "NVFP4" else "modelopt"
    method = names.get(settings["quant_method"], settings["quant_method"])
    return get_quantization_config(method).from_config(settings)


@contextmanager
def built(model, tp, ep, rank=0, online=None, redundant=0, backend="triton"):
    """One rank's layer under a `--moe-backend`."""
    from vllm.config import DeviceConfig, ParallelConfig, VllmConfig, set_current_vllm_config

    whole = layer(model)
    parallel = ParallelConfig(enable_expert_parallel=ep)
    server = VllmConfig(device_config=DeviceConfig("cpu"), parallel_config=parallel)
    server.kernel_config.moe_backend = backend
    with (
        set_current_vllm_config(server),
        patch("vllm.distributed.parallel_state._TP", Mock(world_size=tp, rank_in_group=rank)),
        torch.device("meta"),
    ):
        yield (
            import_module(PACKAGE).FusedMoEFactory(
                whole.expert,
                whole.topk,
                whole.model_dim,
                whole.inter_dim,
                params_dtype=torch.bfloat16,
                quant_config=quant_config(model, online, backend),
                activation="swigluoai" if whole.activation == "swiglu" else whole.activation,
                prefix="model.layers.3.mlp.experts",
                tp_size=tp,
                dp_size=1,
                pcp_size=1,
                enable_eplb=bool(redundant),
                num_redundant_experts=redundant,
            )
        )


def asked_by_vllm(moe, model, tp, ep, **options):
    """The first and last rank's sizes and file, or nothing if vLLM refuses the deployment."""
    asked = set()
    for rank in {0, tp - 1 if ep else 0}:
        try:
            with built(model, tp, ep, rank, **options) as runner:
                experts = runner.routed_experts
                config = experts.moe_config
                sizes = (config.hidden_dim, config.intermediate_size_per_partition)
                asked.add((*sizes, experts.local_num_experts, file_asked_for(moe, experts)))
        except (ValueError, AssertionError):
            return set()
    return asked


def file_asked_for(moe, experts):
    method = experts.quant_method
    if "Mxfp4" in type(method).__name__:
        return None
    with patch.object(moe, "get_config_file_name", wraps=moe.get_config_file_name) as naming:
        if "WNA16" in type(method).__name__:
            method.process_weights_after_loading(experts)
        elif "Online" in type(method).__name__:  # It makes its scales from the weights' values.
            scales = (f"{weight}_{method.weight_scale_name}" for weight in ("w13", "w2"))
            vars(experts).update(dict.fromkeys(scales))
        quant = method.get_fused_moe_quant_config(experts)
        moe.get_moe_configs.cache_clear()
        moe.try_get_optimal_moe_config(
            experts.w13_weight.shape,
            experts.w2_weight.shape,
            experts.top_k,
            quant.config_name(torch.bfloat16),
            16,
            quant.block_shape,
        )
    return moe.get_config_file_name(*naming.call_args.args)


def asked_by_us(model, tp, ep, **options):
    """MXFP4 has no file, so there the plug-in's sizes are compared."""
    has_file = layer(model).quant != "mxfp4_w"
    wanted = ShapeOptions(tp, tp if ep else 1, (16,), engine="vllm", **options)
    backend = dialect("vllm" if has_file else "triton")
    try:
        keys = read_content(print, model=model).keys(wanted, backend, "sm_90", print)
    except InputError:
        return set()
    return {
        (key.model_dim, key.inter_dim, key.expert, spelled(name) if has_file else None)
        for key in keys.shapes
        for name in [file_name(key, CARDS["sm_90"][0])]
    }


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_sizes_and_file_name_are_those_that_vllms_layer_asks_for(moe, path):
    model = json.loads(path.read_text())
    theirs = {split: asked_by_vllm(moe, model, *split) for split in SPLITS}
    assert {split: asked_by_us(model, *split) for split in SPLITS} == theirs
    assert sum(map(bool, theirs.values())) >= 11


@pytest.mark.parametrize(
    ("online", "quant"),
    [("fp8_per_block", "fp8_block"), ("fp8_per_tensor", "fp8_tensor")],
)
def test_a_checkpoint_that_vllm_quantises_as_it_loads(moe, online, quant):
    model = json.loads((CASES / "qwen3-30b-bf16.json").read_text())
    for tp in (1, 4, 8):
        theirs = asked_by_vllm(moe, model, tp, False, online=online)
        assert theirs == asked_by_us(model, tp, False, quant=quant) != set()


@pytest.mark.parametrize("name", ["qwen3-235b-fp8", "qwen35-awq", "kimi-k2-int4", "glm5-nvfp4"])
def test_the_plug_in_looks_up_the_key_that_a_sweep_tunes(device, name):
    model = json.loads((CASES / f"{name}.json").read_text())
    with running_vllm(device):
        from vllm.config import get_current_vllm_config

        from moetune.kernels.engines.vllm.plugin import support

        for tp, ep in ((1, False), (4, False), (8, False), (16, False), (8, True)):
            theirs = ours = None
            with (
                suppress(Unsupported, ValueError, AssertionError),
                built(model, tp, ep, backend="auto") as runner,
            ):
                theirs = support.describe_layer(runner, get_current_vllm_config()).shape(16)
            wanted = ShapeOptions(tp, tp if ep else 1, (16,), engine="vllm")
            with suppress(InputError):
                sources = read_content(print, model=model)
                (ours,) = sources.keys(wanted, dialect("triton"), "sm_90", print).shapes
            assert ours == theirs
            assert ours or tp > 4


def test_redundant_experts(moe):
    model = json.loads((CASES / "deepseek-fp8.json").read_text())
    theirs = asked_by_vllm(moe, model, 8, True, redundant=32)
    assert theirs == asked_by_us(model, 8, True, redundant_experts=32) != set()


@pytest.mark.parametrize(
    ("name", "oracle", "backend"),
    [
        ("qwen3-30b-bf16", "unquantized", "AITER"),
        ("qwen3-30b-mxfp4", "mxfp4", "AITER_MXFP4_MXFP4"),
        ("gpt-oss", "mxfp4", "AITER_MXFP4_BF16"),
        ("qwen3-30b-quark-mxfp4-w", "mxfp4", "AITER_MXFP4_MXFP8"),
        ("deepseek-v4-flash", "mxfp4", "AITER_MXFP4_BF16"),
    ],
)
def test_aiters_widths_are_padded_as_vllm_pads_them(moe, name, oracle, backend):
    """A layer for AITER cannot be built without ROCm, so this asks the function that pads it."""
    model = json.loads((CASES / f"{name}.json").read_text())
    whole, module = layer(model), import_module(f"{PACKAGE}.oracle.{oracle}")
    pad = getattr(module, f"{oracle}_round_up_hidden_size_and_intermediate_size")
    chosen = getattr(module, f"{oracle.capitalize()}MoeBackend")[backend]
    told = {"activation": moe.MoEActivation.SILU} if whole.quant == "mxfp4_a8" else {}
    with pretend_gpu("gfx942"), patch.dict("sys.modules", {"vllm.platforms.rocm": Mock()}):
        for tp in (1, 2, 4, 8, 16, 32):
            options = ShapeOptions(tp, tokens=(16,), engine="vllm")
            sources = read_content(print, model=model)
            (key,) = sources.keys(options, dialect("aiter"), "gfx950", print).shapes
            expected = pad(chosen, whole.model_dim, whole.inter_dim // tp, **told)
            assert (key.model_dim, key.inter_dim) == expected


def asked_of_aiter(model, arch="gfx950", **options):
    """Our key for AITER, or None if we say that vLLM reads no row for the layer."""
    notices, wanted = [], ShapeOptions(tokens=(16,), engine="vllm", **options)
    (shape,) = read_content(print, model=model).shapes(wanted, None, notices.append, arch)
    return None if any("reads no AITER row" in notice for notice in notices) else shape


@pytest.mark.parametrize(
    ("quant", "experts"),
    [
        ("bf16", "AiterUnquantizedExperts"),
        ("fp8_block", "AiterFp8BlockExperts"),
        ("fp8_token", "AiterFp8ChannelExperts"),
        ("mxfp4_w", "AiterMxfp4Experts"),
    ],
)
def test_aiter_is_given_the_activations_that_vllm_gives_it(moe, quant, experts):
    theirs = getattr(import_module(f"{PACKAGE}.experts.rocm_aiter_moe"), experts)
    for name, keys in {
        "silu": {},
        "gelu": {"hidden_act": "gelu"},
        "gelu_tanh": {"hidden_act": "gelu_pytorch_tanh"},
        "situ": {"hidden_act": "situ"},
        "relu2_no_mul": {"hidden_act": "relu2"},
        "swigluoai_uninterleave": {"swiglu_alpha": 1.702},
        "swiglustep": {"model_type": "step3p5", "swiglu_limits": [7]},
    }.items():
        key = asked_of_aiter(case("qwen3-30b-bf16", **keys), quant=quant)
        assert bool(key) == theirs._supports_activation(moe.MoEActivation(name)), name


@pytest.mark.parametrize("a4w4", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-30b-quark-mxfp4-w", "deepseek-v41-flash"])
def test_small_mxfp4_calls_get_fp8_activations_where_vllm_fixes_them(moe, monkeypatch, name, a4w4):
    model, module = case(name), import_module(f"{PACKAGE}.experts.rocm_aiter_moe")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4", str(int(a4w4)))
    server = Mock(**{"model_config.hf_config.model_type": model["model_type"]})
    monkeypatch.setattr(module, "get_current_vllm_config_or_none", lambda: server)
    config = Mock(use_mxfp4_w4a4_dsv4=a4w4 and name == "deepseek-v41-flash")
    is_fixed = module.AiterMxfp4Experts._uses_fixed_mxfp8(config)
    assert (asked_of_aiter(model).quant == "mxfp4_a8") == is_fixed
