import math
from dataclasses import replace

import pytest
import torch

from moetune.kernels.errors import InputError
from moetune.kernels.reference import activate
from moetune.kernels.shapes import FP8, INT4, SWIGLU, MoeShape, shape_of
from moetune.kernels.specs import ACTIVATIONS, FORMATS, UNNAMED_FORMAT, Activation

SHAPE = MoeShape(5, 256, 128, 4, 2)


@pytest.mark.parametrize("quant", FORMATS)
def test_a_shape_finds_its_format_in_either_fp8_flavour(quant):
    shape = SHAPE.with_quant(quant)
    assert shape.format is shape.with_fp8_of("gfx942").format is FORMATS[quant]


def test_columns_that_spell_no_format_have_no_name():
    shape = MoeShape(5, 256, 128, 4, 2, q_dtype_a=FP8, q_dtype_w=INT4)
    assert (shape.quant, shape.format) == (None, UNNAMED_FORMAT)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("silu", "Silu"),
        ("gelu", "Gelu"),
        ("swiglu", "Swiglu"),
        ("relu2", "Relu2"),
        ("situv2", "Situv2"),
        ("gelu_tanh", "GeluTanh"),
        ("swiglustep", "Swiglustep"),
    ],
)
def test_activations_keep_their_stored_spelling(name, stored):
    assert MoeShape(5, 256, 128, 4, 2, f"ActivationType.{stored}").activation == name


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_has_a_torch_twin_that_passes_nan_on(name):
    out = activate(torch.tensor([2.0, torch.nan, 1.0, 1.0]), ACTIVATIONS[name], gated=True)
    assert out.isnan().tolist() == [False, True]


def test_the_torch_twin_takes_its_constants_from_the_record():
    activation = Activation("swiglu", alpha=0.0, limit=2.0, up_offset=0.5)
    out = activate(torch.tensor([9.0, -9.0, -9.0, 1.0]), activation, gated=True)
    assert out.tolist() == [1.0 * -1.5, -4.5 * 1.5]


@pytest.mark.parametrize(
    ("act", "stored"),
    [
        (ACTIVATIONS["swiglu"], {}),
        (ACTIVATIONS["situv2"], {}),
        (Activation("silu", limit=10), {"swiglu_limit": 10.0}),
        (Activation("swiglu", 1.5, 7.0, 1.0), {"swiglu_alpha": 1.5}),
        (Activation("swiglustep", limit=16.0), {"swiglu_limit": 16.0}),
        (Activation("situv2", gate_cap=1.0), {"situ_beta": 1.0, "situ_linear_beta": -1.0}),
    ],
    ids=str,
)
def test_a_shape_stores_only_the_unusual_constants_and_keeps_them_out_of_its_key(act, stored):
    shape, usual = SHAPE.with_act(act), SHAPE.with_act(ACTIVATIONS[act.kind])
    assert shape.columns() == usual.columns() | stored
    assert shape_of("moe", shape.columns()).act == act
    assert shape.key() == usual.key()


def test_equal_constants_have_one_spelling():
    assert replace(SHAPE, act_type=SWIGLU, swiglu_limit=7) == replace(SHAPE, act_type=SWIGLU)
    assert repr(replace(SHAPE, swiglu_limit=10)) == repr(replace(SHAPE, swiglu_limit=10.0))


def test_swiglu_without_its_limit_does_not_regain_it_in_a_shape():
    unclamped = replace(ACTIVATIONS["swiglu"], limit=None)
    assert SHAPE.with_act(unclamped).act == replace(unclamped, kind="silu")


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *(("swiglu_limit", value) for value in (-1.0, math.inf, math.nan, "10", True, None)),
        ("situ_beta", 4.0),
    ],
)
def test_a_constant_that_makes_no_sense_is_refused_by_name(column, value):
    with pytest.raises(InputError, match=column):
        replace(SHAPE, **{column: value})
