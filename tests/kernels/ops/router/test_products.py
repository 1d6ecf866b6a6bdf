import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import Constants
from moetune.kernels.ops.router.products import exact_dot

SIZE = 64


def truncated(values):
    return (values.view(np.int32) & -0x2000).view(np.float32)


def rounded(values):
    return truncated((values.view(np.int32) + 0x1000).view(np.float32))


def multiply(X, GROUND, OUT, SIZE: tl.constexpr, CHIP: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    zeros = tl.full((SIZE, SIZE), 0, tl.float32)
    product = exact_dot(tl.load(X + offsets), tl.load(GROUND + offsets), zeros, CHIP)
    tl.store(OUT + offsets, product)


@pytest.mark.parametrize(
    ("arch", "to_tf32"), [("sm_90", truncated), ("sm_100", truncated), ("sm_100", rounded)]
)
def test_three_tf32_products_keep_fp32_accuracy(device, monkeypatch, arch, to_tf32):
    """The interpreter computes TF32 as fp32, so here its operands lose their bits first."""
    if device != "cpu":
        pytest.skip("it emulates the tensor cores in the interpreter")
    dot = InterpreterBuilder.create_dot

    def tf32_dot(builder, a, b, *rest):
        a, b = (TensorHandle(to_tf32(np.ascontiguousarray(v.data)), v.dtype) for v in (a, b))
        return dot(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", tf32_dot)
    x, ground, out = torch.randn(3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    triton.jit(multiply)[(1,)](x, ground, out, SIZE, Constants(Chip(arch, 1)))
    expected = x.double() @ ground.double().T
    assert (out - expected).norm() / expected.norm() < 1e-6
