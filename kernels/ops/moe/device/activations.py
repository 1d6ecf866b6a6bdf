"""Device code: the activation functions, and the quantisation of a GEMM's input rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.ops.launch import await_previous_kernel, kernel
from moetune.kernels.ops.moe import layouts
from moetune.kernels.ops.moe.device.microscaling import round_to_mx, store_mx
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.quant import common


class Rows(NamedTuple):
    """A GEMM's input rows. `scales` is set for FP8 and packed MX.

    Other MX values are rounded and stored in 16 bits, with no scales. The `fp8` kernels take MX as
    E4M3 with a scale for each row, in the order of `in_lane_order`.
    The caller gives per-tensor FP8's one scale. All others are written with the values.
    """

    data: Tensor
    scales: Tensor | None = None


@triton.jit
def adjust(
    gate: tl.tensor,
    up: tl.tensor,
    routing: tl.tensor,
    W: Operand,
    gate_rows: tl.tensor,
    in_range: tl.tensor,
    LAYER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies what precedes the activation: an early routing weight, and then the bias."""
    if LAYER.doweight_stage1:
        gate, up = gate * routing, up * routing
    if W.bias is not None:
        if LAYER.interleaved:
            gate_rows += gate_rows % LAYER.inter_dim
        gate += tl.load(W.bias + gate_rows, in_range, 0.0)
        if LAYER.gated:
            TO_UP: tl.constexpr = 1 if LAYER.interleaved else LAYER.inter_dim
            up += tl.load(W.bias + gate_rows + TO_UP, in_range, 0.0)
    return gate, up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, LAYER: tl.constexpr, CHIP: tl.constexpr) -> tl.tensor:
    """The device twin of `specs.Activation`."""
    ACT: tl.constexpr = LAYER.act
    CLAMPS: tl.constexpr = ACT.limit != None  # noqa: E711  (`is` fails in the interpreter.)
    if CLAMPS and not ACT.clamps_last:
        gate = tl.minimum(gate, ACT.limit, propagate_nan=tl.PropagateNan.ALL)
    if ACT.kind == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACT.kind == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x).
        gate *= _sigmoid(gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate), CHIP)
    elif ACT.kind == "situv2":
        gate = _capped(gate, ACT.gate_cap, CHIP) * _sigmoid(gate, CHIP)
    elif ACT.kind == "relu2":
        gate *= tl.maximum(gate, 0.0)
    else:
        IS_SIGMOID: tl.constexpr = ACT.kind == "silu" or ACT.kind == "swiglu" or ACT.clamps_last
        tl.static_assert(IS_SIGMOID, "the kernels lack this activation")
        gate *= _sigmoid(gate if ACT.alpha == 1 else gate * ACT.alpha, CHIP)
    if CLAMPS and ACT.clamps_last:
        gate = tl.minimum(gate, ACT.limit, propagate_nan=tl.PropagateNan.ALL)
    if CLAMPS:
        up = _clip(up, ACT.limit)
    if ACT.up_cap != None:  # noqa: E711
        up = _capped(up, ACT.up_cap, CHIP)
    if ACT.up_offset != 0:
        up += ACT.up_offset
    return gate * up if LAYER.gated else gate


@triton.jit
def _clip(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clips to ±LIMIT. NaN stays NaN, as in torch, where a plain clamp would hide it."""
    return tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _capped(values: tl.tensor, CAP: tl.constexpr, CHIP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(values / CAP)`, by the sigmoid. Near 0 that cancels, so a series takes over."""
    x = values * (1.0 / CAP)
    far = _sigmoid(x + x, CHIP) * (2.0 * CAP) - CAP
    return tl.where(tl.abs(x) < 0.0625, values - values * x * x * (1.0 / 3.0), far)


@triton.jit
def _sigmoid(x: tl.tensor, CHIP: tl.constexpr) -> tl.tensor:
    if CHIP.nvidia:  # Two thirds of tl.sigmoid's instructions go on subnormals.
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f",
            [x * -1.4426950408889634],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return tl.sigmoid(x)


@triton.jit
def fp8_scale(amax: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    return tl.maximum(amax, common.SMALLEST_AMAX) / _largest(FP8)


@triton.constexpr_function
def _largest(fp8: tl.dtype) -> float:
    return 448.0 if fp8 == tl.float8e4nv else 240.0


@triton.jit
def to_fp8_blocks(
    values: tl.tensor, BLOCK: tl.constexpr, FP8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`[rows, columns]` as FP8 `[rows, blocks, BLOCK]`, and the blocks' scales."""
    blocks = values.reshape(values.shape[0], values.shape[1] // BLOCK, BLOCK)
    scales = fp8_scale(tl.max(tl.abs(blocks), 2), FP8)
    return (blocks * (1.0 / scales)[:, :, None]).to(FP8), scales


@triton.jit
def to_static_fp8(values: tl.tensor, scale: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Quantises with a given scale, and clips what lies beyond its range."""
    return _clip(values * (1.0 / scale), _largest(FP8)).to(FP8)


@triton.jit
def quantise_values(values: tl.tensor, TARGET: Rows, FORMAT: tl.constexpr) -> tl.tensor:
    """`values` as TARGET holds them, in the formats for which no scales are written."""
    DTYPE: tl.constexpr = TARGET.data.dtype.element_ty
    if FORMAT.fp8_scaling == "tensor":
        return to_static_fp8(values.to(tl.float32), tl.load(TARGET.scales), DTYPE)
    elif FORMAT.mx_activations:
        tl.static_assert(values.shape[1] % 32 == 0)
        return round_to_mx(values.to(tl.float32), FORMAT).to(DTYPE)
    else:
        return values


@triton.jit
def row_amax(
    starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The largest magnitude in each of the rows that begin at `starts`, `[rows, 1]`."""
    amax = tl.zeros((starts.shape[0], STEP), tl.float32)
    for first in range(0, WIDTH, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        values = tl.load(starts + columns, live & (columns < WIDTH), 0.0)
        amax = tl.maximum(amax, tl.abs(values.to(tl.float32)))
    return tl.max(amax, 1, keep_dims=True)


@triton.jit
def quantise_rows(
    SOURCE: tl.tensor,
    TARGET: Rows,
    nth: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Quantises the `nth` ROWS of `count` rows. Places past the end repeat the last row."""
    DTYPE: tl.constexpr = TARGET.data.dtype.element_ty
    FORMAT: tl.constexpr = LAYER.format
    BLOCK: tl.constexpr = LAYER.block
    HAS_MX_SCALES: tl.constexpr = TARGET.scales is not None and FORMAT.mx_activations
    PACKED: tl.constexpr = HAS_MX_SCALES and TARGET.scales.dtype.element_ty == tl.uint8
    row = tl.minimum(nth.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], count - 1)
    if FORMAT.fp8_scaling == "row":
        scale = fp8_scale(row_amax(SOURCE + row * WIDTH, True, WIDTH, STEP), DTYPE)
        tl.store(TARGET.scales + row, scale)
    elif HAS_MX_SCALES and not PACKED:
        # A power of two rounds nothing. This one puts the largest value at 128 to 256.
        amax = tl.maximum(row_amax(SOURCE + row * WIDTH, True, WIDTH, STEP), 1e-20)
        scale = (amax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 128
        tl.store(TARGET.scales + row, scale / layouts.E5M2_GAIN)
    for first in range(0, WIDTH, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        values = tl.load(SOURCE + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        if FORMAT.fp8_scaling == "row":
            values /= scale
        elif FORMAT.fp8_scaling == "tile":
            values, scales = to_fp8_blocks(values, BLOCK, DTYPE)
            blocks = first // BLOCK + tl.arange(0, STEP // BLOCK)[None, :]
            pointers = TARGET.scales + row * (WIDTH // BLOCK) + blocks
            tl.store(pointers, scales, blocks < WIDTH // BLOCK)
        elif not HAS_MX_SCALES:
            values = quantise_values(values, TARGET, FORMAT)
        elif not PACKED:
            values = in_lane_order((round_to_mx(values, FORMAT) * (1.0 / scale)).to(DTYPE))
        if PACKED:
            store_mx(TARGET, values, row, True, first, WIDTH, FORMAT)
        else:
            values = values.reshape(ROWS, STEP).to(DTYPE)
            tl.store(TARGET.data + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def in_lane_order(values: tl.tensor) -> tl.tensor:
    """Reorders each 32 columns to match prepacked weights in an FP8 MMA.

    In the axes of `layouts`, the order is p, q, and then j as 2, 1, 0, 3.
    """
    values = values.reshape(values.shape[0], values.shape[1] // 32, 2, 2, 4, 2)
    even, odd = tl.split(values.permute(0, 1, 5, 4, 2, 3))
    j0, j2 = tl.split(even)
    return tl.join(tl.join(j2, j0), odd)


@kernel(do_not_specialize=["count"])
def quantise_kernel(
    SOURCE: tl.tensor,
    TARGET: Rows,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    await_previous_kernel(CHIP)
    quantise_rows(SOURCE, TARGET, tl.program_id(0), count, ROWS, WIDTH, STEP, LAYER)
