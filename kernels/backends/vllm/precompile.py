"""Compiles vLLM's kernel for a config with neither a GPU nor an imported vLLM.

Importing vLLM costs as much as ten compiles, in each process of the pool. So the kernel is
taken from the installed source alone, and its arguments are worked out here. Triton keys its
disk cache by both: if a release launches otherwise, the measuring process finds no entry and
compiles for itself, which costs time and changes no result.
"""

import ast
from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from moetune.kernels.backends.vllm.configs import (
    ALIGNMENT,
    KERNEL,
    Config,
    as_launched,
    first_sorted_token,
    is_fp8,
)
from moetune.kernels.errors import MoetuneError
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.shapes import BF16, QUANT_BLOCKS, MoeShape

Arguments = dict[str, Any]

KERNEL_FILE = "model_executor/layers/fused_moe/fused_moe.py"
LARGEST_INT32 = 2**31 - 1
OPTIONS = ("num_warps", "num_stages", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


def precompile(shape: MoeShape, config: Config, arch: str) -> list[Any]:
    """Both GEMMs' compiled kernels. Raises MoetuneError for a kernel that is unknown here."""
    kernel = installed_kernel()
    if kernel is None:
        raise MoetuneError(f"this vllm has no {KERNEL} in {KERNEL_FILE}")
    required = {parameter.name for parameter in kernel.params if not parameter.has_default}
    taken = {*kernel.arg_names, *OPTIONS}
    with compile_only(arch) as compiled:
        for launch in _launches(shape, config, arch):
            if unknown := sorted(required - launch.keys()):
                raise MoetuneError(f"this vllm's {KERNEL} also takes {', '.join(unknown)}")
            kernel[(1,)](**{name: launch[name] for name in launch.keys() & taken})
    return compiled


def specialisation(shape: MoeShape, block_m: int, arch: str) -> Hashable:
    """Equal for the token counts of a layer at which a config compiles to the same code."""
    on_amd = arch.startswith("gfx")

    def as_triton_sees(value: Hashable) -> Hashable:
        if isinstance(value, torch.Tensor):  # AMD has faster loads for small buffers
            return value.dtype, on_amd and value.untyped_storage().size() <= LARGEST_INT32
        if type(value) is int:
            return value == 1, value % ALIGNMENT == 0, value <= LARGEST_INT32
        return value

    return tuple(
        as_triton_sees(value)
        for stage in (1, 2)
        for value in (_operands(shape, stage) | _assignment(shape, stage, block_m)).values()
    )


@cache
def installed_kernel() -> Any:
    spec = find_spec("vllm")
    path = Path(spec.origin).parent / KERNEL_FILE if spec and spec.origin else None
    return load_kernels(path).get(KERNEL) if path and path.is_file() else None


def load_kernels(path: Path) -> dict[str, Any]:
    """A module's Triton functions, on their own lines, without running the rest of it."""
    module = ast.parse(path.read_bytes())
    module.body = [
        node
        for node in module.body
        if isinstance(node, ast.FunctionDef)
        and [ast.unparse(decorator) for decorator in node.decorator_list] == ["triton.jit"]
    ]
    name = "vllm." + KERNEL_FILE.removesuffix(".py").replace("/", ".")
    namespace = {"__name__": name, "triton": triton, "tl": tl}
    exec(compile(module, path, "exec"), namespace)
    return namespace


def _launches(shape: MoeShape, config: Config, arch: str) -> list[Arguments]:
    """The arguments, by name, with which `fused_experts` launches each GEMM."""
    config = as_launched(config, shape)
    block_m, block_n = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]
    block = QUANT_BLOCKS.get(shape.q_type, 0)
    common = {
        **config,
        **dict.fromkeys(("b_bias_ptr", "a_desc")),
        **dict.fromkeys(("stride_bbe", "stride_bbn"), 0),
        **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "HAS_BIAS"), False),
        **dict.fromkeys(("per_channel_quant", "per_out_ch_quant"), shape.quant == "fp8_token"),
        "group_n": block,
        "group_k": block,
        "SPLIT_K": 1,
        "compute_type": tl.bfloat16 if shape.dtype == BF16 else tl.float16,
        "use_fp8_w8a8": is_fp8(shape),
        "SWAP_AB": is_fp8(shape) and arch == "sm_90" and block_m < 64 <= block_n,
    }
    has_tma = bool(block and config.get("USE_TMA", True)) and arch.startswith(("sm_9", "sm_10"))
    launches = []
    for stage in (1, 2):
        launch = common | _operands(shape, stage) | _assignment(shape, stage, block_m)
        launch.update(b_desc=None, USE_TMA_B=has_tma and launch["N"] % block_n == 0)
        if launch["USE_TMA_B"]:
            from triton.tools.tensor_descriptor import TensorDescriptor  # not in older Tritons

            tile = [1, block_n, config["BLOCK_SIZE_K"]]
            launch["b_desc"] = TensorDescriptor.from_tensor(launch["b_ptr"], tile)
        launches.append(launch)
    return launches


def _operands(shape: MoeShape, stage: int) -> Arguments:
    slots, w1_rows = shape.token * shape.topk, shape.inter_dim * (1 + shape.use_g1u1)
    if stage == 1:
        rows, n, k = shape.token, w1_rows, shape.model_dim
    else:
        rows, n, k = slots, shape.model_dim, shape.inter_dim
    operand = torch_dtype(shape.q_dtype_w)
    block = QUANT_BLOCKS.get(shape.q_type)
    scaled = is_fp8(shape)
    scales_n, scales_k = (n // block, k // block) if block else (n * scaled, int(scaled))
    return {
        "a_ptr": _hollow(operand, rows, k),
        "b_ptr": _hollow(operand, shape.expert, n, k),
        # Both GEMMs write into one workspace.
        "c_ptr": _hollow(torch_dtype(shape.dtype), slots, max(w1_rows, shape.model_dim)),
        "a_scale_ptr": _hollow(torch.float32, rows, scales_k) if scaled else None,
        "b_scale_ptr": _hollow(torch.float32, shape.expert, scales_n, scales_k)
        if scaled
        else None,
        "topk_weights_ptr": _hollow(torch.float32, slots),
        "N": n,
        "K": k,
        "stride_am": k,
        "stride_ak": 1,
        "stride_be": n * k,
        "stride_bk": 1,
        "stride_bn": k,
        "stride_cm": n,
        "stride_cn": 1,
        "stride_asm": scales_k,
        "stride_ask": int(scaled),
        "stride_bse": scales_n * scales_k,
        "stride_bsk": int(scaled),
        "stride_bsn": scales_k if scales_n > 1 else 0,
        "MUL_ROUTED_WEIGHT": bool(shape.doweight_stage1) == (stage == 1),
        "top_k": shape.topk if stage == 1 else 1,
    }


def _assignment(shape: MoeShape, stage: int, block_m: int) -> Arguments:
    """How slots are dealt to blocks. `EM` bounds the rows that the grid covers."""
    slots, experts = shape.token * shape.topk, shape.global_experts
    unsorted = shape.token < first_sorted_token(shape)
    rows = shape.token if stage == 1 else slots
    padded = slots + experts * (block_m - 1)
    if slots < experts or rows < block_m:
        padded = min(padded, slots * block_m)
    return {
        "sorted_token_ids_ptr": None if unsorted else _hollow(torch.int32, padded),
        "expert_ids_ptr": _hollow(torch.int32, 1),
        "num_tokens_post_padded_ptr": _hollow(torch.int32, 1),
        "EM": slots * block_m if unsorted else padded,
        "num_valid_tokens": slots,
        "naive_block_assignment": unsorted,
    }


def _hollow(dtype: torch.dtype, *size: int) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")
