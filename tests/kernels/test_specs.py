import pytest
import torch

from moetune.kernels.reference import activate
from moetune.kernels.shapes import FP8, INT4, MoeShape
from moetune.kernels.specs import FORMATS, KERNEL_ACTIVATIONS, UNNAMED_FORMAT, Activation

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
    ],
)
def test_activations_keep_their_stored_spelling(name, stored):
    assert MoeShape(5, 256, 128, 4, 2, f"ActivationType.{stored}").activation == name


@pytest.mark.parametrize("name", KERNEL_ACTIVATIONS)
def test_each_activation_has_a_torch_twin_that_passes_nan_on(name):
    out = activate(torch.tensor([2.0, torch.nan, 1.0, 1.0]), KERNEL_ACTIVATIONS[name], gated=True)
    assert out.isnan().tolist() == [False, True]


def test_the_torch_twin_takes_its_constants_from_the_record():
    activation = Activation("swiglu", alpha=0.0, limit=2.0, up_offset=0.5)
    out = activate(torch.tensor([9.0, -9.0, -9.0, 1.0]), activation, gated=True)
    assert out.tolist() == [1.0 * -1.5, -4.5 * 1.5]
