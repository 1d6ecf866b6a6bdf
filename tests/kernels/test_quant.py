import pytest
import torch

from moetune.kernels.quant import (
    dequantize_mxfp4,
    dequantize_weight,
    quantize_mxfp4,
    quantize_weight,
    scale_size,
)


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
    [("fp8_block", 0.03), ("fp8_token", 0.03), ("fp8_tensor", 0.03), ("mxfp4", 0.13)],
)
def test_weights_come_back_within_their_precision(quant, limit):
    weight = torch.randn(2, 200, 160, generator=torch.Generator().manual_seed(0))
    values, scales = quantize_weight(weight, quant, torch.float8_e4m3fn)
    assert scales.shape[1:] == scale_size(quant, 200, 160)
    assert (dequantize_weight(values, scales, quant) - weight).norm() < limit * weight.norm()
