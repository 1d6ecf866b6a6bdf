"""The two-stage MoE on a CPU. Weights are converted to fp32 one tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.candidates import Candidate
from moetune.kernels.ops.cpu.variants import Gemm, parse_moe
from moetune.kernels.quant import Scales, dequantize_weight, round_activations
from moetune.kernels.reference import MoeInputs, MoeWeights, activate
from moetune.kernels.specs import ACTIVATIONS, FORMATS, Activation

# The most fp32 weights that one batched product holds.
BATCH_VALUES = 2**22


class Blocks(NamedTuple):
    """The slots (a token's choice of one expert) in expert order, padded to whole blocks.

    `slots[i]` lies in row `rows[i]` of the padded layout; block `b` belongs to `experts[b]`.
    """

    slots: Tensor
    rows: Tensor
    experts: Tensor
    block_m: int


class StoredWeight(NamedTuple):
    """One GEMM's weights as they are stored."""

    values: Tensor
    scales: Scales | None
    quant: str
    block: int | None

    def rounded(self, activations: Tensor) -> Tensor:
        input_scale = self.scales.input_scale if self.scales else None
        # As on a GPU, per-tensor FP8 with no static scale gives each token its own.
        is_dynamic = FORMATS[self.quant].fp8_scaling == "tensor" and input_scale is None
        quant = "fp8_token" if is_dynamic else self.quant
        return round_activations(activations, quant, block=self.block, input_scale=input_scale)

    def widened(self, experts: int | Tensor, start: int, stop: int) -> Tensor:
        """These experts' rows `start:stop` in fp32. Both ends must lie on block boundaries."""

        def own(scale: Tensor) -> Tensor:
            height = self.values.size(1) // scale.size(1)
            return scale[experts, start // height : -(-stop // height)]

        scales = self.scales.indexed(own) if self.scales else None
        return dequantize_weight(self.values[experts, start:stop], scales, self.quant, self.block)


def fused_moe(
    weights: MoeWeights,
    inputs: MoeInputs,
    candidate: Candidate,
    *,
    activation: Activation = ACTIVATIONS["silu"],
    doweight_stage1: bool = False,
    block: int | None = None,
    output_scale: float = 1.0,
) -> Tensor:
    first, second = parse_moe(candidate)
    x, (tokens, topk) = inputs.x, inputs.topk_ids.shape
    blocks = sort_by_expert(inputs, len(weights.w1), candidate.block_m)
    if not len(blocks.slots):
        return torch.zeros_like(x)
    owners = blocks.slots // topk
    routing = inputs.topk_weights.float().reshape(-1, 1)[blocks.slots]
    experts = blocks.experts[blocks.rows // blocks.block_m]
    w1, w2 = (
        StoredWeight(values, None if scale is None else Scales.of(scale), weights.quant, block)
        for values, scale in ((weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale))
    )

    projected = _blocked_gemm(w1.rounded(x)[owners], w1, blocks, first, candidate.ksplit)
    if doweight_stage1:
        projected *= routing
    if weights.w1_bias is not None:
        projected += weights.w1_bias[experts]
    inter_dim = weights.w2.size(2) * x.size(1) // weights.w1.size(2)
    hidden = activate(projected, activation, gated=projected.size(1) != inter_dim).to(x.dtype)

    down = _blocked_gemm(w2.rounded(hidden), w2, blocks, second)
    if weights.w2_bias is not None:
        down += weights.w2_bias[experts]
    if not doweight_stage1:
        down *= routing
    if output_scale != 1:
        down *= output_scale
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
    local = (ids >= 0) & (ids < experts)  # The rest are padding, or on other ranks.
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
    rows: Tensor, weight: StoredWeight, blocks: Blocks, gemm: Gemm, ksplit: int = 0
) -> Tensor:
    padded = rows.new_zeros(len(blocks.experts), blocks.block_m, rows.size(1))
    padded.flatten(0, 1).index_copy_(0, blocks.rows, rows)
    out = rows.new_empty(len(blocks.experts), blocks.block_m, weight.values.size(1))
    for span, experts in _steps(blocks, gemm, depth=rows.size(1)):
        for start in range(0, out.size(2), gemm.tile_n):
            stop = start + gemm.tile_n
            tile = weight.widened(experts, start, stop)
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
