"""The variants of the two GEMMs, and the grammar of their kernel names."""

import re
from dataclasses import dataclass, replace

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate

TILE = "tile"  # a grouped GEMM with tokens on the MMA's M axis
SWAP = "swap"  # weights on the M axis, which suits few tokens and dequantised weights
SCALED = "scaled"  # as `tile`, but on gfx950's matrix instructions for packed MX values
PERSISTENT = "persistent"  # as `swap`, but some warps load while others multiply; sm_90 only
FUSED = "fused"  # as `swap`, but one kernel runs both GEMMs of a narrow expert
GEMV = "gemv"  # no sort and no MMA: a program serves one token

_NAME = re.compile(
    r"moetune_moe(?P<stage>[12])_(?P<family>tile|swap|scaled|persistent|fused|gemv)"
    r"_t(?P<block_m>\d+)x(?P<block_n>\d+)x(?P<block_k>\d+)_w(?P<warps>\d+)_s(?P<stages>\d+)"
    r"(?:_g(?P<group>\d+))?(?:_r(?P<repeat>\d+))?(?P<tma>_tma)?(?P<tail>_tail)?(?P<fp8>_fp8)?"
    r"(?:_(?P<sum>atomic|reduce))?"
)


@dataclass(frozen=True)
class GemmVariant:
    """One GEMM kernel: gate and up (`stage` 1), or down (`stage` 2).

    `block_n` counts output columns, so a gated tile reads twice as many weight rows. `block_m`
    may be the sum of two powers of two, each called a band: 160 keeps an expert with a little
    over 128 tokens in one block. With `tail`, a nearly empty block takes a quarter-size tile.
    `group` is the L2 swizzle: how many blocks run side by side on the same columns. A stage-2
    program computes `repeat` tiles. `num_stages` is the depth of the software pipeline.
    With `fp8`, a persistent kernel multiplies MX values on the FP8 tensor cores.
    """

    stage: int
    family: str
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    num_stages: int = 3
    group: int = 1
    repeat: int = 1
    tma: bool = False
    tail: bool = False
    atomic: bool = False
    fp8: bool = False

    @property
    def name(self) -> str:
        parts = [
            f"moetune_moe{self.stage}_{self.family}",
            f"t{self.block_m}x{self.block_n}x{self.block_k}_w{self.warps}_s{self.num_stages}",
            self.group > 1 and f"g{self.group}",
            self.repeat > 1 and f"r{self.repeat}",
            self.tma and "tma",
            self.tail and "tail",
            self.fp8 and "fp8",
            self.stage == 2 and ("atomic" if self.atomic else "reduce"),
        ]
        return "_".join(part for part in parts if part)

    @property
    def main_band(self) -> int:
        return 1 << self.block_m.bit_length() - 1

    @property
    def scaled(self) -> bool:
        return self.family == SCALED

    @property
    def persistent(self) -> bool:
        return self.family == PERSISTENT

    @property
    def fused(self) -> bool:
        return self.family == FUSED

    @property
    def heights(self) -> tuple[int, ...]:
        """Zero, then the heights that a persistent kernel has code for, to fit any block."""
        lower = [self.main_band // part for part in (4, 2, 1) if self.main_band >= 16 * part]
        return tuple(sorted({0, *lower, self.block_m}))

    @property
    def swapped_below(self) -> int:
        """The band height below which the operands are swapped, so that weights are MMA's M."""
        return 0 if self.scaled else self.main_band + (self.family in (SWAP, FUSED))

    def compiled(self) -> "GemmVariant":
        """The variant without its run-time arguments. Equal ones share machine code."""
        return replace(self, group=1, repeat=min(self.repeat, 2))

    @classmethod
    def parse(cls, name: str) -> "GemmVariant":
        match = _NAME.fullmatch(name)
        if match is None:
            raise InvalidCandidate(f"{name!r} is not one of moetune's MoE kernels")
        variant = cls(
            stage=int(match["stage"]),
            family=match["family"],
            block_m=int(match["block_m"]),
            block_n=int(match["block_n"]),
            block_k=int(match["block_k"]),
            warps=int(match["warps"]),
            num_stages=int(match["stages"]),
            group=int(match["group"] or 1),
            repeat=int(match["repeat"] or 1),
            tma=bool(match["tma"]),
            tail=bool(match["tail"]),
            atomic=match["sum"] == "atomic",
            fp8=bool(match["fp8"]),
        )
        sizes = variant.block_n, variant.block_k, variant.warps
        are_powers = all(size.bit_count() == 1 for size in sizes)
        if variant.name != name or not are_powers or variant.block_m.bit_count() not in (1, 2):
            raise InvalidCandidate(f"{name!r} is misspelt, or has a size that is no power of two")
        return variant


@dataclass(frozen=True)
class MoePlan:
    """A MoE candidate in parsed form: a kernel for each stage, and their launch settings."""

    gate_up: GemmVariant
    down: GemmVariant
    ksplit: int = 0
    non_temporal: bool = False

    @classmethod
    def of(cls, candidate: Candidate) -> "MoePlan":
        gate_up, down = map(GemmVariant.parse, (candidate.kernel_name1, candidate.kernel_name2))
        if (gate_up.stage, down.stage) != (1, 2):
            raise InvalidCandidate("kernelName1 must name a stage 1, and kernelName2 a stage 2")
        if not gate_up.block_m == down.block_m == candidate.block_m:
            raise InvalidCandidate(f"block_m {candidate.block_m} contradicts the kernels' tiles")
        if (gate_up.family == GEMV) != (down.family == GEMV):
            raise InvalidCandidate("a gemv stage pairs only with another, since they do not sort")
        if gate_up.scaled != down.scaled:
            raise InvalidCandidate("a scaled stage pairs only with another, since they pack rows")
        if gate_up.fp8 != down.fp8:
            raise InvalidCandidate("an fp8 stage pairs only with another, since they pack rows")
        if gate_up.fused != down.fused or (down.fused and not _share_a_kernel(gate_up, down)):
            raise InvalidCandidate(
                "fused stages pair up, with equal warps, and stage 2 as deep as stage 1 is wide"
            )
        if gate_up.family in (GEMV, PERSISTENT, FUSED) and candidate.ksplit > 1:
            raise InvalidCandidate(f"{gate_up.family} kernels take no ksplit")
        return cls(gate_up, down, candidate.ksplit, candidate.use_non_temporal_load)

    def in_fixed_order(self) -> "MoePlan":
        """The same tiles with no atomic sum, which is all that can vary between runs."""
        gate_up, down = (
            replace(tile, family=SWAP if tile.fused else tile.family, atomic=False)
            for tile in (self.gate_up, self.down)
        )
        return replace(self, gate_up=gate_up, down=down)

    def candidate(self) -> Candidate:
        names = self.gate_up.name, self.down.name
        return Candidate(*names, self.gate_up.block_m, self.ksplit, self.non_temporal)


def _share_a_kernel(gate_up: GemmVariant, down: GemmVariant) -> bool:
    return (gate_up.warps, gate_up.block_n) == (down.warps, down.block_k)
