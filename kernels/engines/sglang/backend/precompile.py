"""The arguments with which SGLang launches its kernel, so that it can be compiled ahead."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from moetune.kernels.backends.json_configs.configs import (
    GROUPED_KERNEL,
    KERNEL,
    TILE_KEYS,
    Config,
    is_grouped,
)
from moetune.kernels.backends.json_configs.precompile import (
    LARGEST_INT32,
    Arguments,
    compile_launches,
    descriptor,
    gemm_arguments,
    installed_kernel,
    meta,
    strides,
    swaps_operands,
)
from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.engines.sglang.backend.activations import activation_arguments
from moetune.kernels.engines.sglang.backend.pairs import TMA, entries_of
from moetune.kernels.engines.sglang.backend.weights import sglang_weights
from moetune.kernels.engines.sglang.file_names import block_shapes
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.shapes import MoeShape

KERNEL_MODULE = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
# Up to this many input rows, a GEMM lets the next kernel launch before its own work.
EARLY_LAUNCH_ROWS = 512
_ROW_COUNTS = ("EM", "num_valid_tokens")
_UNUSED_FLAGS = ("FUSE_ADD_TO_OUTPUT", "MASK_OUTPUT", "FUSE_SUM_ALL_REDUCE")


def kernel_name(shape: MoeShape) -> str:
    return GROUPED_KERNEL if is_grouped(shape) else KERNEL


def is_hopper_or_later(arch: str) -> bool:
    """Whether a GPU has TMA and programmatic dependent launch."""
    return arch.startswith("sm_") and int(arch.removeprefix("sm_")) >= 90


def share_across_batches(kernel: Any) -> Any:
    """Stops Triton from compiling a kernel anew where a count of rows is a multiple of 16.

    The machine code is the same either way, and a sweep needs a third of the compiles.
    This must precede the kernel's first launch.
    """
    for parameter in getattr(kernel, "params", ()):  # The interpreter's kernels have none.
        if parameter.name in _ROW_COUNTS:
            parameter.do_not_specialize_on_alignment = True
    return kernel


def precompile(
    shape: MoeShape, pair: Config, arch: str, stages: Sequence[int] = (1, 2), kernel: Any = None
) -> list[Any]:
    """The GEMMs' compiled kernels: by default, of the one that a sweep's worker launches."""
    if kernel is None:
        kernel = share_across_batches(installed_kernel(KERNEL_MODULE, kernel_name(shape)))
    return compile_launches(kernel, (_launch(shape, pair, arch, each) for each in stages), arch)


def specialisation(
    shape: MoeShape, block_m: int, arch: str, stage: int, *, down_tma: bool
) -> tuple[bool, ...]:
    """What one GEMM's machine code depends on, besides the layer and its own config."""
    rows, slots = _input_rows(shape, block_m, stage, down_tma), shape.token * shape.topk
    launches_early = (
        is_hopper_or_later(arch) and not is_grouped(shape) and rows <= EARLY_LAUNCH_ROWS
    )
    # AMD has faster loads and stores for buffers that 32 bits can address.
    widths = (shape.model_dim, shape.inter_dim, 2 * shape.inter_dim) * arch.startswith("gfx")
    small_buffers = (2 * slots * width <= LARGEST_INT32 for width in widths)
    return down_tma, launches_early, slots == 1, *small_buffers


def _launch(shape: MoeShape, pair: Config, arch: str, stage: int) -> Arguments:
    """The arguments, by name, with which SGLang launches one of the two GEMMs."""
    entries = entries_of(pair)
    config, down_tma = entries[stage - 1], bool(entries[1].get(TMA))
    block_m, block_n, block_k = (config[key] for key in TILE_KEYS)
    group_n, group_k = block_shapes(shape)[stage - 1] or (0, 0)
    launch: Arguments = config | gemm_arguments(
        shape, stage, _meta_weights(shape.layer()), group_k
    )
    sorted_rows = _sorted_rows(shape, block_m)
    launch.update(
        sorted_token_ids_ptr=meta(torch.int32, sorted_rows),
        EM=sorted_rows + -sorted_rows % 4,
        even_Ks=launch["K"] % block_k == 0,
    )
    if is_grouped(shape):
        return launch
    reads_a_by_tma = stage == 2 and down_tma
    launch.update(
        dict.fromkeys(_UNUSED_FLAGS, False) | strides(None, "bias_e", "bias_n"),
        a_desc=descriptor(launch["a_ptr"], block_m, block_k) if reads_a_by_tma else None,
        b_desc=descriptor(launch["b_ptr"], 1, block_n, block_k) if config.get(TMA) else None,
        bias_ptr=None,
        add_mask_ptr=None,
        group_n=group_n,
        group_k=group_k,
        c_sorted=stage == 1 and down_tma,
        swap_ab=swaps_operands(shape, config, arch),
        ROUTER_TOPK=1 if stage == 1 else shape.topk,
    )
    if shape.quant == "fp8_tensor":  # One scale for each expert has no strides here.
        launch["stride_bse"] = 0
    if stage == 1:
        launch.update(_epilogue_constants(shape))
    if is_hopper_or_later(arch):
        is_early = _input_rows(shape, block_m, stage, down_tma) <= EARLY_LAUNCH_ROWS
        launch.update(USE_GDC=True, GDC_EARLY=is_early, launch_pdl=True)
    return launch


def _epilogue_constants(shape: MoeShape) -> Arguments:
    """The first GEMM is compiled with the activation's constants, though it does not use them."""
    arguments = activation_arguments(shape) or {}
    alpha, limit = arguments.get("gemm1_alpha"), arguments.get("gemm1_limit")
    return {
        "SWIGLU_ALPHA": float(alpha or 0),
        "SWIGLU_LIMIT": float(limit or 0),
        "HAS_SWIGLU_ALPHA": alpha is not None,
    }


def _input_rows(shape: MoeShape, block_m: int, stage: int, down_tma: bool) -> int:
    """With TMA, the down GEMM reads its input in sorted order, padding included."""
    if stage == 1:
        return shape.token
    return _sorted_rows(shape, block_m) if down_tma else shape.token * shape.topk


def _sorted_rows(shape: MoeShape, block_m: int) -> int:
    """The most rows that the sort can give. Other ranks' experts count as one more."""
    slots = shape.token * shape.topk
    return slots + min(slots, shape.expert + 1) * (block_m - 1)


@lru_cache
def _meta_weights(layer: MoeShape) -> LoadedWeights:
    return sglang_weights(layer, MoeProblem(layer, "meta").outline(1)[0])
