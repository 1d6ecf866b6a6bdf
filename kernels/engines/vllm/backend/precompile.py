"""The arguments with which vLLM launches its kernel, so that it can be compiled ahead."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import Config, is_grouped
from moetune.kernels.backends.json_configs.precompile import (
    Arguments,
    as_triton_sees,
    compile_launches,
    descriptor,
    gemm_arguments,
    installed_kernel,
    meta,
    strides,
    swaps_operands,
)
from moetune.kernels.backends.json_configs.weights import LoadedWeights, loaded_weights
from moetune.kernels.harness.problems import MoeProblem, torch_dtype
from moetune.kernels.shapes import MoeShape

KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"


def precompile(
    shape: MoeShape, config: Config, arch: str, stages: Sequence[int] = (1, 2)
) -> list[Any]:
    """The GEMMs' compiled kernels. Raises MoetuneError for a kernel that is unknown here."""
    config = configs.as_launched(config, shape)
    kernel = installed_kernel(KERNEL_MODULE, configs.kernel_of(config))
    return compile_launches(kernel, (_launch(shape, config, arch, each) for each in stages), arch)


def specialisation(shape: MoeShape, block_m: int, arch: str) -> Hashable:
    """What Triton specialises on. Token counts with equal values compile to the same code."""
    return tuple(
        as_triton_sees(value, arch)
        for stage in (1, 2)
        for value in (_operands(shape, stage) | _assignment(shape, stage, block_m)).values()
    )


def _launch(shape: MoeShape, config: Config, arch: str, stage: int) -> Arguments:
    """The arguments, by name, with which vLLM launches one of the two GEMMs."""
    launch = config | _operands(shape, stage) | _assignment(shape, stage, config["BLOCK_SIZE_M"])
    own = _grouped_settings(launch) if is_grouped(shape) else _settings(shape, launch, arch)
    return launch | own | {"SPLIT_K": 1}


def _settings(shape: MoeShape, launch: Arguments, arch: str) -> Arguments:
    _, block_n, block_k = (launch[key] for key in configs.TILE_KEYS)
    has_tma = shape.quant_block and arch.startswith(("sm_9", "sm_10"))
    uses_tma = bool(has_tma and launch.get("USE_TMA", True) and launch["N"] % block_n == 0)
    return {
        "a_desc": None,
        "b_bias_ptr": None,
        **strides(None, "bbe", "bbn"),
        "per_out_ch_quant": launch["per_channel_quant"],
        "group_n": shape.quant_block,
        "group_k": shape.quant_block,
        "HAS_BIAS": False,
        "SWAP_AB": swaps_operands(shape, launch, arch),
        "b_desc": descriptor(launch["b_ptr"], 1, block_n, block_k) if uses_tma else None,
        "USE_TMA_B": uses_tma,
    }


def _grouped_settings(launch: Arguments) -> Arguments:
    has_one_row = launch["num_valid_tokens"] == launch["top_k"]
    block_n, block_k = (32, 64) if has_one_row else (64, 32)  # where a config leaves them open
    block_k = launch.get("BLOCK_SIZE_K", block_k)
    return {
        "BLOCK_SIZE_N": launch.get("BLOCK_SIZE_N", block_n),
        "BLOCK_SIZE_K": block_k,
        "block_k_diviable": launch["K"] % block_k == 0,
    }


def _operands(shape: MoeShape, stage: int) -> Arguments:
    operands = gemm_arguments(shape, stage, _meta_weights(shape.layer()), shape.quant_block)
    # Both GEMMs write into one workspace.
    widest = max(shape.inter_dim * (1 + shape.use_g1u1), shape.model_dim)
    operands["c_ptr"] = meta(torch_dtype(shape.dtype), shape.token * shape.topk, widest)
    b_scale = operands["b_scale_ptr"]
    if b_scale is None or b_scale.dim() < 2 or b_scale.size(1) < 2:
        operands["stride_bsn"] = 0
    if stage == 1 and is_grouped(shape):
        # A server multiplies the grouped kernel's input by its routing weight beforehand.
        operands.update(MUL_ROUTED_WEIGHT=False, topk_weights_ptr=None)
    return operands


@lru_cache
def _meta_weights(layer: MoeShape) -> LoadedWeights:
    return loaded_weights(layer, MoeProblem(layer, "meta").outline(1)[0])


def _assignment(shape: MoeShape, stage: int, block_m: int) -> Arguments:
    """The arguments that assign slots to blocks. `EM` bounds the rows that the grid covers."""
    slots, experts = shape.token * shape.topk, shape.global_experts
    unsorted = shape.token < configs.first_sorted_token(shape)
    rows = shape.token if stage == 1 else slots
    padded = slots + experts * (block_m - 1)
    if slots < experts or rows < block_m:
        padded = min(padded, slots * block_m)
    return {
        "sorted_token_ids_ptr": None if unsorted else meta(torch.int32, padded),
        "EM": slots * block_m if unsorted else padded,
        "naive_block_assignment": unsorted,
    }
