"""The `fused` family: both GEMMs of a narrow expert in one kernel."""

from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import Family, Workload, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec
from moetune.kernels.ops.moe.tiling import mma_refusal
from moetune.kernels.ops.moe.variants import FUSED, SWAP, GemmVariant, Stages

# The kernel adds to the whole output row once for each slice of the expert's width.
MOST_WIDTH, MOST_BLOCK_M = 512, 16
_SHALLOW = "fused_t{}x128x128_w4_s3", "fused_t{}x128x128_w4_s3"
_DEEP = "fused_t{}x128x128_w4_s3", "fused_t{}x128x128_w4_s4"


def _starts(workload: Workload, block_m: int) -> list[Stages]:
    pairs = (_SHALLOW, _DEEP) if workload.is_measured else (_SHALLOW,)
    return starts_in({MOST_BLOCK_M: pairs}, block_m)


def _variants(workload: Workload, stage: int, block_m: int) -> tuple[GemmVariant, ...]:
    """The variants to try. A pair is one compile, so only stage 2 offers a choice."""
    if not workload.prepacked or workload.layer.inter_dim > MOST_WIDTH or block_m > MOST_BLOCK_M:
        return ()
    variants = [GemmVariant(1, FUSED, block_m, CHUNK, CHUNK)]
    if stage == 2:
        variants = [
            GemmVariant(2, FUSED, block_m, block_n, CHUNK, num_stages=stages, atomic=True)
            for block_n, stages in product((128, 256), (3, 4))
        ]
    gemm = workload.layer.gemm(stage, prepacked=True)
    return tuple(tile for tile in variants if not _refusal(tile, gemm, workload.chip))


def _refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if gemm.format.quantises_activations:
        return "fused kernels do not quantise activations"
    if tile.tail or tile.tma or tile.repeat > 1 or tile.block_m != tile.main_band:
        return "a fused tile is a power of two high, with no tail, TMA or repeat"
    if tile.stage == 2 and (not tile.atomic or gemm.chunk not in (0, tile.block_k)):
        return f"a fused stage 2 sums atomically, and is {CHUNK} deep on prepared 4-bit weights"
    return mma_refusal(tile, gemm, chip)


def _pair_refusal(gate_up: GemmVariant, down: GemmVariant) -> str | None:
    if (gate_up.family, gate_up.warps, gate_up.block_n) == (down.family, down.warps, down.block_k):
        return None
    return "fused stages pair up, with equal warps, and stage 2 as deep as stage 1 is wide"


FUSED_FAMILY = Family(
    names=(FUSED,),
    variants={FUSED: _variants},
    refusal=_refusal,
    starts=_starts,
    launch_module=f"{__name__}.launch",
    pair_refusal=_pair_refusal,
    fixed_order_twin=SWAP,
)
