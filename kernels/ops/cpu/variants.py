"""The CPU kernels' names, and the spaces that they form. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from moetune.kernels.candidates import Candidate, Group, Option, Space
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import MoeShape, RouterShape

PREFIX = "moetune_cpu_"
SCHEDULES = ("loop", "batch")
SUMS = ("atomic", "reduce")
SELECTIONS = ("argmax", "sort")
# These are whole FP8 blocks, so that a tile of weights has its own scales.
TILES_N = (128, 256, 512, 1024)
MOE_BLOCKS_M = (8, 16, 32, 64, 128)
ROUTER_BLOCKS_M = (16, 64, 256, 1024)
KSPLITS = (0, 2, 4)


@dataclass(frozen=True)
class Gemm:
    """One stage's kernel, which widens `tile_n` rows of weights to fp32 at a time.

    The `loop` schedule takes one expert after another; `batch` multiplies many blocks in
    one call. Stage 2 adds into the output (`atomic`) or sums a buffer of slots (`reduce`).
    """

    stage: int
    schedule: str
    tile_n: int
    summing: str = ""

    @property
    def name(self) -> str:
        return f"{PREFIX}moe{self.stage}_{self.schedule}_n{self.tile_n}_{self.summing}".rstrip("_")

    def option(self) -> Option:
        features = {"batch": float(self.schedule == "batch"), "tile_n": float(self.tile_n)}
        if self.stage == 2:
            features["reduce"] = float(self.summing == "reduce")
        return Option(self.name, features, compile_key="")


def _gemms(stage: int, tiles: Sequence[int] = TILES_N) -> list[Gemm]:
    sums = SUMS if stage == 2 else ("",)
    return [Gemm(stage, *settings) for settings in product(SCHEDULES, tiles, sums)]


_GEMMS = {gemm.name: gemm for stage in (1, 2) for gemm in _gemms(stage)}
_ROUTERS = {f"{PREFIX}router_{selection}": selection for selection in SELECTIONS}


def parse_moe(candidate: Candidate) -> tuple[Gemm, Gemm]:
    """The two stages that a candidate names. Raises InvalidCandidate for any other."""
    _require_settings(candidate)
    first, second = _GEMMS.get(candidate.kernel_name1), _GEMMS.get(candidate.kernel_name2)
    if first is None or first.stage != 1:
        raise InvalidCandidate(f"{candidate.kernel_name1!r} is no stage-1 CPU kernel")
    if second is None or second.stage != 2:
        raise InvalidCandidate(f"{candidate.kernel_name2!r} is no stage-2 CPU kernel")
    return first, second


def parse_router(candidate: Candidate) -> str:
    """The selection that a candidate names. Raises InvalidCandidate for any other."""
    _require_settings(candidate)
    if candidate.kernel_name1 not in _ROUTERS:
        raise InvalidCandidate(f"{candidate.kernel_name1!r} is no CPU router kernel")
    return _ROUTERS[candidate.kernel_name1]


def without_atomics(candidate: Candidate) -> Candidate:
    """The same tiles with no atomic sum. Raises InvalidCandidate as `parse_moe` does."""
    return replace(candidate, kernel_name2=replace(parse_moe(candidate)[1], summing="reduce").name)


def default_moe(shape: MoeShape, *, deterministic: bool = False) -> Candidate:
    block_m = _covering(MOE_BLOCKS_M, shape.token * shape.topk // shape.global_experts)[-1]
    summing = "reduce" if deterministic else "atomic"
    first, second = Gemm(1, "loop", TILES_N[0]), Gemm(2, "loop", TILES_N[0], summing)
    return Candidate(first.name, second.name, block_m)


def default_router(shape: RouterShape) -> Candidate:
    return Candidate(f"{PREFIX}router_sort", block_m=_covering(ROUTER_BLOCKS_M, shape.token)[-1])


def moe_space(shape: MoeShape, *, deterministic: bool = False) -> Space:
    widths = {1: shape.inter_dim * (1 + shape.use_g1u1), 2: shape.model_dim}
    stages = tuple(
        tuple(
            gemm.option()
            for gemm in _gemms(stage, _covering(TILES_N, width))
            if not (deterministic and gemm.summing == "atomic")
        )
        for stage, width in widths.items()
    )
    groups = [
        Group("cpu", block_m, stages, ksplit)
        for block_m, ksplit in product(MOE_BLOCKS_M, _ksplits(shape.model_dim))
    ]
    return Space(tuple(groups), default_moe(shape, deterministic=deterministic))


def router_space(shape: RouterShape) -> Space:
    options = tuple(
        Option(name, {"sort": float(selection == "sort")}, compile_key="")
        for name, selection in _ROUTERS.items()
    )
    ksplits = _ksplits(shape.model_dim) if shape.grounded else [0]
    groups = [
        Group("cpu", block_m, (options,), ksplit)
        for block_m, ksplit in product(_covering(ROUTER_BLOCKS_M, shape.token), ksplits)
    ]
    return Space(tuple(groups), default_router(shape))


def _covering(tiles: Sequence[int], size: int) -> Sequence[int]:
    """The tiles up to the first that covers `size`: a larger one would do the same work."""
    return tiles[: sum(tile < size for tile in tiles) + 1]


def _ksplits(depth: int) -> list[int]:
    return [ksplit for ksplit in KSPLITS if ksplit <= depth]


def _require_settings(candidate: Candidate) -> None:
    largest = ROUTER_BLOCKS_M[-1]
    if not (1 <= candidate.block_m <= largest and 0 <= candidate.ksplit <= largest):
        raise InvalidCandidate(f"block_m must be 1 to {largest}, and ksplit 0 to {largest}")
    if candidate.use_non_temporal_load:
        raise InvalidCandidate("the CPU kernels have no non-temporal loads")
