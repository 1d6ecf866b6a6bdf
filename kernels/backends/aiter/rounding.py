"""How AITER's kernels round, so that the accuracy check can tell rounding from a fault."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

from moetune.kernels.backends.aiter import names
from moetune.kernels.backends.aiter.calls import static_scale
from moetune.kernels.backends.aiter.installed import Aiter, installed_aiter
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.backends.aiter.rows import one_stage_flags
from moetune.kernels.candidates import Candidate
from moetune.kernels.harness.accuracy import truncation_error
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant.common import E2M1_VALUES
from moetune.kernels.quant.mx import MX_BLOCK
from moetune.kernels.reference import Numerics
from moetune.kernels.shapes import FP4, FP8, FP8_FNUZ, INT8, PER_TOKEN, MoeShape

Quantiser = Callable[[Tensor], Tensor]


def numerics(aiter: Aiter, shape: MoeShape, candidate: Candidate) -> Numerics:
    """How a candidate rounds. Those that round alike give equal values and share a reference."""
    stage1 = names.parse(candidate.kernel_name1) or names.KernelName(Family.CK, 1)
    flags = one_stage_flags(candidate)
    is_one_stage = bool(flags["run_1stage"])
    quantises_own_output = (
        is_one_stage
        or stage1.family in (Family.MXMOE, Family.OPUS)
        or (stage1.family is Family.ASM and "blockscale" in candidate.kernel_name1)
        or (stage1.family is Family.FLYDSL and bool({"fp4", "fp8"} & {*stage1.words}))
    )
    quantise: Quantiser | None
    if shape.q_dtype_a != FP4:
        quantise = _scaled_quantiser(
            shape.quant or "", shape.q_dtype_a, shape.q_type, static_scale(shape)
        )
    elif stage1.family is Family.CKTILE:
        quantise = None  # Split-K leaves the activations in 16 bits.
    elif aiter.quantises_mxfp4_in_triton(shape.token) and not is_one_stage:
        quantise = mxfp4_by_triton
    else:
        quantise = _mxfp4_by_hip
    if is_one_stage and shape.q_type == PER_TOKEN and quantise:
        quantise = _of_input_only(quantise)
    # gfx942 has no instruction that rounds to bf16, so its kernels truncate. Split-K ones may.
    truncates = quantise is None and (aiter.gfx == "gfx942" or candidate.ksplit > 1)
    sums = max(candidate.ksplit, 1) + shape.routes
    reads_16_bits = flags["xbf16"] or "f16in" in stage1.words
    return Numerics(
        quantise,
        torch.float32 if quantises_own_output else torch_dtype(shape.dtype),
        sum_error=truncation_error(torch_dtype(shape.dtype), sums) if truncates else 0.0,
        own_input_rounding=bool(reads_16_bits) or stage1.family is Family.WHOLE_LAYER,
    )


def mxfp4_by_triton(values: Tensor) -> Tensor:
    """Rounds as AITER's Triton quantiser does.

    The scale is a quarter of amax's power of two, rounded up from 1.75. Ties go up.
    """
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    bits = blocks.abs().amax(-1, keepdim=True).view(torch.int32)
    power = ((bits + 0x200000) & 0x7F800000).view(torch.float32)
    scales = (power / 4).clamp(min=torch.finfo(torch.float32).tiny)
    grid = blocks.new_tensor(E2M1_VALUES)
    codes = torch.bucketize(blocks.abs() / scales, (grid[1:] + grid[:-1]) / 2, right=True)
    return (grid[codes].copysign(blocks) * scales).flatten(-2)


def _mxfp4_by_hip(values: Tensor) -> Tensor:
    """AITER's torch twin of its HIP quantiser, whose scale rule has changed over time."""
    aiter, fp4 = import_module("aiter"), import_module("aiter.utility.fp4_utils")
    packed, scales = aiter.get_torch_quant(aiter.QuantType.per_1x32)(values.contiguous())
    blocks = fp4.mxfp4_to_f32(packed).unflatten(-1, (-1, MX_BLOCK))
    return (blocks * fp4.e8m0_to_f32(scales).unsqueeze(-1)).flatten(-2)


@cache
def _scaled_quantiser(
    quant: str, q_dtype_a: str, q_type: str, static: float | None
) -> Quantiser | None:
    if q_dtype_a == INT8:
        return partial(_int8_by_hip, q_type)
    fp8 = torch_dtype(FP8_FNUZ if q_dtype_a == FP8_FNUZ else FP8)
    return Numerics.of(quant, fp8=fp8, input_scale=static).quantise


def _int8_by_hip(q_type: str, values: Tensor) -> Tensor:
    """Quantises to INT8 by AITER's own rule, which truncates."""
    aiter = installed_aiter()
    quantise = aiter.root.get_torch_quant(aiter.member(q_type))
    integers, scales = quantise(values, quant_dtype=torch.int8)
    return integers * scales


@cache
def _of_input_only(quantise: Quantiser) -> Quantiser:
    """`quantise` for the layer's input alone, which leaves the fp32 hidden state as it is.

    A one-stage kernel scales each tile of that state by itself, never a whole row, so the
    unrounded state is nearer to its result than any rounded one.
    """
    return lambda values: values if values.dtype == torch.float32 else quantise(values)
