import random
from contextlib import suppress
from dataclasses import replace
from itertools import product

import pytest
import torch
from triton import OutOfResources

from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.problems import Routes
from moetune.kernels.ops.moe import sorting
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import plain_operand
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.quant import Scales
from moetune.kernels.reference import Numerics, moe_reference, route_reference
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import BF16, FP16, GELU, RELU2, SWIGLU, MoeShape
from moetune.kernels.specs import Activation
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

SORTED = plan("tile_t16x128x128_w4_s2", "tile_t16x128x128_w4_s2_reduce")
GEMV = plan("gemv_t1x64x256_w8_s1", "gemv_t1x64x128_w8_s2_r2_reduce")
FUSED = plan("fused_t16x128x128_w4_s3", "fused_t16x128x128_w4_s3_atomic")
FAMILIES = {
    "tile": SORTED,
    "swap": plan("swap_t16x64x128_w4_s3_g8", "swap_t16x64x256_w4_s3_g1024_r4_atomic"),
    "split": plan("swap_t16x128x128_w4_s2", "swap_t16x128x128_w4_s2_atomic", ksplit=2),
    "gemv": GEMV,
}


def ragged(quant, token=3, **changes):
    """Widths that no tile divides, as far as the quantisation allows."""
    return in_whole_blocks(in_quant(MoeShape(token, 200, 136, 3, 2, **changes), quant))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quant", QUANTS)
def test_each_family_matches_the_reference(device, quant, family):
    layer = Layer(ragged(quant, token=1 if family == "gemv" else 3), device)
    assert layer.error(layer.launch(FAMILIES[family])) < 0.02


@pytest.mark.parametrize(
    ("quant", "family", "dtype"),
    [
        *product(("mxfp4_w", "nvfp4_w", "int4_w", "int4_w/64z"), ("swap", "gemv"), [BF16]),
        *product(("int4_w/32z", "int4_w/64", "int4_w/128"), ["swap"], [BF16]),
        *product(("nvfp4_w", "int4_w", "int4_w/128z"), ["swap"], [FP16]),
    ],
)
def test_prepacked_weights_match_the_reference(device, quant, family, dtype):
    layer = Layer(ragged(quant, token=1, dtype=dtype), device)
    assert layer.error(layer.launch(FAMILIES[family], prepacked=True)) < 0.006


@pytest.mark.parametrize(
    ("quant", "changes", "first", "second"),
    [
        ("mxfp4_w", {"act_type": SWIGLU, "ep": 2}, "16x128_w4_s3", "16x128_w4_s3_r2"),
        ("int4_w/64z", {"dtype": FP16, "topk": 3}, "32x256_w4_s4", "32x256_w4_s3_r2"),
        ("nvfp4_w", {"use_g1u1": 0, "doweight_stage1": 1}, "16x128_w4_s3", "32x128_w1_s4"),
    ],
    ids=["split K", "two passes over the experts", "ungated, and one warp"],
)
def test_gemv_on_the_tensor_cores_matches_the_reference(device, quant, changes, first, second):
    shape = in_whole_blocks(in_quant(replace(MoeShape(2, 300, 136, 3, 2), **changes), quant))
    layer = Layer(shape, device, biased=True)
    chosen = plan(f"gemv_t1x{first}_mma", f"gemv_t1x{second}_mma_reduce")
    assert layer.error(layer.launch(chosen, prepacked=True)) < 0.006


@pytest.mark.parametrize(("quant", "ksplit"), [("mxfp4_w", 0), ("int4_w", 2)])
def test_blocks_of_eight_on_two_warps_match_the_reference(device, quant, ksplit):
    layer = Layer(in_quant(MoeShape(11, 256, 32, 2, 2), quant), device)
    chosen = plan("swap_t8x16x128_w2_s4", "swap_t8x32x128_w2_s4_reduce", ksplit)
    assert layer.error(layer.launch(chosen, prepacked=True)) < 0.006


@pytest.mark.parametrize(
    ("quant", "changes"),
    [
        ("bf16", {"act_type": GELU, "doweight_stage1": 1, "use_g1u1": 0}),
        ("mxfp4_w", {"act_type": SWIGLU, "ep": 2}),
        ("int4_w", {"dtype": FP16}),
    ],
)
def test_one_kernel_runs_both_gemms_and_adds_each_bias_once(device, quant, changes):
    layer = Layer(ragged(quant, token=2, **changes), device, Routes.EQUAL, biased=True)
    assert layer.error(layer.launch(FUSED, prepacked=quant != "bf16")) < 0.006


@pytest.mark.parametrize("prepacked", [False, True], ids=["plain", "prepacked"])
def test_every_nvfp4_scale_is_exact(device, prepacked):
    layer = Layer(MoeShape(1, 128, 16, 1, 1, dtype=FP16).with_quant("nvfp4_w"), device)
    blocks, _, global_scale, _ = layer.weights.w2_scale
    blocks.view(torch.uint8)[0, :127, 0] = torch.arange(127)
    # Each row's own scale makes up for its block's, so that no error can hide in a small row.
    by_row = global_scale * 448 / blocks.float().clamp(min=2**-9)
    layer.weights = layer.weights._replace(w2_scale=Scales(blocks, global_scale=by_row))
    shallow = plan("swap_t16x64x128_w4_s3", "swap_t16x64x128_w4_s3_reduce")
    out = layer.launch(shallow, prepacked)
    expected = moe_reference(layer.weights, layer.inputs, numerics=Numerics(None, torch.float16))
    torch.testing.assert_close(
        out.float(), expected, rtol=0, atol=0.004 * expected.abs().max().item()
    )


@pytest.mark.parametrize(
    ("quant", "widths", "chosen"),
    [
        ("fp8_block/32", (224, 160), FAMILIES["swap"]),
        ("fp8_block/32", (224, 160), FAMILIES["split"]),
        (
            "fp8_block/32",
            (96, 160),
            plan("gemv_t1x32x128_w4_s1", "gemv_t1x32x256_w4_s1_r2_reduce"),
        ),
        (
            "fp8_block/64",
            (320, 192),
            plan("swap_t16x32x128_w4_s2", "tile_t16x256x128_w4_s2_atomic"),
        ),
    ],
    ids=["one step", "split", "gemv", "tiles narrower than a block"],
)
def test_narrow_fp8_blocks_at_widths_that_no_depth_divides(device, quant, widths, chosen):
    layer = Layer(in_quant(MoeShape(2, *widths, 2, 2), quant), device)
    assert layer.error(layer.launch(chosen)) < 0.02


@pytest.mark.parametrize("width", [1376, 1408])
def test_a_deep_tile_of_prepacked_mxfp4_may_overshoot_k(device, width):
    layer = Layer(MoeShape(2, width, 64, 2, 1).with_quant("mxfp4_w"), device)
    deep = plan("swap_t16x64x512_w4_s2", "swap_t16x256x128_w8_s2_reduce")
    assert layer.error(layer.launch(deep, prepacked=True)) < 0.005


def test_prepacked_mxfp4_keeps_blocks_of_very_different_scale(device):
    layer = Layer(ragged("mxfp4_w", token=1), device)
    layer.weights.w1_scale[..., 0] -= 40
    layer.weights.w2_scale[:, ::2] += 20
    layer.inputs.x[:, :32] *= 2.0**40
    assert layer.error(layer.launch(FAMILIES["swap"], prepacked=True)) < 0.005


@pytest.mark.parametrize("token", [5, 17, 70])
@pytest.mark.parametrize(
    "bands",
    [
        plan("tile_t64x128x128_w8_s2_tail", "swap_t64x64x128_w4_s2_r4_tail_atomic"),
        plan("swap_t48x64x128_w4_s2", "tile_t48x128x128_w4_s2_reduce"),
    ],
    ids=["tail", "two bands"],
)
def test_every_band_of_a_block_is_computed(device, bands, token):
    layer = Layer(MoeShape(token, 128, 128, 1, 1).with_quant("fp8_block"), device)
    assert layer.error(layer.launch(bands)) < 0.02


@pytest.mark.parametrize(
    "chosen", [SORTED, FAMILIES["split"], GEMV], ids=["sorted", "split", "gemv"]
)
@pytest.mark.parametrize(
    "changes",
    [
        {"act_type": GELU, "doweight_stage1": 1},
        {"act_type": SWIGLU, "ep": 2},
        {"act_type": RELU2, "use_g1u1": 0},
    ],
    ids=["gelu weighted early", "swiglu on one rank of two", "ungated relu2"],
)
def test_what_real_models_need(device, changes, chosen):
    layer = Layer(MoeShape(2, 96, 48, 3, 2, **changes), device, Routes.EQUAL, biased=True)
    layer.inputs.x.mul_(4)  # reaches SwiGLU's clamp
    assert layer.error(layer.launch(chosen)) < 0.006


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "quant", "token", "ep", "dtype"),
    [
        ("gemv", "bf16", 2, 1, torch.bfloat16),
        ("split", "fp8_block", 5, 1, torch.bfloat16),
        ("tile", "bf16", 19, 2, torch.float32),
        ("tile", "bf16", 9, 7, torch.float16),
    ],
    ids=["before gemv", "in the sort", "in the sort, on one rank", "before the sort"],
)
def test_a_call_routes_its_tokens_and_skips_the_padding(device, family, quant, token, ep, dtype):
    layer = Layer(MoeShape(token, 128, 128, 5, 3, ep=ep).with_quant(quant), device)
    chance = torch.Generator().manual_seed(token)
    logits = torch.randn(token, 5 * ep, generator=chance).to(device, dtype)
    weights, ids = route_reference(logits.double(), 3)
    padding = torch.arange(token, device=device) % 4 == 1
    x, routed_weights, routed_ids, _ = layer.inputs
    x[padding], logits[padding] = torch.nan, torch.nan

    out = layer.launch(FAMILIES[family], scores=Scores(logits, padding))
    assert routed_ids.equal(ids.masked_fill(padding[:, None], -1))
    torch.testing.assert_close(routed_weights[~padding], weights[~padding].float())
    assert not out[padding].any()
    layer.inputs = layer.inputs._replace(
        x=x[~padding], topk_weights=weights[~padding], topk_ids=ids[~padding]
    )
    assert layer.error(out[~padding]) < 0.02


@pytest.mark.parametrize("family", ["tile", "gemv"])
def test_an_expert_map_that_points_past_the_weights_adds_nothing(device, family):
    layer = Layer(MoeShape(1, 128, 128, 2, 4, ep=2), device)
    layer.inputs.expert_map[-1] = 2
    out = layer.launch(FAMILIES[family])
    layer.inputs.expert_map[-1] = -1
    assert layer.error(out) < 0.006


@pytest.mark.parametrize("family", [*FAMILIES, "fused"])
def test_a_call_may_write_its_output_over_its_tokens(device, family):
    layer = Layer(MoeShape(2, 128, 128, 3, 2), device)
    tokens = layer.inputs.x.clone()
    out = layer.launch(FAMILIES.get(family, FUSED), out=layer.inputs.x)
    assert out is layer.inputs.x
    layer.inputs = layer.inputs._replace(x=tokens)
    assert layer.error(out) < 0.006


@pytest.mark.parametrize("early", [0, 1], ids=["weighted last", "weighted early"])
@pytest.mark.parametrize("family", [*FAMILIES, "fused"])
def test_a_scale_multiplies_the_output(device, family, early):
    layer = Layer(MoeShape(1, 64, 32, 2, 2, doweight_stage1=early), device, biased=True)
    out = layer.launch(FAMILIES.get(family, FUSED), scale=2.5)
    assert layer.error(out.float() / 2.5) < 0.006


@pytest.mark.parametrize("family", [*FAMILIES, "fused", "tma"])
def test_gate_and_up_rows_may_alternate(device, family):
    by_tma = plan("tile_t16x32x64_w4_s2_tma", "tile_t16x64x64_w4_s2_reduce")
    layer = Layer(MoeShape(1, 64, 48, 2, 2, SWIGLU), device, biased=True)
    if family == "tma" and not chip_of(layer.inputs.x.device).has_tma:
        pytest.skip("needs TMA")
    chosen = {**FAMILIES, "fused": FUSED, "tma": by_tma}[family]
    assert layer.error(layer.launch(chosen, stored=interleaved)) < 0.006


@pytest.mark.parametrize("family", ["swap", "gemv"])
def test_per_tensor_fp8_may_have_one_scale_for_an_expert(device, family):
    layer = Layer(MoeShape(1, 128, 128, 3, 3).with_quant("fp8_tensor"), device)
    assert layer.error(layer.launch(FAMILIES[family], stored=one_scale_each)) < 0.02


@pytest.mark.parametrize(
    "chosen",
    [FAMILIES["swap"], plan("gemv_t1x32x128_w4_s1", "gemv_t1x32x256_w4_s1_r2_reduce")],
    ids=["swap", "gemv"],
)
def test_fp8_blocks_may_be_narrow_along_the_experts_width_alone(device, chosen):
    layer = Layer(in_quant(MoeShape(1, 256, 96, 2, 2), "fp8_block/32"), device)
    first, second = layer.weights.w1_scale[..., ::4], layer.weights.w2_scale[:, ::4]
    layer.weights = layer.weights._replace(
        w1_scale=first.repeat_interleave(4, 2), w2_scale=second.repeat_interleave(4, 1)
    )

    def coarse(spec, w1, w2):
        w1 = w1._replace(block_scales=first.contiguous())
        return spec, w1, w2._replace(block_scales=second.contiguous())

    assert layer.error(layer.launch(chosen, stored=coarse)) < 0.02


@pytest.mark.parametrize("family", ["split", "gemv", "fused"])
@pytest.mark.parametrize("act", NEWER_ACTIVATIONS, ids=lambda act: act.kind)
def test_an_activation_with_a_models_own_constants(device, act, family):
    layer = Layer(MoeShape(1, 64, 32, 1, 1).with_act(act), device)
    layer.inputs.x.mul_(4)  # reaches the clamps
    assert layer.error(layer.launch(FAMILIES.get(family, FUSED))) < 0.006


def test_an_activation_that_the_kernels_lack_is_refused(device, monkeypatch):
    layer = Layer(MoeShape(1, 128, 128, 1, 1), device)
    unknown = replace(LayerSpec.of(layer.shape), act=Activation("mish"))
    monkeypatch.setattr(LayerSpec, "of", lambda shape: unknown)
    with (
        pytest.raises(InvalidCandidate, match="lack this activation"),
        invalid_if_triton_refuses(),
    ):
        layer.launch(GEMV)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["tile", "gemv"])
@pytest.mark.parametrize("row", [0, 128], ids=["gate", "up"])
def test_the_clamps_of_swiglu_pass_nan_on(device, family, row):
    layer = Layer(MoeShape(1, 128, 128, 1, 1, SWIGLU), device)
    layer.weights.w1[0, row, 0] = torch.nan
    assert layer.launch(FAMILIES[family]).isnan().all()


@pytest.mark.parametrize("is_long", [False, True])
def test_the_sort_lists_each_slot_once_under_its_expert(device, monkeypatch, is_long):
    monkeypatch.setattr(sorting, "QUICK_HISTOGRAM", 0 if is_long else 2**30)
    layer = Layer(MoeShape(70, 32, 32, 33, 9, shared_experts=1), device, Routes.LOPSIDED)
    ids = layer.inputs.topk_ids
    ids[ids == 5], ids[ids == 6] = -1, 33
    w1, w2 = (plain_operand(w, None, "bf16") for w in layer.weights[1:3])
    call = MoeLaunch(LayerSpec.of(layer.shape), SORTED, chip_of(ids.device), w1, w2, layer.inputs)
    with poisoned_allocations():
        sorting.sort_slots(call)
    order, blocks, counters = call.by_expert
    assert not counters.any()
    listed = []
    *blocks, (block_count, _, _) = blocks.tolist()
    assert block_count == sum(count > 0 for *_, count in blocks)
    for expert, start, count in blocks:
        slots = order[start : start + count]
        assert 0 <= count <= 16
        assert (ids.flatten()[slots] == expert).all()
        listed += slots.tolist()
    assert sorted(listed) == ((ids >= 0) & (ids < 33)).flatten().nonzero().flatten().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["default", "start", "drawn"])
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize(
    "shape",
    [MoeShape(3, 2880, 2880, 32, 4, SWIGLU), MoeShape(333, 2048, 192, 33, 9, shared_experts=1)],
    ids=["2880 wide", "192 wide"],
)
def test_candidates_are_right_at_sizes_that_tiles_do_not_divide(shape, quant, source):
    layer = Layer(in_whole_blocks(in_quant(shape, quant)), "cuda", biased=True)
    chance = random.Random(quant)
    space = moe_space(layer.shape, chip_of(layer.inputs.x.device))
    groups = chance.choices(space.groups, k=3)
    candidates = {
        "default": [space.default],
        "start": [chance.choice(space.starts)],
        "drawn": [group.candidate(*map(chance.choice, group.stages)) for group in groups],
    }
    for candidate in candidates[source]:
        with suppress(OutOfResources):  # our estimate of shared memory may be a little low
            assert layer.error(layer.launch(MoePlan.of(candidate))) < 0.03
            return
    pytest.fail("no candidate fits the chip")


@pytest.mark.gpu
def test_4_bit_weights_give_the_same_bits_while_the_tensor_cores_are_busy():
    layer = Layer(MoeShape(64, 7168, 256, 64, 8).with_quant("int4_w"), "cuda")
    chosen = plan("swap_t16x64x128_w4_s3", "swap_t16x64x256_w4_s3_r8_reduce", ksplit=4)
    first, *others = (layer.launch(chosen) for _ in range(50))
    assert layer.error(first) < 0.006
    assert all(map(first.equal, others))


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["fp8_token", "mxfp4", "nvfp4_w", "int4_w/128z"])
def test_fp16_activations_beside_quantised_weights(quant):
    layer = Layer(in_quant(MoeShape(40, 512, 256, 8, 2, dtype=FP16), quant), "cuda")
    assert layer.error(layer.run(**layer.prepared())) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        MoeShape(1, 7168, 2048, 160, 8),
        MoeShape(64, 7168, 2048, 160, 8),
        MoeShape(40_000, 7168, 128, 16, 8),
    ],
    ids=str,
)
def test_tensors_past_two_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    layer = Layer(shape, "cuda")
    layer.inputs.topk_ids[0] = torch.arange(shape.expert - shape.topk, shape.expert)
    assert layer.error(layer.run()) < 0.006
