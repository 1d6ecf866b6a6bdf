"""The router's variants, and the grammar of their kernel names."""

import math
import re
from dataclasses import dataclass

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import FP32, RouterShape

FUSED = "fused"  # GEMM, selection and softmax in one kernel
SPLIT = "split"  # a GEMM split over K and over experts, then SELECT
LIBRARY = "library"  # the vendor's GEMM, then SELECT
SELECT = "select"  # selection and softmax alone
# Only a gate has this one.
PAIRED = "paired"  # SPLIT's GEMM, then one program that chooses the experts and sorts the tokens
MULTIPLYING = (FUSED, SPLIT, PAIRED)
# That program compares every slot with every other. With more, it runs out of registers.
MOST_SORTED_SLOTS = 128

_NAME = re.compile(
    r"moetune_router_(?:(fused|split|paired)_t(\d+)x(\d+)x(\d+)_w(\d+)_s(\d+)"
    r"|(library|select)_t(\d+)_w(\d+))"
)


@dataclass(frozen=True)
class RouterVariant:
    """One router kernel. A program takes `block_m` tokens and `block_e` experts."""

    family: str
    block_m: int
    block_e: int = 1
    block_k: int = 1
    warps: int = 4
    num_stages: int = 1

    @property
    def multiplies(self) -> bool:
        return self.family in MULTIPLYING

    @property
    def name(self) -> str:
        if not self.multiplies:
            return f"moetune_router_{self.family}_t{self.block_m}_w{self.warps}"
        tile = f"t{self.block_m}x{self.block_e}x{self.block_k}"
        return f"moetune_router_{self.family}_{tile}_w{self.warps}_s{self.num_stages}"

    def tiles(self, tokens: int, experts: int) -> int:
        """How many tiles cover the scores."""
        return math.ceil(tokens / self.block_m) * math.ceil(experts / self.block_e)

    @classmethod
    def parse(cls, name: str) -> "RouterVariant":
        match = _NAME.fullmatch(name)
        if match is None:
            raise InvalidCandidate(f"{name!r} is not one of moetune's router kernels")
        family, *digits = filter(None, match.groups())
        numbers = [int(number) for number in digits]
        if any(size.bit_count() != 1 for size in numbers[:4]):
            raise InvalidCandidate(f"{name!r} has a size that is no power of two")
        if family in MULTIPLYING:
            return cls(family, *numbers)
        return cls(family, numbers[0], warps=numbers[1])


@dataclass(frozen=True)
class RouterPlan:
    """A router candidate in parsed form: its kernel and its launch settings."""

    variant: RouterVariant
    ksplit: int = 0
    non_temporal: bool = False

    @classmethod
    def of(cls, candidate: Candidate, shape: RouterShape) -> "RouterPlan":
        variant = RouterVariant.parse(candidate.kernel_name1)
        if variant.block_m != candidate.block_m:
            raise InvalidCandidate(f"block_m {candidate.block_m} contradicts the kernel's tile")
        if candidate.ksplit > 1 and variant.family not in (SPLIT, PAIRED):
            raise InvalidCandidate(f"{variant.family} kernels do not split K")
        if variant.family == FUSED and variant.block_e < shape.expert:
            raise InvalidCandidate(f"a fused kernel's tile must span all {shape.expert} experts")
        if (variant.family == SELECT) == bool(shape.grounded):
            raise InvalidCandidate("select kernels serve ungrounded routers, and no others do")
        if variant.family == (FUSED if shape.is_gate else PAIRED):
            router = "a gate" if shape.is_gate else "a router that is no gate"
            raise InvalidCandidate(f"{variant.family} kernels do not serve {router}")
        if variant.family == PAIRED and not fits_one_program(shape):
            raise InvalidCandidate(f"one program sorts at most {MOST_SORTED_SLOTS} slots")
        if variant.family == LIBRARY and shape.dtype != FP32 and not shape.is_gate:
            raise InvalidCandidate("the library's GEMM would round the scores to 16 bits")
        return cls(variant, candidate.ksplit, candidate.use_non_temporal_load)

    @property
    def splits(self) -> int:
        """The parts of K. A `ksplit` of 0 means one."""
        return max(self.ksplit, 1)

    def programs(self, shape: RouterShape) -> int:
        """The size of the GEMM's grid."""
        return self.variant.tiles(shape.token, shape.expert) * self.splits

    def candidate(self) -> Candidate:
        variant = self.variant
        return Candidate(variant.name, "", variant.block_m, self.ksplit, self.non_temporal)


def fits_one_program(shape: RouterShape) -> bool:
    """Whether a gate's slots, padded to powers of two, are few enough for a PAIRED kernel."""
    doublings = sum((size - 1).bit_length() for size in (shape.token, shape.topk))
    return 2**doublings <= MOST_SORTED_SLOTS
