"""The plug-in inside vLLM's real layers, against the fp32 reference."""

import hashlib
from dataclasses import replace

import pytest
import torch

from moetune.kernels.backends.logs import Log
from moetune.kernels.backends.triton.logs import PluginLines
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.reference import moe_reference
from moetune.kernels.shapes import GELU, RELU2, SWIGLU, MoeShape
from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer, checkpoint
from tests.kernels.runtime.tables import write_table
from tests.support.layers import plan

pytestmark = pytest.mark.usefixtures("strict")

SHAPE = MoeShape(3, 128, 128, 4, 2)
GPT_OSS = MoeShape(3, 192, 96, 4, 2, SWIGLU)


@pytest.fixture
def launches(monkeypatch):
    seen, run = [], MoeLaunch.run
    monkeypatch.setattr(MoeLaunch, "run", lambda call: seen.append(call) or run(call))
    return seen


def served(layer, device, **options):
    biased = layer.weights.w1_bias is not None
    built = VllmLayer(layer.shape, device, has_bias=biased, **options).load(layer.weights)
    assert built.is_served
    return built


@pytest.mark.parametrize(
    ("shape", "biased"),
    [
        *((SHAPE.with_quant(q), False) for q in ("bf16", "fp16", "fp8_token", "mxfp4_w")),
        (SHAPE.with_quant("fp8_block"), True),
        (GPT_OSS, True),
        (GPT_OSS.with_quant("mxfp4_w"), True),
        (replace(SHAPE, act_type=GELU), False),
        (replace(SHAPE, act_type=RELU2, use_g1u1=0), False),
    ],
    ids=lambda value: f"{value.quant} {value.activation}" if isinstance(value, MoeShape) else "",
)
def test_a_served_layer_matches_the_reference_and_writes_vllms_output(
    device, launches, shape, biased
):
    layer = RoutedLayer(shape, device, biased)
    layer.x.mul_(4)  # reaches SwiGLU's clamp
    out = served(layer, device)(layer.x, layer.logits)
    assert layer.error(out) < 0.02
    assert launches[-1].scores is not None
    assert launches[-1].out.data_ptr() == out.data_ptr()


@pytest.mark.parametrize(
    ("method", "quant"), [("fp8_per_block", "fp8_block"), ("fp8_per_channel", "fp8_token")]
)
def test_weights_that_vllm_quantises_as_it_loads(device, launches, method, quant):
    from vllm.config.quantization import resolve_quantization_config
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    layer = RoutedLayer(SHAPE, device)
    online = OnlineQuantizationConfig(resolve_quantization_config(method, None))
    with torch.compiler.set_stance("force_eager"):  # vLLM would compile its quantiser
        out = served(layer, device, quant_config=online)(layer.x, layer.logits)
    expected = moe_reference(layer.weights, layer.inputs)
    assert launches[-1].layer.quant == quant
    assert (out - expected).norm() < 0.1 * expected.norm()


def test_block_fp8_from_compressed_tensors(device):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "block", "block_structure": [128, 128]},
        "input_activations": {**fp8, "strategy": "group", "group_size": 128, "dynamic": True},
    }
    config = checkpoint(
        "compressed-tensors", format="float-quantized", config_groups={"all": scheme}
    )
    layer = RoutedLayer(SHAPE.with_quant("fp8_block"), device)
    assert layer.error(served(layer, device, quant_config=config())(layer.x, layer.logits)) < 0.02


def test_prepacked_weights_replace_the_checkpoints(device, monkeypatch):
    monkeypatch.setattr("moetune.kernels.ops.moe.layouts.prepacks", lambda *_: True)
    layer = RoutedLayer(
        replace(GPT_OSS, model_dim=256, inter_dim=128).with_quant("mxfp4_w"), device, True
    )
    built = VllmLayer(layer.shape, device)
    experts = built.runner.routed_experts
    before = sum(parameter.nbytes for parameter in experts.parameters())
    assert layer.error(built.load(layer.weights)(layer.x, layer.logits)) < 0.01
    assert experts.w13_weight.dtype == torch.int32
    row_scales = experts.w13_row_scale.nbytes + experts.w2_row_scale.nbytes
    assert sum(weight.nbytes for weight in experts.get_expert_weights()) == before + row_scales


def test_uninitialised_padding_is_zeroed(device, monkeypatch):
    rounding = (
        "unquantized_fused_moe_method.unquantized_round_up_hidden_size_and_intermediate_size"
    )
    monkeypatch.setattr(f"vllm.model_executor.layers.fused_moe.{rounding}", lambda *_: (160, 64))
    # vLLM's kernels zero only the padding that they have asked for, and so cannot be compared.
    monkeypatch.setattr(
        "moetune.kernels.engines.vllm.plugin.self_check.require_agreement", lambda *_: 0
    )
    layer = RoutedLayer(replace(SHAPE, inter_dim=40), device)
    assert layer.error(served(layer, device)(layer.x, layer.logits)) < 0.01


@pytest.mark.parametrize("quant", ["bf16", "mxfp4_w"])
def test_reloaded_weights_are_laid_out_again_at_the_same_addresses(device, monkeypatch, quant):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    from moetune.kernels.engines.vllm import stock

    monkeypatch.setattr("moetune.kernels.ops.moe.layouts.prepacks", lambda *_: True)
    layer = RoutedLayer(replace(GPT_OSS, inter_dim=64).with_quant(quant), device, biased=True)
    built = served(layer, device)
    experts = built.runner.routed_experts
    addresses = {name: weight.data_ptr() for name, weight in experts.named_parameters()}
    layer.weights = layer.weights._make(
        w.flip(0) if torch.is_tensor(w) else w for w in layer.weights
    )
    with set_current_vllm_config(built.config), torch.device(device):
        reload.initialize_layerwise_reload(built.runner)
        stock.load_checkpoint(experts, layer.weights)
        reload.finalize_layerwise_reload(built.runner, None)
    assert layer.error(built(layer.x, layer.logits)) < 0.01
    assert {name: weight.data_ptr() for name, weight in experts.named_parameters()} == addresses


@pytest.mark.parametrize("quant", ["bf16", "fp8_tensor", "mxfp4_w", "int4_w"])
def test_a_direct_reload_lays_the_weights_out_again(device, monkeypatch, quant):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import direct

    from moetune.kernels.engines.vllm import stock

    monkeypatch.setattr("moetune.kernels.ops.moe.layouts.prepacks", lambda quant, _: "4" in quant)
    layer = RoutedLayer(SHAPE.with_quant(quant), device)
    built = VllmLayer(layer.shape, device)
    direct.record_checkpoint_layout(built.runner)
    experts = built.load(layer.weights).runner.routed_experts
    addresses = {name: weight.data_ptr() for name, weight in experts.named_parameters()}
    layer.weights = layer.weights._replace(
        w1=layer.weights.w1.view(torch.uint8).flip(0).view(layer.weights.w1.dtype)
    )
    with set_current_vllm_config(built.config):
        direct.begin_direct_reload(built.runner)
        stock.load_checkpoint(experts, layer.weights)
        experts.quant_method.process_weights_after_loading(experts)
    assert layer.error(built(layer.x, layer.logits)) < 0.02
    assert {name: weight.data_ptr() for name, weight in experts.named_parameters()} == addresses


def test_a_reload_in_kernel_format_is_taken_only_where_the_layouts_are_the_same(device):
    from vllm.model_executor.utils import weights_already_processed

    layer = RoutedLayer(SHAPE.with_quant("fp8_tensor"), device)
    same = served(layer, device)
    reordered = served(RoutedLayer(GPT_OSS.with_quant("mxfp4_w"), device, True), device)
    same.runner.routed_experts.w2_weight_scale.mul_(2)
    with weights_already_processed():
        same.runner.process_weights_after_loading()
        with pytest.raises(Unsupported, match="reload them in checkpoint format"):
            reordered.runner.process_weights_after_loading()
    assert layer.error(same(layer.x, layer.logits) / 2) < 0.02


def test_a_hook_in_place_of_the_weighted_sum_is_an_error(device):
    layer = RoutedLayer(SHAPE, device)
    built = served(layer, device)
    built.method.moe_kernel.fused_experts.post_gemm2_hook = print
    with pytest.raises(Unsupported, match="replaces the experts' weighted sum"):
        built(layer.x, layer.logits)


def test_a_served_layer_changes_the_key_of_vllms_compile_cache(device):
    built = VllmLayer(SHAPE, device)
    stock_key = repr(built.config.compile_factors())
    built.load(RoutedLayer(SHAPE, device).weights)
    assert repr(built.config.compile_factors()) != stock_key


def test_torch_compile_sees_only_vllms_own_operator(device):
    layer = RoutedLayer(GPT_OSS.with_quant("mxfp4_w"), device, biased=True)
    built = served(layer, device)
    built.runner = torch.compile(built.runner, fullgraph=True, backend="eager")
    assert layer.error(built(layer.x, layer.logits)) < 0.01


@pytest.mark.parametrize("ep", [False, True], ids=["tp", "ep"])
@pytest.mark.parametrize(
    "shape",
    [MoeShape(3, 128, 256, 5, 2).with_quant("fp8_block"), GPT_OSS.with_quant("mxfp4_w")],
    ids=["fp8_block", "gpt-oss"],
)
def test_the_ranks_add_up_to_the_unsplit_layer(device, shape, ep):
    layer = RoutedLayer(shape, device, biased=shape.act_type == SWIGLU)
    ranks = [served(layer, device, ranks=2, rank=rank, ep=ep) for rank in range(2)]
    parts = [rank(layer.x, layer.logits).float() for rank in ranks]
    assert layer.error(sum(parts)) < 0.02
    for rank, part in zip(ranks if ep else (), parts, strict=False):
        own = torch.where(rank.runner.expert_map >= 0, torch.arange(shape.expert).to(device), -1)
        layer.inputs = layer.inputs._replace(expert_map=own)
        assert layer.error(part) < 0.02


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padded_rows_are_skipped_and_spoil_no_other(device):
    layer = RoutedLayer(SHAPE.with_quant("fp8_token"), device)
    x, logits = (torch.cat([t, torch.full_like(t, torch.nan)]) for t in (layer.x, layer.logits))
    out = served(layer, device)(x, logits, padding=x[:, 0].isnan())
    assert layer.error(out[:3]) < 0.02
    assert not out[3:].any()


def test_shared_experts_are_added(device):
    layer = RoutedLayer(SHAPE, device)
    out = served(layer, device, shared_experts=torch.nn.Tanh())(layer.x, layer.logits)
    expected = moe_reference(layer.weights, layer.inputs) + layer.x.tanh()
    assert (out - expected).norm() < 0.01 * expected.norm()


def test_weights_that_are_not_renormalised(device, launches):
    layer = RoutedLayer(SHAPE, device)
    ids = layer.inputs.topk_ids
    layer.route(layer.logits.float().softmax(1).gather(1, ids.long()), ids)
    assert layer.error(served(layer, device, renormalize=False)(layer.x, layer.logits)) < 0.01
    assert launches[-1].scores is not None


def test_any_other_routing_is_left_to_vllm(device, launches):
    layer = RoutedLayer(SHAPE, device)
    weights, ids = (routes.flip(0) for routes in layer.inputs[1:3])
    layer.route(weights, ids)
    built = served(layer, device, custom_routing_function=lambda **_: (weights, ids.long()))
    assert layer.error(built(layer.x, layer.logits)) < 0.01
    assert launches[-1].scores is None


def test_vllm_routes_while_it_records_the_choices(device):
    layer, recorded = RoutedLayer(SHAPE, device), []
    built = served(layer, device)
    built.runner.router.set_capture_fn(recorded.append)
    assert layer.error(built(layer.x, layer.logits)) < 0.01
    assert recorded[0].equal(layer.inputs.topk_ids)


@pytest.mark.parametrize("quant", ["bf16", "fp8_tensor"])
def test_a_routing_weight_on_the_input_is_applied_once(device, launches, quant):
    layer = RoutedLayer(replace(SHAPE, topk=1, doweight_stage1=1).with_quant(quant), device)
    layer.route(layer.logits.float().softmax(1).amax(1, keepdim=True), layer.inputs.topk_ids)
    built = served(layer, device, apply_router_weight_on_input=True, renormalize=False)
    out = built(layer.x, layer.logits)
    if quant == "bf16":
        assert layer.error(out) < 0.01
    else:  # The static scale is for the weighted tokens, which only vLLM makes.
        weighted = (layer.x * layer.inputs.topk_weights.to(layer.x)).to(layer.x)
        layer.inputs = layer.inputs._replace(x=weighted)
        layer.inputs.topk_weights.fill_(1)
        assert layer.error(out) < 0.02
    assert (launches[-1].scores is None) == (quant == "fp8_tensor")


def test_the_summary_names_the_tuned_rows_and_is_a_source_of_shapes(
    device, logged, launches, tmp_path, monkeypatch
):
    layer = RoutedLayer(SHAPE, device)
    tuned = plan("swap_t32x64x128_w4_s2", "swap_t32x128x128_w4_s2_atomic")
    table = write_table(
        tmp_path / "t.csv", layer.x.device, (SHAPE.with_token(4), tuned.candidate())
    )
    monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(table))
    monkeypatch.setenv("MOETUNE_VLLM", "1")
    model = [VllmLayer(SHAPE, device, **options) for options in ({}, {}, {"swiglu_beta": 9.0})]
    for built in model[:2]:
        built.load(layer.weights, finish=False)
    for built in model:
        built.runner.process_weights_after_loading()
    model[0](layer.x, layer.logits)

    assert launches[-1].plan == tuned.in_fixed_order()
    digest = hashlib.sha256(table.read_bytes()).hexdigest()[:12]
    assert logged[-1:] == [
        "moetune: serving 2 of 3 MoE layers (model_dim=128 inter_dim=128 expert=4 topk=2 ep=1 "
        "gated=1 quant=bf16 dtype=bfloat16 activation=silu); token counts tuned=4 shipped=none "
        f"untuned=1,2,8,16; routed by moetune, table {table} sha256={digest}"
    ]
    log, text = Log("server.log"), "\n".join(logged).encode()
    PluginLines().read(log, text, len(text), 0)
    assert [shape for _, shape in log.misses] == [SHAPE.with_token(2**n) for n in range(5)]


@pytest.mark.gpu
@pytest.mark.parametrize("token", [1, 16])
def test_a_layer_replays_in_a_cuda_graph_that_was_captured_on_padding(token):
    layer = RoutedLayer(GPT_OSS.with_quant("mxfp4_w").with_token(token), "cuda", biased=True)
    built, padding = served(layer, "cuda"), torch.ones(token, dtype=torch.bool, device="cuda")
    built(layer.x, layer.logits, padding)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = built(layer.x, layer.logits, padding)
    padding.fill_(False)
    graph.replay()
    assert layer.error(out) < 0.01
