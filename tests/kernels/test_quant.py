from dataclasses import replace

import pytest
import torch

from moetune.kernels.harness.problems import MoeProblem, Routes
from moetune.kernels.quant import dequantize_weight, quantize_weight, scale_size
from moetune.kernels.quant.mx import dequantize_mxfp4, quantize_mxfp4
from moetune.kernels.reference import moe_reference
from moetune.kernels.shapes import MoeShape, q_types_by_block, shape_of
from moetune.kernels.table import MOE_COLUMNS


def block(*values):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]])


def test_mxfp4_packs_the_low_nibble_first():
    packed, scales = quantize_mxfp4(block(0.5, -6.0, 3.0, 1.0))
    assert (packed[0, :2].tolist(), scales.item()) == ([0xF1, 0x25], 127)


def test_mxfp4_ties_go_to_even():
    rounded = dequantize_mxfp4(*quantize_mxfp4(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0)))
    assert rounded[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize(("amax", "exponent"), [(6.0, 0), (6.001, 1), (3.0, -1), (0.0, -126)])
def test_the_mxfp4_scale_never_clips(amax, exponent):
    assert quantize_mxfp4(block(amax))[1].item() == 127 + exponent


@pytest.mark.parametrize(
    ("quant", "limit"),
    [
        *[(quant, 0.03) for quant in ("fp8_block", "fp8_token", "fp8_tensor", "mxfp8")],
        *[("mxfp4", 0.13), ("int4_w", 0.11), ("int8_w", 0.01)],
    ],
)
def test_weights_come_back_within_their_precision(quant, limit):
    weight = torch.randn(2, 200, 160, generator=torch.Generator().manual_seed(0))
    values, scales = quantize_weight(weight, quant, torch.float8_e4m3fn)
    assert scales.shape[1:] == scale_size(quant, 200, 160)
    assert (dequantize_weight(values, scales, quant) - weight).norm() < limit * weight.norm()


def test_nvfp4_has_a_scale_for_16_values_under_one_for_the_tensor():
    weight = torch.cat([block(0.5, -6.0, 3.0, 1.0)[:, :16], block(1.5, 0.25)[:, :16]], 1) * 448 * 3
    packed, (blocks, _, global_scale, _) = quantize_weight(weight, "nvfp4_w", torch.uint8)
    assert (packed[0, :2].tolist(), packed[0, 8].item()) == ([0xF1, 0x25], 0x27)
    assert (blocks.float().tolist(), global_scale.tolist()) == ([[448, 112]], [[3]])


def test_zero_points_give_a_lopsided_group_all_sixteen_levels():
    weight = (torch.arange(32.0) // 2 - 3)[None]
    packed, scales = quantize_weight(weight, "int4_w", torch.uint8, zero_points=True)
    assert (scales.blocks.item(), scales.zero_points.item()) == (1, 3)
    assert dequantize_weight(packed, scales, "int4_w").equal(weight)


def test_int4_packs_the_low_nibble_first_and_adds_eight():
    packed, scales = quantize_weight(block(1.0, -7.0, 3.0, 0.0), "int4_w", torch.uint8)
    assert (packed[0, :2].tolist(), scales.item()) == ([0x19, 0x8B], 1.0)


@pytest.mark.parametrize(
    ("quant", "q_type"),
    [
        (quant, q_type)
        for quant in ("mxfp8", "fp8_block", "int4_w", "int8_w")
        for q_type in q_types_by_block(quant).values()
    ],
)
def test_a_problem_in_any_block_is_near_its_16_bit_twin(quant, q_type):
    plain = MoeShape(5, 256, 128, 4, 2, extra_routes=1)
    shape = replace(plain.with_quant(quant), q_type=q_type)
    problem, twin = MoeProblem(shape, "cpu"), MoeProblem(plain, "cpu")
    weights, inputs = problem.weights(), problem.inputs(5, Routes.UNEQUAL)
    assert (shape.quant, inputs.topk_ids.shape) == (quant, (5, 3))
    for made, outlined in zip(weights[1:5], problem.outline(5)[0][1:5], strict=True):
        assert (made.shape, made.dtype) == (outlined.shape, outlined.dtype)
    out = moe_reference(weights, inputs, block=shape.quant_block)
    expected = moe_reference(twin.weights(), inputs)
    assert (out - expected).norm() < (0.25 if quant == "int4_w" else 0.08) * expected.norm()


def test_a_shape_without_sparse_columns_is_spelled_as_it_always_was():
    shape = MoeShape(5, 256, 128, 4, 2)
    assert list(shape.columns()) == list(MOE_COLUMNS)
    assert list(shape.columns())[-1] == "gate_mode"
    for each in (shape, replace(shape, extra_routes=1)):
        assert shape_of("moe", each.columns()) == each
