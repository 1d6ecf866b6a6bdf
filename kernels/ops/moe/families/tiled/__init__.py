"""The `tile`, `swap` and `scaled` kernels: a grouped GEMM with a program for each tile."""

from functools import partial

from moetune.kernels.ops.moe.families.tiled.starts import scaled_starts, tiled_starts
from moetune.kernels.ops.moe.families.tiled.variants import (
    list_variants,
    scaled_pair_refusal,
    scaled_refusal,
)
from moetune.kernels.ops.moe.family import SORTED, Family
from moetune.kernels.ops.moe.tiling import mma_refusal
from moetune.kernels.ops.moe.variants import SCALED, SWAP, TILE

TILED_FAMILY = Family(
    names=(TILE, SWAP),
    variants={SORTED: partial(list_variants, scaled=False)},
    refusal=mma_refusal,
    starts=tiled_starts,
    launch_module=f"{__name__}.launch",
    takes_ksplit=True,
)
SCALED_FAMILY = Family(
    names=(SCALED,),
    variants={SCALED: partial(list_variants, scaled=True)},
    refusal=scaled_refusal,
    starts=scaled_starts,
    launch_module=f"{__name__}.launch",
    pair_refusal=scaled_pair_refusal,
    takes_ksplit=True,
)
