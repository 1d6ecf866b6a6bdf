"""The two-stage MoE on a CPU. Weights stay narrow, and are widened a tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.backends.cpu.variants import Gemm, parse_moe
from moetune.kernels.candidates import Candidate
from moetune.kernels.quant import FP8_BLOCK, dequantize_weight, round_activations
from moetune.kernels.reference import MoeInputs, MoeWeights, activate

# Bounds the widened weights that one batched product holds.
BATCH_VALUES = 2**22


class Blocks(NamedTuple):
    """The slots (a token's choice of one expert) in expert order, padded to whole blocks.

    `slots[i]` lies in row `rows[i]` of the padded layout; block `b` belongs to `experts[b]`.
    """

    slots: Tensor
    rows: Tensor
    experts: Tensor
    block_m: int


def fused_moe(
    weights: MoeWeights,
    inputs: MoeInputs,
    candidate: Candidate,
    *,
    activation: str = "silu",
    doweight_stage1: bool = False,
) -> Tensor:
    first, second = parse_moe(candidate)
    x, (tokens, topk) = inputs.x, inputs.topk_ids.shape
    blocks = sort_by_expert(inputs, len(weights.w1), candidate.block_m)
    if not len(blocks.slots):
        return torch.zeros_like(x)
    owners = blocks.slots // topk
    routing = inputs.topk_weights.float().reshape(-1, 1)[blocks.slots]
    quant, experts = weights.quant, blocks.experts[blocks.rows // blocks.block_m]

    rows = round_activations(x, quant)[owners]
    projected = _blocked_gemm(
        rows, weights.w1, weights.w1_scale, quant, blocks, first, candidate.ksplit
    )
    if doweight_stage1:
        projected *= routing
    if weights.w1_bias is not None:
        projected += weights.w1_bias[experts]
    inter_dim = weights.w2.size(2) * x.size(1) // weights.w1.size(2)
    hidden = activate(projected, activation, gated=projected.size(1) != inter_dim).to(x.dtype)

    rows = round_activations(hidden, quant)
    down = _blocked_gemm(rows, weights.w2, weights.w2_scale, quant, blocks, second)
    if weights.w2_bias is not None:
        down += weights.w2_bias[experts]
    if not doweight_stage1:
        down *= routing
    if second.summing == "atomic":
        return down.new_zeros(x.shape).index_add_(0, owners, down).to(x.dtype)
    by_slot = down.new_zeros(tokens * topk, x.size(1)).index_copy_(0, blocks.slots, down)
    return by_slot.view(tokens, topk, -1).sum(1).to(x.dtype)


def sort_by_expert(inputs: MoeInputs, experts: int, block_m: int) -> Blocks:
    ids = inputs.topk_ids.flatten().long()
    if inputs.expert_map is not None:
        known = (ids >= 0) & (ids < len(inputs.expert_map))
        ids = torch.where(known, inputs.expert_map[ids * known].long(), -1)
    ids, slots = ids.sort(stable=True)
    local = (ids >= 0) & (ids < experts)  # the rest are padding, or belong to other ranks
    ids, slots = ids[local], slots[local]
    counts = ids.bincount(minlength=experts)
    padding = -counts % block_m
    rows = torch.arange(len(ids)) + (padding.cumsum(0) - padding)[ids]
    return Blocks(slots, rows, torch.repeat_interleave((counts + padding) // block_m), block_m)


def split_k_product(left: Tensor, right: Tensor, ksplit: int) -> Tensor:
    """`left @ right.mT`, as the sum of `ksplit` partial products."""
    if ksplit < 2:
        return left @ right.mT
    parts = zip(left.tensor_split(ksplit, -1), right.tensor_split(ksplit, -1), strict=True)
    return torch.stack([a @ b.mT for a, b in parts]).sum(0)


def _blocked_gemm(
    rows: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    quant: str,
    blocks: Blocks,
    gemm: Gemm,
    ksplit: int = 0,
) -> Tensor:
    padded = rows.new_zeros(len(blocks.experts), blocks.block_m, rows.size(1))
    padded.flatten(0, 1).index_copy_(0, blocks.rows, rows)
    out = rows.new_empty(len(blocks.experts), blocks.block_m, weight.size(1))
    rows_per_scale = FP8_BLOCK if quant == "fp8_block" else 1
    for span, experts in _steps(blocks, gemm, depth=rows.size(1)):
        for start in range(0, weight.size(1), gemm.tile_n):
            stop = start + gemm.tile_n
            scaled = slice(start // rows_per_scale, stop // rows_per_scale)
            tile_scale = None if scale is None else scale[experts, scaled]
            tile = dequantize_weight(weight[experts, start:stop], tile_scale, quant)
            out[span, :, start:stop] = split_k_product(padded[span], tile, ksplit)
    return out.flatten(0, 1)[blocks.rows]


def _steps(blocks: Blocks, gemm: Gemm, depth: int) -> Iterator[tuple[slice, int | Tensor]]:
    """Runs of blocks to multiply at once, with the expert of the run or of each block."""
    if gemm.schedule == "batch":
        step = max(BATCH_VALUES // (gemm.tile_n * depth), 1)
        for start in range(0, len(blocks.experts), step):
            yield slice(start, start + step), blocks.experts[start : start + step]
        return
    experts, counts = blocks.experts.unique_consecutive(return_counts=True)
    start = 0
    for expert, count in zip(experts.tolist(), counts.tolist(), strict=True):
        yield slice(start, start + count), expert
        start += count
