"""The pairs of configs that a sweep may try on SGLang's kernel."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import (
    ALIGNMENT,
    KERNEL,
    WARP_GROUP_ROWS,
    Config,
)
from moetune.kernels.backends.json_configs.runner import KEPT_GROUPS, code_name
from moetune.kernels.candidates import Group, Option, frozen_params
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.backend.pairs import DOWN, TMA
from moetune.kernels.engines.sglang.backend.precompile import is_hopper_or_later, specialisation
from moetune.kernels.engines.sglang.file_names import finer_block
from moetune.kernels.shapes import MoeShape

# Each value is another compile, so the order of tiles is only by rows, or in large groups.
ROW_GROUPS = (1, 32)
FAMILIES = {False: "sglang", True: "sglang-tma"}  # by whether the down GEMM uses TMA


def groups_of(shape: MoeShape, arch: str, shared_memory: int) -> list[Group]:
    """A group for each BLOCK_SIZE_M, with and without the down GEMM's TMA, which changes both."""
    # No expert gets more rows than there are tokens.
    tallest = max(WARP_GROUP_ROWS, 2 * shape.token - 1)
    heights = [block_m for block_m in configs.BLOCKS_M if block_m <= tallest]
    groups = []
    for block_m, down_tma in product(heights, _tma_choices(shape, arch, stage=2)):
        stages = []
        for stage in (1, 2):
            code = code_name(shape, specialisation(shape, block_m, arch, stage, down_tma=down_tma))
            stages.append(_options(shape.layer(), arch, shared_memory, block_m, stage, code))
        settings = ((DOWN + TMA, down_tma),)
        groups.append(Group(FAMILIES[down_tma], block_m, tuple(stages), params=settings))
    return groups


def on_grid(pair: Config, shape: MoeShape, arch: str) -> Config:
    """Another layer's pair, moved to this one's grid, so that the search can learn from it."""
    moved = dict(pair)
    for stage, prefix in ((1, ""), (2, DOWN)):
        key = f"{prefix}GROUP_SIZE_M"
        moved[key] = ROW_GROUPS[pair.get(key, 1) > 1]
        moved[prefix + TMA] = bool(pair[prefix + TMA]) and True in _tma_choices(shape, arch, stage)
    return moved


def _tma_choices(layer: MoeShape, arch: str, stage: int) -> tuple[bool, ...]:
    """With TMA, the down GEMM finds its input's scales only where they come in blocks."""
    is_aligned = layer.model_dim % ALIGNMENT == layer.inter_dim % ALIGNMENT == 0
    has_tma = is_hopper_or_later(arch) and is_aligned and not configs.is_grouped(layer)
    if stage == 2 and not (layer.format.unquantised or layer.quant == "fp8_block"):
        has_tma = False
    return (False, True) if has_tma else (False,)


@lru_cache(KEPT_GROUPS)
def _options(
    layer: MoeShape, arch: str, shared_memory: int, block_m: int, stage: int, code: str
) -> tuple[Option, ...]:
    axes: dict[str, Sequence[int]] = {"GROUP_SIZE_M": ROW_GROUPS}
    if stage == 1:
        axes[TMA] = _tma_choices(layer, arch, stage)
    elif (block := finer_block(layer)) != layer.quant_block:
        axes["BLOCK_SIZE_K"] = (block,)
    return tuple(
        Option(
            KERNEL,
            features=config,
            compile_key="-".join(map(str, [code, stage, *config.values()])),
            params=frozen_params(config if stage == 1 else pairs.as_down(config)),
        )
        for config in configs.grid(layer, arch, block_m, shared_memory, **axes)
    )
