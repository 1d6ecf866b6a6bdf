"""One call's work, and the kernel variants that can do it."""

from dataclasses import dataclass

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.enumeration import (
    fused_variants,
    gemv_variants,
    persistent_variants,
    sorted_variants,
)
from moetune.kernels.ops.moe.variants import FUSED, SCALED, GemmVariant

SORTED, FP8 = "sorted", "fp8"


@dataclass(frozen=True)
class Workload:
    """One call's work: a layer on a chip, with its weights `arranged` or plain.

    `family` names kernels that pair only with each other. Those of SORTED mix freely.
    """

    layer: LayerSpec
    chip: Chip
    arranged: bool
    tokens: int
    global_experts: int
    family: str = SORTED

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.layer.topk / self.global_experts

    def variants(self, stage: int, block_m: int) -> tuple[GemmVariant, ...]:
        gemm = self.layer.gemm(stage, self.arranged)
        if block_m == 1:
            return gemv_variants(stage, self.layer.topk, gemm, self.chip)
        place = stage, block_m, self.layer, self.chip, self.arranged
        if self.family == FUSED:
            return fused_variants(*place)
        if self.family == FP8:
            return persistent_variants(*place, fp8=True)
        if self.family == SCALED:
            return sorted_variants(stage, block_m, gemm, self.chip, scaled=True)
        return sorted_variants(stage, block_m, gemm, self.chip) + persistent_variants(*place)
