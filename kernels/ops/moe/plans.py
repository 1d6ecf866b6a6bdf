"""A plan pairs a kernel for each stage. The families' rules say which plans may run."""

from dataclasses import replace

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families import family_of
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.variants import GemmVariant, Stages

MAX_KSPLIT = 64


class MoePlan(Stages):
    """A MoE candidate in parsed form."""

    @classmethod
    def of(cls, candidate: Candidate) -> "MoePlan":
        gate_up, down = map(GemmVariant.parse, (candidate.kernel_name1, candidate.kernel_name2))
        if (gate_up.stage, down.stage) != (1, 2):
            raise InvalidCandidate("kernelName1 must name a stage 1, and kernelName2 a stage 2")
        if not gate_up.block_m == down.block_m == candidate.block_m:
            raise InvalidCandidate(f"block_m {candidate.block_m} contradicts the kernels' tiles")
        for tile in (gate_up, down):
            if reason := family_of(tile).pair_refusal(gate_up, down):
                raise InvalidCandidate(reason)
        if gate_up.fp8 != down.fp8:
            raise InvalidCandidate("an fp8 stage pairs only with another, since they pack rows")
        if candidate.ksplit > 1 and not family_of(gate_up).takes_ksplit:
            raise InvalidCandidate(f"{gate_up.family} kernels take no ksplit")
        return cls(gate_up, down, candidate.ksplit, candidate.use_non_temporal_load)

    def in_fixed_order(self) -> "MoePlan":
        """The same tiles with no atomic sum, which is all that can vary between runs."""
        gate_up, down = (
            replace(tile, family=family_of(tile).fixed_order_twin or tile.family, atomic=False)
            for tile in (self.gate_up, self.down)
        )
        return replace(self, gate_up=gate_up, down=down)

    @property
    def multiplies_eight_rows(self) -> bool:
        return self.gate_up.block_m == 8 or self.gate_up.mma or self.down.mma

    def candidate(self) -> Candidate:
        names = self.gate_up.name, self.down.name
        return Candidate(*names, self.gate_up.block_m, self.ksplit, self.non_temporal)


def require_runnable(plan: MoePlan, layer: LayerSpec, chip: Chip) -> None:
    """Raises InvalidCandidate for a plan that would be wrong, or read out of bounds."""
    if plan.ksplit > MAX_KSPLIT:
        raise InvalidCandidate(f"ksplit {plan.ksplit} is above {MAX_KSPLIT}")
    for tile in (plan.gate_up, plan.down):
        gemm = layer.gemm(tile.stage, layer.prepacks(chip))
        if reason := family_of(tile).refusal(tile, gemm, chip):
            raise InvalidCandidate(f"{tile.name}: {reason}")
