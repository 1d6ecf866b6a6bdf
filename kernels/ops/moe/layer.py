"""Host code: allocates one call's buffers and launches its kernels, with no host sync."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import launch_options
from moetune.kernels.ops.moe.device.activations import Rows, quantise_kernel
from moetune.kernels.ops.moe.device.counting_sort import Runs, merge_runs_kernel, sort_runs_kernel
from moetune.kernels.ops.moe.device.routed_sort import routed_sort_kernel
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, sort_kernel
from moetune.kernels.ops.moe.families.fused.kernels import fused_kernel
from moetune.kernels.ops.moe.families.gemv.kernels import gemv_down_kernel, gemv_gate_up_kernel
from moetune.kernels.ops.moe.families.persistent.launch import launch_persistent
from moetune.kernels.ops.moe.families.persistent.program import Program
from moetune.kernels.ops.moe.families.tiled.down import down_kernel, sum_kernel
from moetune.kernels.ops.moe.families.tiled.gate_up import gate_up_kernel, merge_kernel
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.specs import FP8_QUANTS, QUEUE_COUNTERS, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.variants import GEMV, GemmVariant, MoePlan
from moetune.kernels.ops.router.launch import select
from moetune.kernels.ops.router.selection import Choices, Scores
from moetune.kernels.quant.mx import MX_BLOCK
from moetune.kernels.reference import MoeInputs

# The slots that a program of a sort takes at a time, and the values that it quantises.
RUN, QUANTISED_AT_ONCE = 512, 8192
# Slots times experts. Above it, one program's histogram takes longer than another launch.
QUICK_HISTOGRAM = 2**17
MERGE_ROWS, MERGE_COLUMNS = 8, 128
# Every program of the sort repeats the routing, so beyond these a launch of its own is faster.
MOST_ROUTED_EXPERTS, MOST_ROUTED_SLOTS = 32, 512
ROUTED_TILES = (8, 32, 128)


class MoeLaunch:
    """The launches of one call of a layer. Its arguments must be valid and contiguous.

    With `scores` it routes the tokens too, and fills the weights and ids of `inputs`.
    `out` may overlap `x`, and either may be a view that starts anywhere.
    """

    def __init__(
        self,
        layer: LayerSpec,
        plan: MoePlan,
        chip: Chip,
        w1: Operand,
        w2: Operand,
        inputs: MoeInputs,
        out: Tensor | None = None,
        scores: Scores | None = None,
    ) -> None:
        x, routes = inputs.x, Routes(*inputs[1:])
        if layer.quant == "fp8_tensor" and w1.input_scale is None:
            # A scale for each token is finer than one for the batch, and needs no pass over it.
            layer = replace(layer, quant="fp8_token")
        # An atomic sum zeroes its output while stage 1 still reads the tokens.
        is_overwritten = plan.down.atomic and out is not None and _share_storage(out, x)
        if is_overwritten or not _is_aligned(x):
            x = x.clone()
        self.layer, self.plan, self.chip = layer, plan, chip
        self.x, self.w1, self.w2, self.routes = x, w1, w2, routes
        self.tokens, self.slots = x.size(0), x.size(0) * layer.topk
        expert_map = routes.expert_map
        self.global_experts = layer.experts if expert_map is None else expert_map.size(0)
        block_m = plan.gate_up.block_m
        self.block_count = min(self.slots, (self.slots + layer.experts * (block_m - 1)) // block_m)
        self._is_fp8 = layer.quant in FP8_QUANTS or plan.gate_up.fp8
        self.out = out if out is not None and _is_aligned(out) else torch.empty_like(x)
        self._result, self.scores = self.out if out is None else out, scores

    def run(self) -> Tensor:
        if self.tokens:
            hidden, by_expert = self.first_stage()
            if by_expert is None:
                self._gemv_down(hidden)
            elif self.plan.down.fused:
                self._both_gemms(by_expert)
            else:
                self._down(hidden, by_expert)
        return self.out if self._result is self.out else self._result.copy_(self.out)

    def first_stage(self) -> tuple[Rows, Sorted | None]:
        if self.plan.gate_up.family == GEMV:
            self._select()
            return self._gemv_gate_up(), None
        if self.plan.gate_up.fused:
            self.out.zero_()
            return self._sort()
        x, by_expert = self._sort()
        return self._gate_up(x, by_expert), by_expert

    def _select(self) -> None:
        if self.scores is not None:
            select(self.chip, self.scores, Choices(*self.routes[:2], self.layer.topk))

    def _sort(self) -> tuple[Rows, Sorted]:
        layer, scores = self.layer, self.scores
        by_expert = Sorted(
            order=self.x.new_empty(self.slots, dtype=torch.int32),
            blocks=self.x.new_empty((self.block_count + 1, 3), dtype=torch.int32),
            counters=self.x.new_empty((2, QUEUE_COUNTERS), dtype=torch.int32),
        )
        x = self._rows(1) if layer.quantises_activations else Rows(self.x)
        grid = (1 + layer.experts + self.tokens * layer.quantises_activations,)
        bins = max(next_power_of_2(layer.experts), self.chip.warp_size)
        cuts = self.plan.gate_up.block_m, self.block_count
        step = min(next_power_of_2(layer.model_dim), QUANTISED_AT_ONCE)
        options = launch_options(self.chip, warps=8, LAYER=layer)
        constants = {"GLOBAL": self.global_experts, "BINS": bins, "STEP": step, **options}
        if scores is not None and (height := self._routed_tile()):
            routed_sort_kernel[grid](
                *(scores.logits, scores.padding, self.routes, by_expert, self.x, x),
                *(self.tokens, *cuts),
                TOKENS=height,
                RENORMALISE=scores.renormalise,
                **constants,
            )
            return x, by_expert

        self._select()
        if self.slots * max(bins, 64) <= QUICK_HISTOGRAM:
            sort_kernel[grid](
                self.routes, by_expert, self.x, x, self.tokens, *cuts, SCAN=RUN, **constants
            )
            return x, by_expert
        count, rows = cdiv(self.slots, RUN), QUANTISED_AT_ONCE // step
        runs = Runs(*(by_expert.order.new_empty((count, size)) for size in (RUN, bins)))
        sort_runs_kernel[(count + cdiv(self.tokens, rows) * layer.quantises_activations,)](
            self.routes, runs, self.x, x, self.tokens, RUN=RUN, ROWS=rows, **constants
        )
        merge_runs_kernel[(1 + count,)](
            runs, by_expert, *cuts, RUN, bins, **launch_options(self.chip, warps=8)
        )
        return x, by_expert

    def _routed_tile(self) -> int | None:
        """The tile of tokens with which the sort should route them itself, if it should."""
        if self.global_experts > MOST_ROUTED_EXPERTS:
            return None
        most = MOST_ROUTED_SLOTS // self.layer.topk
        return next((height for height in ROUTED_TILES if self.tokens <= height <= most), None)

    def _gate_up(self, x: Rows, by_expert: Sorted) -> Rows:
        layer, tile = self.layer, self.plan.gate_up
        has_whole_blocks = self.plan.ksplit > 1 or tile.block_n >= layer.block
        quantises_itself = layer.quant == "fp8_tensor" or (
            layer.quant == "fp8_block" and has_whole_blocks and not tile.persistent
        )
        hidden = self._rows(2, quantised=quantises_itself)
        cleared = self.tokens if self.plan.down.atomic else 0
        if tile.persistent:
            self._persistent(tile, x, by_expert, hidden, cleared)
        else:
            self._tiled_gate_up(x, by_expert, hidden, cleared)
        return self._quantised(hidden.data) if self._is_fp8 and not quantises_itself else hidden

    def _quantised(self, hidden: Tensor) -> Rows:
        # Each block has its own scale, so it can count as a row, and then no place is padding.
        width = self.layer.block if self.layer.quant == "fp8_block" else self.layer.inter_dim
        step = min(next_power_of_2(width), 2048)
        quantised, count, rows = self._rows(2), hidden.numel() // width, 2048 // step
        quantise_kernel[(cdiv(count, rows),)](
            *(hidden, quantised, count, rows, width, step),
            **launch_options(self.chip, warps=4, LAYER=self.layer),
        )
        return quantised

    def _tiled_gate_up(self, x: Rows, by_expert: Sorted, hidden: Rows, cleared: int) -> None:
        tile, splits, gemm = self.plan.gate_up, max(self.plan.ksplit, 1), self._gemm(1)
        partials = None
        if splits > 1:
            partials = self.x.new_empty((splits, self.slots, gemm.rows), dtype=torch.float32)
        gate_up_kernel[(self.block_count * cdiv(gemm.n, tile.block_n), splits)](
            *(x, self.w1, _descriptor(self.w1, gemm, tile), self.routes, by_expert, hidden),
            *(partials, self.out, self.slots, self.block_count, self._group(tile), cleared),
            **self._compiled_for(gemm, tile),
        )
        if partials is not None:
            grid = (self.block_count * cdiv(gemm.n, MERGE_COLUMNS), cdiv(tile.block_m, MERGE_ROWS))
            merge_kernel[grid](
                *(partials, self.w1, self.routes, by_expert, hidden),
                *(self.slots, self.block_count, splits, MERGE_ROWS, MERGE_COLUMNS),
                **launch_options(self.chip, warps=4, LAYER=self.layer, GEMM=gemm),
            )

    def _down(self, hidden: Rows, by_expert: Sorted) -> None:
        layer, tile, gemm = self.layer, self.plan.down, self._gemm(2)
        parts = self.out if tile.atomic else self.x.new_empty((self.slots, layer.model_dim))
        if tile.persistent:
            self._persistent(tile, hidden, by_expert, Rows(parts))
        else:
            down_kernel[(self.block_count * cdiv(gemm.n, tile.block_n * tile.repeat),)](
                *(hidden, self.w2, _descriptor(self.w2, gemm, tile), self.routes, by_expert),
                *(parts, self.block_count, self._group(tile), tile.repeat),
                **self._compiled_for(gemm, tile),
            )
        if not tile.atomic:
            # A program is one warp with 16 bytes a lane, so that few tokens still spread widely.
            step = 8 * self.chip.warp_size
            sum_kernel[(self.tokens * cdiv(layer.model_dim, step),)](
                *(parts, self.routes, self.out, self.global_experts, step),
                **launch_options(self.chip, warps=1, LAYER=layer),
            )

    def _persistent(
        self, tile: GemmVariant, x: Rows, by_expert: Sorted, target: Rows, cleared: int = 0
    ) -> None:
        program = Program(self.layer, self._gemm(tile.stage), tile, self.chip)
        weight = self.w1 if tile.stage == 1 else self.w2
        launch_persistent(program, x, weight, self.routes, by_expert, target, self.out, cleared)

    def _both_gemms(self, by_expert: Sorted) -> None:
        first, second = self.plan.gate_up, self.plan.down
        gemms = {"GEMM1": self._gemm(1), "GEMM2": self._gemm(2)}
        fused_kernel[(self.block_count * cdiv(self.layer.inter_dim, first.block_n),)](
            *(Rows(self.x), self.w1, self.w2, self.routes, by_expert, self.out, self.block_count),
            **launch_options(
                self.chip,
                first.warps,
                first.num_stages,
                LAYER=self.layer,
                TILE1=first,
                TILE2=second,
                **gemms,
            ),
        )

    def _gemv_gate_up(self) -> Rows:
        tile, width = self.plan.gate_up, self.layer.inter_dim
        hidden = self.x.new_empty((self.slots, width))
        gemv_gate_up_kernel[(self.slots * cdiv(width, tile.block_n),)](
            *(self.x, self.w1, self.routes, hidden, self.global_experts),
            **self._compiled_for(self._gemm(1), tile),
        )
        return Rows(hidden)

    def _gemv_down(self, hidden: Rows) -> None:
        tile, gemm = self.plan.down, self._gemm(2)
        gemv_down_kernel[(self.tokens * cdiv(gemm.n, tile.block_n),)](
            *(hidden.data, self.w2, self.routes, self.out, self.global_experts),
            CHOICES=tile.repeat,
            **self._compiled_for(gemm, tile),
        )

    def _gemm(self, stage: int) -> GemmSpec:
        weight = self.w1 if stage == 1 else self.w2
        if weight.block_scales is None or not weight.arranged:
            return self.layer.gemm(stage, False, self.plan.non_temporal)
        return self.layer.gemm(stage, True, self.plan.non_temporal, weight.block_scales.size(2))

    def _group(self, tile: GemmVariant) -> int:
        return min(tile.group, self.block_count)

    def _compiled_for(self, gemm: GemmSpec, tile: GemmVariant) -> dict[str, Any]:
        return launch_options(
            self.chip,
            tile.warps,
            tile.num_stages,
            LAYER=self.layer,
            GEMM=gemm,
            TILE=tile.compiled(),
        )

    def _rows(self, stage: int, *, quantised: bool = True) -> Rows:
        """Room for a stage's input."""
        layer, weight = self.layer, self.w1 if stage == 1 else self.w2
        count, width = (
            (self.tokens, layer.model_dim) if stage == 1 else (self.slots, layer.inter_dim)
        )
        if self.plan.gate_up.scaled:
            scales = self.x.new_empty((count, width // MX_BLOCK), dtype=torch.uint8)
            if layer.quant == "mxfp4":
                return Rows(scales.new_empty((count, width // 2)), scales)
            return Rows(scales.new_empty((count, width), dtype=torch.float8_e4m3fn), scales)
        if not (quantised and self._is_fp8):
            return Rows(self.x.new_empty((count, width)))
        fp8 = torch.float8_e4m3fn if layer.mx_activations else weight.data.dtype
        values = self.x.new_empty((count, width), dtype=fp8)
        if layer.quant == "fp8_tensor":
            return Rows(values, weight.input_scale)
        blocks = width // layer.block if layer.quant == "fp8_block" else 1
        return Rows(values, self.x.new_empty((count, blocks), dtype=torch.float32))


def _is_aligned(tensor: Tensor) -> bool:
    """The persistent kernels move 16 bytes at a time."""
    return tensor.data_ptr() % 16 == 0


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _descriptor(weight: Operand, gemm: GemmSpec, tile: GemmVariant) -> TensorDescriptor | None:
    if not tile.tma:
        return None
    depth = gemm.chunk or tile.block_k
    halves = weight.data.view(-1, gemm.n, gemm.k)
    return TensorDescriptor.from_tensor(halves, [gemm.halves, tile.block_n, depth])
