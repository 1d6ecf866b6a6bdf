"""Device code: turns a consumer's sums into rows of the stage's output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.moe.device.activations import Rows, activate, quantise_values
from moetune.kernels.ops.moe.families.persistent.buffers import weight_rows
from moetune.kernels.ops.moe.families.persistent.mailbox import Mailbox
from moetune.kernels.ops.moe.families.persistent.pipeline import by_row
from moetune.kernels.ops.moe.families.persistent.products import mma_layout
from moetune.kernels.ops.moe.layouts import Operand


class EpilogueArgs(NamedTuple):
    """What the epilogue needs. It transposes in `staging`, and `mail` is the item's slot."""

    W: Operand
    TARGET: Rows
    staging: Any
    mailbox: Mailbox
    mail: Any


@gluon.jit
def new_staging(P: gl.constexpr) -> gl.shared_memory_descriptor:
    HALF: gl.constexpr = gl.float16 if P.layer.fp16 else gl.bfloat16
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * P.columns, 16)
    return gl.allocate_shared_memory(HALF, [P.staged_tokens, P.columns], LAYOUT)


@gluon.jit
def load_row_terms(W: Operand, expert: gl.tensor, tile: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """Each slab's scales and biases. They load before the MMAs, which hide their latency."""
    terms, first = (), expert.to(gl.int64) * P.gemm.rows + tile * P.tile.block_n
    for slab in gl.static_range(P.slabs):
        places = P.first_row + 64 * slab + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(16, P)))
        rows = first + weight_rows(places, tile, P)
        scaled_by = expert + gl.zeros_like(rows) if P.gemm.has_one_scale else rows
        scales = 1.0 if W.row_scales is None else gl.load(W.row_scales + scaled_by)
        terms += ((scales, 0.0 if W.bias is None else gl.load(W.bias + rows)),)
    return terms


@gluon.jit
def finish(
    sums: gl.tensor,
    row_terms: gl.tuple,
    SLAB: gl.constexpr,
    FIRST: gl.constexpr,
    epilogue: EpilogueArgs,
    tile: gl.tensor,
    P: gl.constexpr,
) -> None:
    """Scales, activates and stores the sums of the item's tokens from FIRST."""
    W, _, _, mailbox, mail = epilogue
    row_scales, bias = row_terms
    HEIGHT: gl.constexpr = sums.shape[1]
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    ROW: gl.constexpr = P.first_row + 64 * SLAB
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    if W.row_scales is not None:
        sums *= gl.convert_layout(row_scales, BY_ROW, assert_trivial=True)[:, None]
    if P.has_token_scales:
        sums *= mailbox.scales.index(mail).slice(FIRST, HEIGHT).load(BY_TOKEN)[None, :]
    if W.bias is not None:
        sums += gl.convert_layout(bias, BY_ROW, assert_trivial=True)[:, None]
    if P.is_weighted_last:
        sums *= mailbox.routing.index(mail).slice(FIRST, HEIGHT).load(BY_TOKEN)[None, :]
    if P.gemm.gated:
        gate, up = gl.split(sums.reshape(4, 2, 8, HEIGHT).permute(0, 2, 3, 1))
        sums = activate(gate, up, P.layer, P.chip).reshape(P.columns, HEIGHT)
    elif P.tile.stage == 1:
        sums = activate(sums, sums, P.layer, P.chip)
    column = tile * P.tile.block_n + ROW // P.gemm.halves
    _store(sums.to(epilogue.staging.dtype).T, FIRST, epilogue, column, P)


@gluon.jit
def _store(
    values: gl.tensor,
    FIRST: gl.constexpr,
    epilogue: EpilogueArgs,
    column: gl.tensor,
    P: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = values.shape[0]
    if HEIGHT > P.staged_tokens:
        early, late = gl.split(values.reshape(2, HEIGHT // 2, P.columns).permute(1, 2, 0))
        _store(early, FIRST, epilogue, column, P)
        _store(late, FIRST + HEIGHT // 2, epilogue, column, P)
    else:
        _, TARGET, staging, mailbox, mail = epilogue
        LAYOUT: gl.constexpr = by_row(P.columns, 8)
        rows = (
            mailbox.rows.index(mail).slice(FIRST, HEIGHT).load(gl.SliceLayout(1, LAYOUT))[:, None]
        )
        staging.slice(0, HEIGHT).store(values)
        values = staging.slice(0, HEIGHT).load(LAYOUT)
        if P.tile.stage == 1 and not P.tile.fp8:
            values = quantise_values(values, TARGET, P.layer.format)
            if P.layer.format.mx_activations:  # Rounding by blocks reshapes the tile.
                values = gl.convert_layout(values, LAYOUT)
        columns = column + gl.arange(0, P.columns, gl.SliceLayout(0, LAYOUT))[None, :]
        pointers = TARGET.data + columns + rows.to(gl.int64) * P.gemm.n
        if P.gemm.n % P.tile.block_n != 0:
            rows = gl.where(columns < P.gemm.n, rows, -1)
        if P.tile.atomic:
            _add_to(pointers, values, rows)
        else:
            gl.store(pointers, values, rows >= 0)


@gluon.jit
def _add_to(pointers: gl.tensor, values: gl.tensor, rows: gl.tensor) -> None:
    """Adds 16 bytes at a time, unless the row is -1. `atomic_add` would branch around each."""
    gl.inline_asm_elementwise(
        _add_ptx(values.dtype),
        "=r,=r,=r,=r,r,r,r,r,l,l,l,l,l,l,l,l,r,r,r,r,r,r,r,r",
        [values, pointers.to(gl.int64), rows],
        values.dtype,
        is_pure=False,
        pack=8,
    )


@gluon.constexpr_function
def _add_ptx(half: gl.dtype) -> str:
    pair = "bf16x2" if half == gl.bfloat16 else "f16x2"
    return f"""{{
        .reg .pred live;
        setp.ge.s32 live, $16, 0;
        @live red.relaxed.gpu.global.add.noftz.v4.{pair} [$8], {{$4, $5, $6, $7}};
    }}"""
