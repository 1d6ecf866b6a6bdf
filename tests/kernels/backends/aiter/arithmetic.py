"""The sums behind AITER's kernels, on operands as `fused_moe` hands them over.

Weights are read in the layout that the kernel expects, and experts are looked up by the
kernel's own block size. So a wrong shuffle or pairing gives a wrong result here too.
Activation scales pass only between kernels, and lie in plain row order.
"""

import math
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from moetune.kernels.quant.mx import dequantize_mxfp4, dequantize_mxfp8, e8m0_to_float
from moetune.kernels.quant.w8a8 import dequantize_blocks
from moetune.kernels.reference import activate
from moetune.kernels.specs import ACTIVATIONS

FP4 = torch.float4_e2m1fn_x2
SLOT_SHIFT = 24
LANES = 16


class Routes(NamedTuple):
    """One entry for each real row of a sorted list. `rows` are the places in that list."""

    rows: torch.Tensor
    tokens: torch.Tensor
    slots: torch.Tensor
    experts: torch.Tensor


def sort(topk_ids, topk_weights, block_m, mask, ids_out, weights_out, experts_out, count_out):
    tokens, topk = topk_ids.shape
    flat = topk_ids.flatten().long()
    if mask is not None:
        flat = torch.where(mask[flat] > 0, mask.cumsum(0)[flat] - 1, -1)
    ids_out.fill_(topk << SLOT_SHIFT | tokens)
    weights_out.zero_()
    experts_out.zero_()
    row = 0
    for expert in flat[flat >= 0].unique():
        chosen = (flat == expert).nonzero().flatten()
        ids_out[row : row + len(chosen)] = chosen % topk << SLOT_SHIFT | chosen // topk
        weights_out[row : row + len(chosen)] = topk_weights.flatten()[chosen]
        end = row + math.ceil(len(chosen) / block_m) * block_m
        experts_out[row // block_m : end // block_m] = expert
        row = end
    count_out.copy_(torch.tensor([row, tokens]))


def routes(sorted_ids, sorted_experts, count, block_m):
    total, tokens = count.tolist()
    ids = sorted_ids[:total].long()
    rows = (ids % 2**SLOT_SHIFT < tokens).nonzero().flatten()
    blocks = (rows // block_m).clamp(max=len(sorted_experts) - 1)
    ids = ids[rows]
    return Routes(rows, ids % 2**SLOT_SHIFT, ids >> SLOT_SHIFT, sorted_experts[blocks].long())


def project(values, weight, experts):
    """Each row of `values` times its own expert's matrix."""
    out = values.new_zeros(len(values), weight.size(1))
    for expert in experts.unique():
        out[experts == expert] = values[experts == expert] @ weight[expert].T
    return out


def gated(projected, activation, call=None):
    """The activation, with the constants that `call` hands to the kernel, if it takes any."""
    name, given = str(activation).rpartition(".")[2].lower(), vars(call) if call else {}
    if name == "situv2":
        betas = (given.get("situ_beta", 4.0), given.get("situ_linear_beta", 25.0))
        return import_module("aiter.fused_moe").situv2(*projected.chunk(2, dim=-1), *betas)
    limit = given.get("swiglu_limit") or ACTIVATIONS[name].limit
    return activate(projected, replace(ACTIVATIONS[name], limit=limit), gated=True)


def gate_rows_first(interleaved, dim):
    """Undoes the alternation of 16 gate and 16 up rows."""
    return interleaved.unflatten(dim, (-1, 2, LANES)).transpose(dim, dim + 1).flatten(dim, dim + 2)


def quantised(values, dtype, block=None):
    """Values and scales by AITER's own torch quantisers. With no `block`, the MX format."""
    quant = import_module("aiter.ops.quant")
    values = values.reshape(-1, values.size(-1)).contiguous()
    if block:
        return quant.pertoken_quant(values.view(-1, block), quant_dtype=dtype)
    if dtype in (FP4, torch.uint8):
        return quant.per_1x32_f4_quant(values)
    return quant.per_1x32_f8_scale_f8_quant(values, None, dtype, torch.float8_e8m0fnu)


def store(buffer, values):
    """Writes the bytes of `values` at the start of `buffer`."""
    data = values.contiguous().view(torch.uint8).flatten()
    buffer.view(torch.uint8).view(-1)[: len(data)] = data


def activations(values, scales, block=None):
    values = values.reshape(-1, values.size(-1))
    if values.element_size() > 1:
        return values.float()
    rows, width = values.shape
    if scales.element_size() > 1:
        if scales.numel() == 1:
            return values.float() * scales
        return dequantize_blocks(values, scales.view(rows, -1), (1, block or width))
    is_packed = values.dtype in (FP4, torch.uint8)
    count = rows * width * (1 + is_packed) // 32
    exponents = scales.view(torch.uint8).flatten()[:count].view(rows, -1)
    if is_packed:
        return dequantize_mxfp4(values, exponents)
    return dequantize_blocks(values, e8m0_to_float(exponents), (1, 32))


_weights = {}


def weights(shuffled, scales, *, interleaved=False):
    """Plain fp32 weights, with the gate rows first."""
    key = (shuffled.data_ptr(), shuffled.shape, shuffled.dtype)
    if key not in _weights:
        if len(_weights) > 8:
            _weights.clear()
        _weights[key] = _dequantised(shuffled, scales), shuffled  # which keeps its address taken
    return gate_rows_first(_weights[key][0], 1) if interleaved else _weights[key][0]


def _dequantised(shuffled, scales):
    experts, rows, width = shuffled.shape
    if shuffled.dtype == torch.int4:
        return _dequantised_int4(shuffled, scales)
    values = unshuffled(shuffled, "aiter.ops.shuffle", "shuffle_weight")
    if scales is None:
        return values.float()
    if scales.element_size() == 1:
        columns = width // 16 if values.dtype in (FP4, torch.uint8) else width // 32
        exponents = scales.reshape(-1, math.ceil(columns / 8) * 8)
        exponents = unshuffled(exponents, "aiter.utility.fp4_utils", "e8m0_shuffle")
        exponents = exponents.view(torch.uint8)[: experts * rows, :columns]
        dequantise = dequantize_mxfp4 if columns == width // 16 else dequantize_mxfp8
        return dequantise(values, exponents.reshape(experts, rows, -1))
    blocks = {1: (rows, width), rows: (1, width)}.get(scales.numel() // experts, (128, 128))
    return dequantize_blocks(values, scales.view(experts, rows // blocks[0], -1), blocks)


def _dequantised_int4(packed, scales):
    """Four bytes hold eight values, the low nibbles first. A dword holds two groups' scales."""
    experts, rows, _ = packed.shape
    quads = packed.view(torch.int8).view(experts, rows, -1, 4)
    integers = torch.cat([quads << 4 >> 4, quads >> 4], -1).flatten(-2)
    factors = scales.view(experts, -1, rows, 2).transpose(1, 2).flatten(-2).float()
    values = unshuffled(integers, "aiter.ops.shuffle", "shuffle_weight")
    return dequantize_blocks(values, factors, (1, 32))


def unshuffled(tensor, module, function):
    raw = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    plain = torch.empty_like(raw).flatten()
    plain[_origins(module, function, raw.shape, raw.dtype)] = raw.flatten()
    return plain.view(raw.shape).view(tensor.dtype)


@cache
def _origins(module, function, size, dtype):
    """Where a shuffle takes each element from, found by shuffling the index a byte at a time."""
    shuffle, index = getattr(import_module(module), function), torch.arange(size.numel())
    planes = (shuffle((index >> bit & 255).to(dtype).view(size)) for bit in (0, 8, 16, 24))
    return sum(plane.flatten().long() << 8 * byte for byte, plane in enumerate(planes))
