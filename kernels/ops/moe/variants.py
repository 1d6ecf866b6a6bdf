"""The variants of the two GEMMs, and the grammar of their kernel names."""

import re
from dataclasses import dataclass, replace
from typing import Any

from moetune.kernels.errors import InvalidCandidate

TILE = "tile"  # a grouped GEMM with tokens on the MMA's M axis
SWAP = "swap"  # weights on the M axis, which suits few tokens and dequantised weights
SCALED = "scaled"  # as `tile`, but on gfx950's matrix instructions for packed MX values
PERSISTENT = "persistent"  # as `swap`, but some warps load while others multiply; sm_90 only
FUSED = "fused"  # as `swap`, but one kernel runs both GEMMs of a narrow expert
GEMV = "gemv"  # no sort: a program serves one token

_NAME = re.compile(
    r"moetune_moe(?P<stage>[12])_(?P<family>tile|swap|scaled|persistent|fused|gemv)"
    r"_t(?P<block_m>\d+)x(?P<block_n>\d+)x(?P<block_k>\d+)_w(?P<warps>\d+)_s(?P<num_stages>\d+)"
    r"(?:_g(?P<group>\d+))?(?:_r(?P<repeat>\d+))?(?P<tma>_tma)?(?P<tail>_tail)?(?P<fp8>_fp8)?"
    r"(?P<mma>_mma)?(?:(?P<atomic>_atomic)|_reduce)?"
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
    With `mma`, a gemv kernel multiplies on the tensor cores.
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
    mma: bool = False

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
            self.mma and "mma",
            self.stage == 2 and ("atomic" if self.atomic else "reduce"),
        ]
        return "_".join(part for part in parts if part)

    @property
    def main_band(self) -> int:
        """The taller band of `block_m`."""
        return 1 << self.block_m.bit_length() - 1

    @property
    def scaled(self) -> bool:
        """Whether the tensor cores take MX operands packed, with their scales."""
        return self.family == SCALED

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
        found = {field: text for field, text in match.groupdict().items() if text}
        family = found.pop("family")
        # The other fields are numbers, or flags that are set by being there.
        knobs: dict[str, Any] = {
            field: int(text) if text.isdecimal() else True for field, text in found.items()
        }
        variant = cls(family=family, **knobs)
        sizes = variant.block_n, variant.block_k, variant.warps
        are_powers = all(size.bit_count() == 1 for size in sizes)
        if variant.name != name or not are_powers or variant.block_m.bit_count() not in (1, 2):
            raise InvalidCandidate(f"{name!r} is misspelt, or has a size that is no power of two")
        return variant


@dataclass(frozen=True)
class Stages:
    """A kernel for each stage, and their launch settings."""

    gate_up: GemmVariant
    down: GemmVariant
    ksplit: int = 0
    non_temporal: bool = False
