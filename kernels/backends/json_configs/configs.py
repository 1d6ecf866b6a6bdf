"""The configs of the engines' Triton kernel, as candidates and as a grid. Imports no torch.

Each engine has two Triton kernels. Integer weights with a scale for each group of columns run the
grouped kernel, and everything else runs the main one. A candidate here is one config for both
GEMMs, as vLLM's files and the recorded landscapes have it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from moetune.kernels.candidates import Candidate, ParamValue, frozen_params
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import PER_1X32, MoeShape

Config = dict[str, int]

# The token counts of the engines' own tuners, and so of most files that they ship.
TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
KERNEL = "fused_moe_kernel"
GROUPED_KERNEL = "fused_moe_kernel_gptq_awq"
TILE_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
REQUIRED_KEYS = (*TILE_KEYS, "GROUP_SIZE_M")
# vLLM picks the grouped kernel's other two tiles itself, unless an entry gives both.
GROUPED_REQUIRED_KEYS = ("BLOCK_SIZE_M", "GROUP_SIZE_M", "SPLIT_K")
_ROCM_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", *_ROCM_OPTIONS)
BLOCKS_M = (16, 32, 64, 128, 256)
# Triton pipelines a load only where its stride is a multiple of this.
ALIGNMENT = 16
# vLLM skips the sort where a call can reach at most one expert in this many.
UNSORTED_SPARSITY = 4
WARP_GROUP_ROWS = 64  # on Hopper, a shorter tile runs on the older matrix instruction
# The grouped kernel keeps weights and scales in registers. More weights for each warp spill.
MOST_WEIGHTS_PER_WARP = 64 * 32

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


def is_grouped(shape: MoeShape) -> bool:
    return shape.format.integer_weights_only and shape.quant_block > 0


def block_shape(shape: MoeShape) -> list[int] | None:
    """The rows and columns that share a scale, as the engines spell them."""
    block = shape.quant_block
    return [0 if is_grouped(shape) else block, block] if block else None


def activation_bytes(shape: MoeShape) -> int:
    return 1 if shape.format.quantises_activations else 2


def as_launched(entry: Mapping[str, int], shape: MoeShape) -> Config:
    """An entry without what vLLM's launch overrules, so that equal kernels compare equal."""
    config = {key: value for key, value in entry.items() if key != "SPLIT_K"}
    if is_grouped(shape):
        if not config.keys() >= set(TILE_KEYS):
            config = {key: config[key] for key in config if key not in TILE_KEYS[1:]}
        config["SPLIT_K"] = 1  # It does nothing, but the launch fails without it.
    elif shape.quant_block:
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], shape.quant_block)
    return config


def as_read(entry: Mapping[str, int], layer: MoeShape) -> Config:
    """`as_launched` for a file's entry. For int8, only the entry tells which kernel it is for."""
    if layer.quant == "int8_w" and not entry.keys() >= set(TILE_KEYS):
        layer = replace(layer, q_type=PER_1X32)
    return as_launched(entry, layer)


def settings_fault(
    entry: Mapping[str, Any], required: Sequence[str], optional: Sequence[str], *, on_nvidia: bool
) -> str | None:
    """Why a kernel with these settings, and Triton's own, cannot launch an entry, if it cannot."""
    if missing := [key for key in required if key not in entry]:
        return f"lacks {', '.join(missing)}, so the launch raises"
    taken = {*REQUIRED_KEYS, *optional, *LAUNCH_OPTIONS}
    if on_nvidia:
        taken -= {*_ROCM_OPTIONS}
    for key, value in entry.items():
        if key not in taken:
            return f"has {key!r:.40}, which this kernel does not take, so the launch raises"
        least = 1 if key in (*REQUIRED_KEYS, "num_warps") else 0
        if not isinstance(value, int) or not least <= value < 2**16:
            return f"has {key} {value!r:.40}, where a whole number from {least} is needed"
        if key in (*TILE_KEYS, "num_warps") and value.bit_count() != 1:
            return f"has {key} {value}, where Triton needs a power of two"
    return None


def kernel_of(config: Mapping[str, ParamValue]) -> str:
    """The kernel that a config is for, once `as_launched` has been applied."""
    return GROUPED_KERNEL if "SPLIT_K" in config else KERNEL


def candidate_of(config: Mapping[str, ParamValue]) -> Candidate:
    block_m = int(config["BLOCK_SIZE_M"])
    return Candidate(kernel_of(config), block_m=block_m, params=frozen_params(config))


def config_of(candidate: Candidate) -> Config:
    """A candidate as vLLM's files spell it. Raises InvalidCandidate for another backend's."""
    config = {key: value for key, value in candidate.params if isinstance(value, int)}
    required = GROUPED_REQUIRED_KEYS if candidate.kernel_name1 == GROUPED_KERNEL else REQUIRED_KEYS
    if missing := [key for key in required if config.get(key, 0) < 1]:
        raise InvalidCandidate(f"a vLLM config needs {', '.join(missing)}")
    leading = {key: config[key] for key in (*REQUIRED_KEYS, "num_warps") if key in config}
    return leading | config


def grid(
    shape: MoeShape, arch: str, block_m: int, shared_memory: int, **own_axes: Sequence[int]
) -> Iterator[Config]:
    """The configs of one BLOCK_SIZE_M that can fit. `own_axes` replace usual ones, or add some."""
    axes = {"BLOCK_SIZE_M": (block_m,), **_axes(shape, arch), **own_axes}
    for values in product(*axes.values()):
        config = dict(zip(axes, values, strict=True))
        per_warp = config["BLOCK_SIZE_N"] * config["BLOCK_SIZE_K"] // config["num_warps"]
        spills = is_grouped(shape) and per_warp > MOST_WEIGHTS_PER_WARP
        if not spills and least_shared_memory(config, shape, arch) <= shared_memory:
            yield config


def least_shared_memory(config: Mapping[str, Any], shape: MoeShape, arch: str) -> Any:
    """A lower bound on a kernel's shared memory: the bytes of its pipeline's operand tiles.

    The config's values may be NumPy arrays, which gives an array.
    """
    m, n, k = (config[key] for key in TILE_KEYS)
    # Hopper's warp-group instruction reads a tile in place; the older one frees its buffer.
    in_place = (m >= WARP_GROUP_ROWS) * (arch == "sm_90")
    pipelined = shape.model_dim % ALIGNMENT == 0 or shape.inter_dim % ALIGNMENT == 0
    buffers = config["num_stages"] - 1 + in_place if pipelined else 1
    # Weights that are widened to 16 bits may pass through registers alone.
    is_widened = shape.q_dtype_w != shape.q_dtype_a
    return buffers * (m + n * (not is_widened)) * k * activation_bytes(shape)


def first_sorted_token(layer: MoeShape) -> int:
    """The smallest call for which vLLM sorts the tokens by expert."""
    if layer.ep > 1 or is_grouped(layer):
        return 1
    return 1 + layer.global_experts // (UNSORTED_SPARSITY * layer.topk)


def _axes(shape: MoeShape, arch: str) -> dict[str, tuple[int, ...]]:
    axes = dict(_CUDA_AXES if arch.startswith("sm_") else _ROCM_AXES)
    if arch.startswith("gfx9") and activation_bytes(shape) == 2:
        # Triton resets kpack to 1 on gfx950.
        axes.update(matrix_instr_nonkdim=(16,), kpack=(1,) if arch == "gfx950" else (1, 2))
    if is_grouped(shape):
        # This kernel reads past the end of the weights where its tile does not divide K.
        widths = (shape.model_dim, shape.inter_dim)
        depths = (32, 64, 128, 256)
        axes["BLOCK_SIZE_K"] = tuple(k for k in depths if not any(w % k for w in widths))
    elif block := shape.quant_block:
        # A tile reads one scale. vLLM lowers a deeper one, and SGLang computes wrong results.
        axes["BLOCK_SIZE_K"] = tuple(sorted({min(k, block) for k in axes["BLOCK_SIZE_K"]}))
    return axes
