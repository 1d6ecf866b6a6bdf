"""vLLM's kernel configs: as candidates, and as a grid to search. Imports no torch."""

from collections.abc import Iterator, Mapping
from itertools import product

from moetune.kernels.candidates import Candidate, ParamValue, frozen_params
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import QUANT_BLOCKS, MoeShape

Config = dict[str, int]

KERNEL = "fused_moe_kernel"
TILE_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
REQUIRED_KEYS = (*TILE_KEYS, "GROUP_SIZE_M")
BLOCKS_M = (16, 32, 64, 128, 256)
# Triton pipelines a load only where its stride is a multiple of this.
ALIGNMENT = 16
# vLLM skips the sort where a call can reach at most one expert in this many.
UNSORTED_SPARSITY = 4

_CUDA_AXES = {
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_ROCM_AXES = {
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 4, 8, 16, 32),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (2,),
    "waves_per_eu": (0, 2),
}


def as_launched(entry: Mapping[str, int], shape: MoeShape) -> Config:
    """An entry without what vLLM's launch overrules, so that equal kernels compare equal."""
    config = {key: value for key, value in entry.items() if key != "SPLIT_K"}
    if shape.q_type in QUANT_BLOCKS:
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], QUANT_BLOCKS[shape.q_type])
    return config


def candidate_of(config: Mapping[str, ParamValue]) -> Candidate:
    return Candidate(KERNEL, block_m=int(config["BLOCK_SIZE_M"]), params=frozen_params(config))


def config_of(candidate: Candidate) -> Config:
    """A candidate as vLLM's files spell it. Raises InvalidCandidate for another backend's."""
    config = {key: value for key, value in candidate.params if isinstance(value, int)}
    if missing := [key for key in REQUIRED_KEYS if config.get(key, 0) < 1]:
        raise InvalidCandidate(f"a vLLM config needs {', '.join(missing)}")
    leading = {key: config[key] for key in (*REQUIRED_KEYS, "num_warps") if key in config}
    return leading | config


def grid(shape: MoeShape, arch: str, block_m: int, shared_memory: int) -> Iterator[Config]:
    """The configs of one BLOCK_SIZE_M, less those that repeat another or cannot fit."""
    axes = {"BLOCK_SIZE_M": (block_m,), **_axes(shape, arch)}
    for values in product(*axes.values()):
        config = dict(zip(axes, values, strict=True))
        fits = least_shared_memory(config, shape, arch) <= shared_memory
        if fits and as_launched(config, shape) == config:
            yield config


def least_shared_memory(config: Config, shape: MoeShape, arch: str) -> int:
    """The bytes that the pipeline's operand tiles take: a kernel needs at least these."""
    m, n, k = (config[key] for key in TILE_KEYS)
    # Hopper's warp-group instruction reads a tile in place; the older one frees its buffer.
    in_place = arch == "sm_90" and m >= 64
    pipelined = shape.model_dim % ALIGNMENT == 0 or shape.inter_dim % ALIGNMENT == 0
    buffers = config["num_stages"] - (not in_place) if pipelined else 1
    return buffers * (m + n) * k * (1 if is_fp8(shape) else 2)


def first_sorted_token(layer: MoeShape) -> int:
    """The smallest call for which vLLM sorts the tokens by expert."""
    return 1 + (layer.ep == 1) * layer.global_experts // (UNSORTED_SPARSITY * layer.topk)


def is_fp8(shape: MoeShape) -> bool:
    return shape.quant in ("fp8_block", "fp8_token")


def _axes(shape: MoeShape, arch: str) -> dict[str, tuple[int, ...]]:
    if arch.startswith("sm_"):
        return dict(_CUDA_AXES)
    axes = dict(_ROCM_AXES)
    if arch.startswith("gfx9") and not is_fp8(shape):
        # Triton resets kpack to 1 on gfx950.
        axes.update(matrix_instr_nonkdim=(16,), kpack=(1,) if arch == "gfx950" else (1, 2))
    return axes
