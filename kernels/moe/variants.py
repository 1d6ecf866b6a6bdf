"""The variants of the two GEMMs, and the kernel names that spell them."""

import re
from dataclasses import dataclass, replace

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate

TILE = "tile"  # tokens on the matrix unit's wide axis
SWAP = "swap"  # weights on the wide axis, which suits few tokens and decoded weights
GEMV = "gemv"  # no sort and no matrix unit: a program serves one token

_NAME = re.compile(
    r"moetune_moe(?P<stage>[12])_(?P<family>tile|swap|gemv)"
    r"_t(?P<block_m>\d+)x(?P<block_n>\d+)x(?P<block_k>\d+)_w(?P<warps>\d+)_s(?P<stages>\d+)"
    r"(?:_g(?P<group>\d+))?(?:_r(?P<repeat>\d+))?(?P<tma>_tma)?(?P<tail>_tail)?"
    r"(?:_(?P<sum>atomic|reduce))?"
)


@dataclass(frozen=True)
class Variant:
    """One GEMM kernel. `block_n` counts output columns: a gated tile reads twice the rows.

    `block_m` may be the sum of two powers of two: 160 keeps an expert with a little over 128
    tokens in one block. With `tail`, a nearly empty block takes a quarter-size tile. `group`
    blocks run side by side on the same columns. A stage-2 program does `repeat` tiles.
    """

    stage: int
    family: str
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3
    group: int = 1
    repeat: int = 1
    tma: bool = False
    tail: bool = False
    atomic: bool = False

    @property
    def name(self) -> str:
        parts = [
            f"moetune_moe{self.stage}_{self.family}",
            f"t{self.block_m}x{self.block_n}x{self.block_k}_w{self.warps}_s{self.stages}",
            self.group > 1 and f"g{self.group}",
            self.repeat > 1 and f"r{self.repeat}",
            self.tma and "tma",
            self.tail and "tail",
            self.stage == 2 and ("atomic" if self.atomic else "reduce"),
        ]
        return "_".join(part for part in parts if part)

    @property
    def main_band(self) -> int:
        return 1 << self.block_m.bit_length() - 1

    @property
    def swapped_below(self) -> int:
        """Lower bands than this put the weights on the matrix unit's wide axis."""
        return self.main_band + (self.family == SWAP)

    def compiled(self) -> "Variant":
        """What is left once the run-time arguments are taken out."""
        return replace(self, group=1, repeat=min(self.repeat, 2))

    @classmethod
    def parse(cls, name: str) -> "Variant":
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
            stages=int(match["stages"]),
            group=int(match["group"] or 1),
            repeat=int(match["repeat"] or 1),
            tma=bool(match["tma"]),
            tail=bool(match["tail"]),
            atomic=match["sum"] == "atomic",
        )
        sizes = variant.block_n, variant.block_k, variant.warps
        are_powers = all(size.bit_count() == 1 for size in sizes)
        if variant.name != name or not are_powers or variant.block_m.bit_count() not in (1, 2):
            raise InvalidCandidate(f"{name!r} is misspelt, or has a size that is no power of two")
        return variant


@dataclass(frozen=True)
class Plan:
    """A candidate, read."""

    gate_up: Variant
    down: Variant
    ksplit: int = 0
    non_temporal: bool = False

    @classmethod
    def of(cls, candidate: Candidate) -> "Plan":
        gate_up, down = map(Variant.parse, (candidate.kernel_name1, candidate.kernel_name2))
        if (gate_up.stage, down.stage) != (1, 2):
            raise InvalidCandidate("kernelName1 must name a stage 1, and kernelName2 a stage 2")
        if not gate_up.block_m == down.block_m == candidate.block_m:
            raise InvalidCandidate(f"block_m {candidate.block_m} contradicts the kernels' tiles")
        if (gate_up.family == GEMV) != (down.family == GEMV):
            raise InvalidCandidate("a gemv stage pairs only with another, since they do not sort")
        if gate_up.family == GEMV and candidate.ksplit > 1:
            raise InvalidCandidate("gemv kernels do not split K")
        return cls(gate_up, down, candidate.ksplit, candidate.use_non_temporal_load)

    def candidate(self) -> Candidate:
        names = self.gate_up.name, self.down.name
        return Candidate(*names, self.gate_up.block_m, self.ksplit, self.non_temporal)
