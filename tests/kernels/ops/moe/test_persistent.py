"""Gluon has no interpreter, so these need an sm_90 GPU. `test_machine_code` compiles them."""

import pytest
import torch

from moetune.kernels.harness.problems import Routes
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families.persistent.program import step_depth
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import FP16, GELU, RELU2, SWIGLU, MoeShape
from tests.support.layers import (
    NEWER_ACTIVATIONS,
    QUANTS,
    Layer,
    in_quant,
    in_whole_blocks,
    interleaved,
    one_scale_each,
    plan,
)

pytestmark = pytest.mark.gpu
READABLE = [quant for quant in QUANTS if quant != "fp8_block/64"]


@pytest.fixture(autouse=True)
def hopper():
    if chip_of(torch.device("cuda", 0)).arch != "sm_90":
        pytest.skip("needs sm_90")


def persistent(layer, block_m, first, second):
    """Each stage is its columns and what follows the warps in its name, such as `64_s3`."""
    spec = LayerSpec.of(layer.shape)
    gemm = spec.gemm(1, spec.prepacks(Chip("sm_90", 132)))
    depth = step_depth(gemm)
    names = (
        f"persistent_t{block_m}x{stage.replace('_', f'x{depth}_w8_', 1)}"
        for stage in (first, second)
    )
    return plan(*(name.replace("_tma", "") if gemm.format.four_bit else name for name in names))


def new_layer(shape, quant, routing=Routes.LOPSIDED):
    return Layer(in_whole_blocks(in_quant(shape, quant)), "cuda", routing, biased=True)


@pytest.mark.parametrize("quant", READABLE)
def test_every_height_is_right_at_widths_that_no_tile_divides(quant):
    layer = new_layer(MoeShape(70, 336, 208, 9, 2), quant)
    out = layer.launch(persistent(layer, 48, "64_s3_tma", "256_s3_tma_atomic"))
    assert layer.error(out) < 0.02


@pytest.mark.parametrize("quant", ["bf16", "fp8_block", "mxfp4_w"])
def test_tall_blocks_fill_the_queue_and_keep_their_tokens(quant):
    layer = new_layer(MoeShape(1500, 1152, 256, 24, 4), quant)
    out = layer.launch(persistent(layer, 144, "64_s4_g8_tma", "128_s4_g1024_r4_tma_atomic"))
    assert layer.error(out) < 0.02


@pytest.mark.parametrize("quant", ["bf16", "fp8_block", "int4_w/32z"])
def test_tiles_cut_along_k_give_the_same_bits_every_time(quant):
    layer = new_layer(MoeShape(40, 3200, 1664, 3, 2), quant)
    chosen = persistent(layer, 32, "128_s4", "128_s4_reduce")
    first, *others = (layer.launch(chosen) for _ in range(3))
    assert layer.error(first) < 0.02
    assert all(map(first.equal, others))


@pytest.mark.parametrize("quant", ["mxfp4", "mxfp4_a8"])
def test_fp8_tensor_cores_keep_mx_blocks_and_tokens_of_different_scale(quant):
    layer = new_layer(MoeShape(70, 1696, 224, 9, 2), quant)
    layer.weights.w1_scale[..., 0] -= 10
    layer.inputs.x[:, :32] *= 2.0**10
    layer.inputs.x[::2] *= 2.0**-20
    out = layer.launch(persistent(layer, 48, "64_s3_fp8", "256_s3_fp8_atomic"))
    assert layer.error(out) < 0.02


@pytest.mark.parametrize(
    ("quant", "changes"),
    [
        ("fp8_token", {"act_type": GELU, "doweight_stage1": 1}),
        ("nvfp4_w", {"act_type": SWIGLU, "ep": 2, "dtype": FP16}),
        ("fp8_block", {"act_type": RELU2, "use_g1u1": 0}),
        ("int4_w/128z", {"dtype": FP16}),
    ],
    ids=["gelu weighted early", "swiglu on one rank of two", "ungated relu2", "int4 in fp16"],
)
def test_what_real_models_need(quant, changes):
    layer = new_layer(MoeShape(50, 256, 128, 3, 2, **changes), quant, Routes.EQUAL)
    out = layer.launch(persistent(layer, 32, "128_s2_tma", "128_s2_tma_reduce"))
    assert layer.error(out) < 0.02


@pytest.mark.parametrize("act", NEWER_ACTIVATIONS, ids=lambda act: act.kind)
def test_an_activation_with_a_models_own_constants(act):
    layer = new_layer(MoeShape(50, 256, 128, 3, 2).with_act(act), "bf16")
    assert (
        layer.error(layer.launch(persistent(layer, 32, "128_s2_tma", "128_s2_tma_reduce"))) < 0.01
    )


@pytest.mark.parametrize("first", ["64_s3", "64_s3_tma"])
def test_gate_and_up_rows_may_alternate(first):
    layer = new_layer(MoeShape(50, 256, 208, 3, 2, SWIGLU), "bf16")
    out = layer.launch(persistent(layer, 32, first, "128_s2_tma_reduce"), stored=interleaved)
    assert layer.error(out) < 0.01


def test_per_tensor_fp8_may_have_one_scale_for_an_expert():
    layer = new_layer(MoeShape(50, 256, 128, 3, 2), "fp8_tensor")
    chosen = persistent(layer, 32, "128_s2_tma", "128_s2_tma_reduce")
    assert layer.error(layer.launch(chosen, stored=one_scale_each)) < 0.02


@pytest.mark.parametrize("early", [0, 1], ids=["weighted last", "weighted early"])
def test_a_scale_multiplies_an_atomic_sum(early):
    layer = new_layer(MoeShape(50, 256, 128, 3, 2, doweight_stage1=early), "bf16")
    out = layer.launch(persistent(layer, 32, "128_s2_tma", "128_s2_tma_atomic"), scale=2.5)
    assert layer.error(out.float() / 2.5) < 0.02


@pytest.mark.parametrize(
    "chosen",
    [
        plan("persistent_t32x64x128_w8_s3_tma", "swap_t32x64x128_w4_s3_atomic"),
        plan("swap_t32x64x128_w4_s3", "persistent_t32x128x128_w8_s3_tma_atomic", ksplit=2),
    ],
    ids=["first", "second"],
)
def test_a_stage_pairs_with_another_family_and_skips_padded_tokens(chosen):
    layer = new_layer(MoeShape(50, 512, 256, 4, 2), "fp8_block")
    assert layer.error(layer.launch(chosen)) < 0.02
    layer.inputs.topk_ids.fill_(-1)
    assert not layer.launch(chosen).any()
