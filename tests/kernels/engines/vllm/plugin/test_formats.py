"""Each toolkit's checkpoint through vLLM's real loaders, in int4, NVFP4 and FP8."""

from dataclasses import replace

import pytest
import torch

from moetune.kernels.backends.logs import Log
from moetune.kernels.backends.triton.logs import PluginLines
from moetune.kernels.quant import Scales, dequantize_weight
from moetune.kernels.quant.common import pack_nibbles, reinterpreted, unpack_nibbles
from moetune.kernels.shapes import MoeShape
from tests.kernels.engines.vllm.layers import MOST_TOKENS, RoutedLayer, VllmLayer, checkpoint
from tests.kernels.runtime.tables import write_table
from tests.support.layers import in_quant, plan

pytestmark = pytest.mark.usefixtures("strict")

SHAPE = MoeShape(2, 128, 128, 3, 2)
ROW = plan("swap_t16x64x128_w4_s2", "swap_t16x128x128_w4_s2_reduce").candidate()
BUCKETS = [2**power for power in range(MOST_TOKENS.bit_length())]


def compressed(stored, weights, activations=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return checkpoint("compressed-tensors", format=stored, config_groups={"all": scheme})


FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"}
NVFP4 = {**FP8, "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {**NVFP4, "strategy": "group", "group_size": 32}
# The checkpoint is the usual one of `stock.quant_config` where none is named.
CHECKPOINTS = {
    "compressed-tensors int4": ("int4_w", None),
    "compressed-tensors int4 with zero points": ("int4_w/64z", None),
    "gptq": (
        "int4_w/64",
        checkpoint("auto_gptq", bits=4, group_size=64, sym=True, desc_act=False),
    ),
    "awq": ("int4_w/128z", checkpoint("auto_awq", bits=4, group_size=128, zero_point=True)),
    "modelopt nvfp4": ("nvfp4_w", None),
    "compressed-tensors nvfp4": ("nvfp4_w", compressed("nvfp4-pack-quantized", NVFP4)),
    "compressed-tensors mxfp4": ("mxfp4_w", compressed("mxfp4-pack-quantized", MXFP4)),
    "compressed-tensors mxfp4 with fp4 inputs": (
        "mxfp4_w",
        compressed("mxfp4-pack-quantized", MXFP4, {**MXFP4, "dynamic": True}),
    ),
    "compressed-tensors mxfp4 with fp8 inputs": (
        "mxfp4_w",
        compressed("mxfp4-pack-quantized", MXFP4, {**MXFP4, "num_bits": 8, "dynamic": True}),
    ),
    "auto-round mxfp4": (
        "mxfp4_w",
        checkpoint(
            "inc",
            bits=4,
            group_size=32,
            sym=True,
            data_type="mx_fp",
            packing_format="auto_round:llm_compressor",
        ),
    ),
    "static fp8": ("fp8_tensor", None),
    "modelopt fp8": ("fp8_tensor", checkpoint("modelopt", quant_algo="FP8")),
    "compressed-tensors fp8": ("fp8_tensor", compressed("float-quantized", FP8, FP8)),
}


@pytest.fixture
def tune(device, tmp_path, monkeypatch):
    def write(shape):
        rows = ((shape.with_token(bucket), ROW) for bucket in BUCKETS)
        table = write_table(tmp_path / "tuned.csv", torch.empty(0, device=device).device, *rows)
        monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(table))

    return write


@pytest.fixture(params=[False, True], ids=["plain", "prepacked"])
def layout(request, monkeypatch):
    monkeypatch.setattr(
        "moetune.kernels.ops.moe.layouts.prepacks", lambda quant, _: request.param and "4" in quant
    )


@pytest.fixture(autouse=True)
def transposing_toolkits(logged, monkeypatch):
    """Teaches `stock` to write GPTQ's and AWQ's tensors, which no peer needs."""
    from moetune.kernels.engines.vllm import stock

    def shards(layer, name, values):
        if not name.endswith(("qweight", "scales", "qzeros")):
            return usual_shards(layer, name, values)
        is_gated = name.startswith("w13")
        return zip(("w1", "w3"), values.chunk(2, 1), strict=True) if is_gated else [("w2", values)]

    def parts(weight, scale, quant):
        if quant != "int4_w":
            return usual_parts(weight, scale, quant)
        blocks, zero_points, *_ = Scales.of(scale)
        own = {"scales": blocks.mT, "qweight": weight.view(torch.int32).mT}
        if zero_points is not None:
            own.update(qweight=awq_words(unpack_nibbles(weight)), qzeros=awq_words(zero_points))
        return {**usual_parts(weight, scale, quant), **own}

    usual_shards, usual_parts = stock._shards, stock._parts
    monkeypatch.setattr(stock, "_shards", shards)
    monkeypatch.setattr(stock, "_parts", parts)


def awq_words(codes):
    """As AutoAWQ packs them: eight rows to a word, the even ones first."""
    ordered = codes.mT.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return reinterpreted(pack_nibbles(ordered.flatten(-2)), torch.int32)


def built_for(layer, device, config=None, **options):
    options.update({"quant_config": config()} if config else {})
    built = VllmLayer(layer.shape, device, **options)
    assert built.awaits_weights
    return built


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_served_from_its_rows(device, tune, logged, name):
    quant, config = CHECKPOINTS[name]
    # vLLM may pad MXFP4 to this width, for Marlin.
    shape = replace(SHAPE, model_dim=256) if quant == "mxfp4_w" else SHAPE
    layer = RoutedLayer(in_quant(shape, quant), device)
    tune(layer.shape)
    built = built_for(layer, device, config).load(layer.weights)
    assert layer.error(built(layer.x, layer.logits)) < 0.01

    log, text = Log("server.log"), "\n".join(logged).encode()
    PluginLines().read(log, text, len(text), 0)
    assert [shape for _, shape in log.misses] == list(map(layer.shape.with_token, BUCKETS))


@pytest.mark.parametrize("name", ["awq", "compressed-tensors nvfp4"])
def test_reloaded_weights_keep_one_copy_at_the_same_addresses(device, tune, layout, name):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    from moetune.kernels.engines.vllm import stock

    quant, config = CHECKPOINTS[name]
    layer = RoutedLayer(in_quant(SHAPE, quant), device)
    tune(layer.shape)
    built = built_for(layer, device, config)
    experts = built.runner.routed_experts
    before = sum(parameter.nbytes for parameter in experts.parameters())
    built.load(layer.weights)
    assert sum(parameter.nbytes for parameter in experts.parameters()) < 1.1 * before
    assert len(experts.get_expert_weights()) <= 6

    addresses = {name: weight.data_ptr() for name, weight in experts.named_parameters()}
    w1, w2 = (weight.flip(0) for weight in layer.weights[1:3])
    layer.weights = layer.weights._replace(w1=w1, w2=w2)
    with set_current_vllm_config(built.config), torch.device(device):
        reload.initialize_layerwise_reload(built.runner)
        stock.load_checkpoint(experts, layer.weights)
        reload.finalize_layerwise_reload(built.runner, None)
    assert layer.error(built(layer.x, layer.logits)) < 0.01
    assert {name: weight.data_ptr() for name, weight in experts.named_parameters()} == addresses


@pytest.mark.parametrize("name", ["modelopt nvfp4", "compressed-tensors nvfp4"])
def test_vllm_reads_these_nvfp4_checkpoints_as_the_reference_does(device, name):
    from moetune.kernels.engines.vllm import stock

    layer, config = RoutedLayer(SHAPE.with_quant("nvfp4_w"), device), CHECKPOINTS[name][1]
    built = VllmLayer(layer.shape, device, **({"quant_config": config()} if config else {}))
    experts, (_, w1, _, w1_scale, *_) = built.runner.routed_experts, layer.weights
    stock.load_checkpoint(experts, layer.weights)
    theirs = torch.cat([w13 for _, w13, _ in built.method.dequantize_weight(experts)])
    torch.testing.assert_close(theirs, dequantize_weight(w1, w1_scale, "nvfp4_w").bfloat16())


def test_gate_and_up_keep_their_own_nvfp4_scales(device, tune):
    layer = RoutedLayer(SHAPE.with_quant("nvfp4_w"), device)
    tune(layer.shape)
    built = built_for(layer, device)
    from moetune.kernels.engines.vllm import stock

    experts = built.runner.routed_experts
    stock.load_checkpoint(experts, layer.weights)
    experts.w13_weight_scale_2.data[:, 1] *= 3
    experts.quant_method.process_weights_after_loading(experts)
    assert layer.error(built(layer.x, layer.logits) / 3) < 0.01


@pytest.mark.parametrize(
    ("whole", "ranks", "own"),
    [
        (in_quant(replace(SHAPE, inter_dim=384), "fp8_block"), 2, "fp8_block/64"),
        (in_quant(SHAPE, "int4_w/64z"), 2, "int4_w/64z"),
    ],
    ids=["fp8 in narrower blocks", "int4"],
)
def test_the_ranks_add_up_to_the_unsplit_layer(device, tune, whole, ranks, own):
    layer = RoutedLayer(whole, device)
    tune(in_quant(replace(whole, inter_dim=whole.inter_dim // ranks), own))
    parts = [
        built_for(layer, device, ranks=ranks, rank=rank).load(layer.weights)(layer.x, layer.logits)
        for rank in range(ranks)
    ]
    # The ranks quantise activations in their own blocks.
    layer.shape = in_quant(whole, own)
    assert layer.error(sum(part.float() for part in parts)) < 0.02
