"""Host code: one call's tensors, and the buffers and launches that the families share."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import cdiv, launch_options, next_power_of_2
from moetune.kernels.ops.moe.device.activations import Rows, quantise_kernel
from moetune.kernels.ops.moe.device.output import sum_kernel
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.variants import GemmVariant, Stages
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.quant.mx import MX_BLOCK
from moetune.kernels.reference import MoeInputs

# The values that a program of `quantise_kernel` takes at a time.
QUANTISED_AT_ONCE = 2048
# Programs for each compute unit, up to which stage 2 gains by starting on an empty chip.
SPARSE_GRID = 3


class Call:
    """What a family's launch works on. Its arguments must be valid and contiguous.

    With `scores` it routes the tokens too, and fills the weights and ids of `inputs`.
    `scale` multiplies the result, in the kernel that sums over the experts.
    `out` may overlap `x`, and either may be a view that starts anywhere.
    A slot is one of a token's top-k choices.
    """

    # `sort_slots` sets this.
    by_expert: Sorted

    def __init__(
        self,
        layer: LayerSpec,
        plan: Stages,
        chip: Chip,
        w1: Operand,
        w2: Operand,
        inputs: MoeInputs,
        out: Tensor | None = None,
        scores: Scores | None = None,
        scale: float = 1.0,
    ) -> None:
        x, expert_map, block_m = inputs.x, inputs.expert_map, plan.gate_up.block_m
        if w1.input_scale is None and layer.format.fp8_scaling == "tensor":
            # A scale for each token is finer than one for the batch, and needs no pass over it.
            layer = replace(layer, quant="fp8_token")
        if scores is not None and scores.routing.weighs_input:
            layer = replace(layer, doweight_stage1=True)
        # An atomic sum zeroes its output while stage 1 still reads the tokens.
        is_overwritten = plan.down.atomic and out is not None and _share_storage(out, x)
        self.x = x.clone() if is_overwritten or not _is_aligned(x) else x
        # The kernels write to `out`. If the caller's is not aligned, it gets a copy.
        self.out = out if out is not None and _is_aligned(out) else torch.empty_like(self.x)
        self.result = self.out if out is None else out
        self.layer, self.chip, self.w1, self.w2 = layer, chip, w1, w2
        self.plan, self.gate_up, self.down = plan, plan.gate_up, plan.down
        self.routes = Routes(inputs.topk_weights, inputs.topk_ids, expert_map)
        self.scaled_routes = (
            self.routes if scale == 1 else self.routes._replace(scale=float(scale))
        )
        self.scores = scores
        self.tokens = self.x.size(0)
        self.slots = self.tokens * layer.topk
        self.global_experts = layer.experts if expert_map is None else expert_map.size(0)
        self.block_count = min(self.slots, (self.slots + layer.experts * (block_m - 1)) // block_m)
        # Stage 1 zeroes `out` for a stage 2 that sums atomically.
        self.rows_to_clear = self.tokens if self.down.atomic else 0
        self._is_fp8 = layer.format.fp8 or self.gate_up.fp8

    def gemm(self, stage: int) -> GemmSpec:
        weight = self.w1 if stage == 1 else self.w2
        non_temporal, scales, tile = self.plan.non_temporal, weight.block_scales, (0, 0)
        if scales is not None and weight.prepacked:
            return self.layer.gemm(stage, True, non_temporal, scale_words=scales.size(2))
        if scales is not None and self.layer.format.fp8 and self.layer.block < CHUNK:
            tile = weight.data.size(1) // scales.size(1), weight.data.size(2) // scales.size(2)
        elif weight.row_scales is not None and weight.row_scales.size(1) == 1:
            tile = weight.data.size(1), weight.data.size(2)
        return self.layer.gemm(stage, non_temporal=non_temporal, scale_tile=tile)

    def options(self, gemm: GemmSpec, tile: GemmVariant) -> dict[str, Any]:
        """The launch options and the constants of a kernel that runs one GEMM."""
        return _gemm_options(self.chip, self.layer, gemm, tile)

    def fills_chip(self, programs: int) -> bool:
        """Whether a grid is large enough to be admitted early: see `ops.launch`."""
        return programs > SPARSE_GRID * self.chip.cu_num

    def new_rows(self, stage: int, *, quantised: bool = True) -> Rows:
        """Allocates a stage's input."""
        layer, weight = self.layer, self.w1 if stage == 1 else self.w2
        count, width = (
            (self.tokens, layer.model_dim) if stage == 1 else (self.slots, layer.inter_dim)
        )
        if self.gate_up.scaled:
            scales = self.x.new_empty((count, width // MX_BLOCK), dtype=torch.uint8)
            if layer.format.activations == "fp4":
                return Rows(scales.new_empty((count, width // 2)), scales)
            return Rows(scales.new_empty((count, width), dtype=torch.float8_e4m3fn), scales)
        if not (quantised and self._is_fp8):
            return Rows(self.x.new_empty((count, width)))
        fp8 = torch.float8_e4m3fn if self.gate_up.fp8 else weight.data.dtype
        values, scaling = self.x.new_empty((count, width), dtype=fp8), layer.format.fp8_scaling
        if scaling == "tensor":
            return Rows(values, weight.input_scale)
        blocks = width // layer.block if scaling == "tile" else 1
        return Rows(values, self.x.new_empty((count, blocks), dtype=torch.float32))

    def quantise_hidden(self, hidden: Rows) -> Rows:
        """Turns stage 1's 16-bit output into FP8, if stage 2 multiplies that."""
        if not self._is_fp8:
            return hidden
        layer, quantised = self.layer, self.new_rows(2)
        # Each block has its own scale, so it can count as a row, and then no lane is padding.
        width = layer.block if layer.format.fp8_scaling == "tile" else layer.inter_dim
        step = min(next_power_of_2(width), QUANTISED_AT_ONCE)
        count, rows = hidden.data.numel() // width, QUANTISED_AT_ONCE // step
        quantise_kernel[(cdiv(count, rows),)](
            SOURCE=hidden.data,
            TARGET=quantised,
            count=count,
            ROWS=rows,
            WIDTH=width,
            STEP=step,
            **launch_options(self.chip, warps=4, LAYER=layer),
        )
        return quantised

    def down_target(self) -> Tensor:
        """What stage 2 writes to: `out` if it sums atomically, and else a row for each slot."""
        if self.down.atomic:
            return self.out
        return self.x.new_empty((self.slots, self.layer.model_dim))

    def sum_experts(self, target: Tensor) -> None:
        """Adds each token's rows of `down_target` into `out`, unless stage 2 has done so."""
        if self.down.atomic:
            return
        # A program is one warp with 16 bytes a lane, so that few tokens still spread widely.
        step = 8 * self.chip.warp_size
        sum_kernel[(self.tokens * cdiv(self.layer.model_dim, step),)](
            PARTS=target,
            ROUTES=self.scaled_routes,
            OUT=self.out,
            GLOBAL=self.global_experts,
            STEP=step,
            **launch_options(self.chip, warps=1, LAYER=self.layer),
        )


@lru_cache(4096)
def _gemm_options(
    chip: Chip, layer: LayerSpec, gemm: GemmSpec, tile: GemmVariant
) -> dict[str, Any]:
    return launch_options(
        chip, tile.warps, tile.num_stages, LAYER=layer, GEMM=gemm, TILE=tile.compiled()
    )


def _is_aligned(tensor: Tensor) -> bool:
    """Whether a tensor starts at a multiple of 16 bytes, as the persistent kernels need."""
    return tensor.data_ptr() % 16 == 0


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
