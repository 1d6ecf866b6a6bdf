"""What the accuracy rules admit as rounding, and what they still catch."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.accuracy import QUANTISED_ERROR_LIMIT, truncation_error
from moetune.kernels.harness.problems import MoeProblem, Routes
from moetune.kernels.quant import dequantize_weight, round_activations
from moetune.kernels.reference import Numerics, activate
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import ACTIVATIONS

SHAPE = MoeShape(1, 896, 128, 10, 9)
TOKENS = (1, 2, 15, 128)


def nearest(values):
    return values.bfloat16().float()


def truncated(values):
    return (values.view(torch.int32) & -(2**16)).view(torch.float32)


@cache
def problem_and_weights(quant):
    problem = MoeProblem(SHAPE.with_quant(quant), "cpu")
    return problem, problem.weights()


def split_k_layer(weights, inputs, splits=7, to_bf16=nearest, quantise_input=True):
    """The layer as a kernel computes it that keeps every partial sum in bf16."""
    quantise = partial(round_activations, quant=weights.quant)
    x = quantise(inputs.x) if quantise_input else inputs.x.float()
    out = torch.zeros_like(x)
    for expert in inputs.topk_ids.unique():
        w1, w2 = (
            dequantize_weight(weight[expert], scale[expert], weights.quant)
            for weight, scale in ((weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale))
        )
        tokens, slots = (inputs.topk_ids == expert).nonzero().T
        projected = 0
        for rows, columns in zip(x[tokens].chunk(splits, 1), w1.chunk(splits, 1), strict=True):
            projected = to_bf16(projected + to_bf16(rows @ columns.T))
        down = quantise(to_bf16(activate(projected, ACTIVATIONS["silu"], gated=True))) @ w2.T
        down = to_bf16(down * inputs.topk_weights[tokens, slots, None])
        out[tokens] = to_bf16(out[tokens] + down)
    return out


def case(quant, token, routing=Routes.EQUAL, seed=0, **leeway):
    problem, weights = problem_and_weights(quant)
    inputs = problem.inputs(token, routing, seed)
    return weights, inputs, problem.judge(weights, inputs, replace(Numerics.of(quant), **leeway))


@pytest.mark.parametrize("to_bf16", [nearest, truncated])
def test_split_k_in_bf16_passes_though_it_flips_mxfp4_codes(to_bf16):
    errors = []
    for seed, token in enumerate(TOKENS):
        weights, inputs, judge = case("mxfp4", token, Routes.UNEQUAL, seed)
        errors += [judge(split_k_layer(weights, inputs, k, to_bf16)) for k in (1, 2, 14)]
    assert max(errors) > QUANTISED_ERROR_LIMIT


def test_truncated_sums_pass_in_16_bits_only_for_a_kernel_that_has_them():
    weights, inputs, strict = case("mxfp4_w", 2)
    *_, judge = case("mxfp4_w", 2, sum_error=truncation_error(torch.bfloat16, 7 + SHAPE.topk))
    out = split_k_layer(weights, inputs, 7, truncated)
    assert judge(out) > 0.01
    with pytest.raises(WrongResult):
        strict(out)


def test_an_unquantised_input_passes_only_for_a_kernel_that_rounds_it_itself():
    weights, inputs, strict = case("mxfp4", 2)
    *_, judge = case("mxfp4", 2, own_input_rounding=True)
    out = split_k_layer(weights, inputs, quantise_input=False)
    assert judge(out) > 0.1
    with pytest.raises(WrongResult):
        strict(out)


def dropped_token(weights, inputs):
    inputs.topk_weights[-1] = 0
    return weights, inputs


def dropped_expert(weights, inputs):
    inputs.topk_weights[-1, 3] = 0
    return weights, inputs


def ignored_routing_weight(weights, inputs):
    inputs.topk_weights[-1, 3] = 1
    return weights, inputs


def misplaced_w1_scale(weights, inputs):
    return weights._replace(w1_scale=weights.w1_scale.roll(1, -1)), inputs


def misplaced_w2_scale(weights, inputs):
    return weights._replace(w2_scale=weights.w2_scale.roll(1, -2)), inputs


@pytest.mark.parametrize(
    "fault",
    [
        dropped_token,
        dropped_expert,
        ignored_routing_weight,
        misplaced_w1_scale,
        misplaced_w2_scale,
    ],
)
@pytest.mark.parametrize(
    ("quant", "leeway"),
    [
        ("mxfp4", {}),
        ("mxfp4", {"own_input_rounding": True}),
        ("fp8_block", {"own_input_rounding": True}),
        ("mxfp4_w", {"sum_error": truncation_error(torch.bfloat16, 8 + SHAPE.topk)}),
    ],
    ids=str,
)
def test_a_fault_is_caught_under_every_leeway(quant, leeway, fault):
    for token in (1, 128):
        weights, inputs, judge = case(quant, token, **leeway)
        inputs = inputs._replace(topk_weights=inputs.topk_weights.clone())
        with pytest.raises(WrongResult):
            judge(split_k_layer(*fault(weights, inputs)))
