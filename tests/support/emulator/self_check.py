"""Small Triton kernels whose results are known, which show that the emulator itself is sound."""

from collections.abc import Iterator
from itertools import product

import torch
import triton
import triton.language as tl

from tests.support.emulator.triton_driver import triton_on_emulator


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, out: tl.tensor, N: tl.constexpr) -> None:
    tl.store(out + _tile(N, N), tl.dot(tl.load(a + _tile(N, 64)), tl.load(b + _tile(64, N))))


@triton.jit
def _dot_mx(
    a: tl.tensor, sa: tl.tensor, b: tl.tensor, sb: tl.tensor, out: tl.tensor,
    N: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    left, right = (
        tl.load(a + _tile(N, 128 if FORMAT == "e2m1" else 256)),
        tl.load(b + _tile(N, 128)),
    )
    left_scales, right_scales = tl.load(sa + _tile(N, 8)), tl.load(sb + _tile(N, 8))
    total = tl.dot_scaled(left, left_scales, FORMAT, right.T, right_scales, "e2m1")
    tl.store(out + _tile(N, N), total)


def _checks() -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    x, y, out = torch.randn(3, 1000)
    _add[(4,)](x, y, out, 1000)
    yield "add", out, x + y
    for n in (16, 32):
        a, b, out = torch.randn(n, 64).bfloat16(), torch.randn(64, n).bfloat16(), torch.empty(n, n)
        _dot[(1,)](a, b, out, n)
        yield f"bf16 dot, {n} rows", out, a.double() @ b.double()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    for n, kind in product((16, 32), ("e2m1", "e4m3")):
        codes, out = torch.randint(16, (2, n, 256)), torch.empty(n, n)
        values = magnitudes[codes % 8] * (1 - codes // 8 * 2)
        a, b = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        if kind == "e4m3":
            a = torch.randn(n, 256).to(torch.float8_e4m3fn)
            values[0] = a.double()
        scales = torch.randint(123, 131, (2, n, 8), dtype=torch.uint8)
        _dot_mx[(1,)](a, scales[0], b, scales[1], out, n, kind)
        values *= 2 ** (scales.double() - 127).repeat_interleave(32, -1)
        yield f"scaled dot, {kind} by e2m1, {n} rows", out, values[0] @ values[1].T


def errors():
    """Each check's relative error, by its title."""
    torch.manual_seed(0)
    with triton_on_emulator():
        return {name: ((got - want).norm() / want.norm()).item() for name, got, want in _checks()}
