"""The scaled kernels' logic, in the interpreter. `test_emulated.py` runs their machine code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import launch_options
from moetune.kernels.ops.moe.device.activations import Rows, quantise_kernel
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import plain_operand
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.quant import round_activations
from moetune.kernels.quant.mx import (
    dequantize_mxfp4,
    dequantize_mxfp8,
    quantize_mxfp4,
    quantize_mxfp8,
)
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import MoeShape
from tests.support.layers import QUANTS, Layer, in_quant, plan

MX_ACTIVATIONS = ("mxfp4", "mxfp4_a8")
MI355X = Chip("gfx950", 256)
SHAPE = MoeShape(3, 160, 96, 3, 2)
SCALED = plan("scaled_t16x64x128_w4_s2", "scaled_t16x128x128_w4_s2_atomic")


def dot_scaled(x, x_scales, x_format, w, w_scales, w_format, acc, _semantic=None):
    """What Triton's interpreter lacks before 3.8."""
    operands = (x, x_scales, w, w_scales)
    x, x_scales, w, w_scales = (torch.tensor(np.array(each.handle.data)) for each in operands)
    if x_format == "e2m1":
        values = dequantize_mxfp4(x, x_scales)
    else:
        values = dequantize_mxfp8(x.view(torch.float8_e4m3fn), x_scales)
    total = acc.handle.data + (values @ dequantize_mxfp4(w.T.contiguous(), w_scales).T).numpy()
    return tl.tensor(TensorHandle(total, tl.float32), acc.type)


@pytest.mark.parametrize("ksplit", [0, 2])
@pytest.mark.parametrize("quant", MX_ACTIVATIONS)
def test_the_scaled_kernels_match_the_reference(device, monkeypatch, quant, ksplit):
    layer = Layer(SHAPE.with_quant(quant), device, biased=True)
    if device == "cpu":
        monkeypatch.setattr(tl, "dot_scaled", dot_scaled)
    elif chip_of(layer.inputs.x.device).arch != "gfx950":
        pytest.skip("needs gfx950, or the interpreter")
    _, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias = layer.weights
    w1 = plain_operand(w1, w1_scale, quant)._replace(bias=w1_bias)
    w2 = plain_operand(w2, w2_scale, quant)._replace(bias=w2_bias)
    chosen = replace(SCALED, ksplit=ksplit)
    with poisoned_allocations():
        out = MoeLaunch(LayerSpec.of(layer.shape), chosen, MI355X, w1, w2, layer.inputs).run()
    assert layer.error(out) < 0.02


@pytest.mark.parametrize("quant", MX_ACTIVATIONS)
def test_rounding_and_packing_are_exactly_the_references(device, quant):
    chance = torch.Generator().manual_seed(0)
    x = torch.randn(4, 256, generator=chance) * 2.0 ** torch.randint(
        -14, 4, (4, 256), generator=chance
    )
    x[0, :32], x[1, :32] = 0, torch.arange(32) / 4 - 1.75  # no scale, and ties
    x = x.bfloat16().to(device)
    is_fp4 = quant == "mxfp4"
    values, scales = quantize_mxfp4(x) if is_fp4 else quantize_mxfp8(x, torch.float8_e4m3fn)
    packed, rounded = Rows(torch.empty_like(values), torch.empty_like(scales)), torch.empty_like(x)
    for target in (packed, Rows(rounded)):
        options = launch_options(
            chip_of(x.device), warps=1, LAYER=LayerSpec(256, 256, 1, 1, quant)
        )
        quantise_kernel[(2,)](x, target, 4, 2, 256, 128, **options)
    expected = round_activations(x, quant)
    assert torch.equal(rounded.float(), expected)
    assert torch.equal((dequantize_mxfp4 if is_fp4 else dequantize_mxfp8)(*packed), expected)


def test_only_gfx950_is_offered_them_and_only_for_mx_activations():
    offered = {
        (chip.arch, quant)
        for chip in (MI355X, Chip("gfx942", 304), Chip("sm_90", 132))
        for quant in QUANTS
        for group in moe_space(in_quant(MoeShape(16, 256, 128, 4, 2), quant), chip).groups
        if group.family == "scaled"
    }
    assert offered == {("gfx950", quant) for quant in MX_ACTIVATIONS}
    with pytest.raises(InvalidCandidate, match="need gfx950"):
        require_runnable(SCALED, LayerSpec.of(SHAPE.with_quant("mxfp4")), Chip("gfx942", 304))


def test_they_are_tried_first_but_are_not_the_default():
    space = moe_space(SHAPE.with_quant("mxfp4").with_token(16), MI355X)
    assert MoePlan.of(space.starts[0]).gate_up.scaled
    assert not MoePlan.of(space.default).gate_up.scaled
    with pytest.raises(InvalidCandidate, match="pairs only with another"):
        MoePlan.of(replace(space.default, kernel_name2=space.starts[0].kernel_name2))
