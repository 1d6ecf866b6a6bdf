"""Compiles vLLM's kernel for a config with neither a GPU nor an imported vLLM.

Importing vLLM costs as much as ten compiles, in each process of the pool. So the kernel is
taken from the installed source alone, and its arguments are worked out here. Triton keys its
disk cache by both: if a release launches otherwise, the measuring process finds no entry and
compiles for itself, which costs time and changes no result.
"""

import ast
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import WARP_GROUP_ROWS, Config, is_grouped
from moetune.kernels.engines.vllm.weights import VllmWeights, loaded_weights
from moetune.kernels.errors import MoetuneError
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import MoeProblem, torch_dtype
from moetune.kernels.shapes import BF16, MoeShape

Arguments = dict[str, Any]

KERNEL_FILE = "model_executor/layers/fused_moe/fused_moe.py"
LARGEST_INT32 = 2**31 - 1


def precompile(
    shape: MoeShape, config: Config, arch: str, stages: Sequence[int] = (1, 2)
) -> list[Any]:
    """The GEMMs' compiled kernels. Raises MoetuneError for a kernel that is unknown here."""
    config = configs.as_launched(config, shape)
    kernel = installed_kernel(name := configs.kernel_of(config))
    if kernel is None:
        raise MoetuneError(f"this vllm has no {name} in {KERNEL_FILE}")
    required = {parameter.name for parameter in kernel.params if not parameter.has_default}
    taken = {*kernel.arg_names, *configs.LAUNCH_OPTIONS}
    with compile_only(arch) as compiled:
        for launch in (_launch(shape, config, arch, stage) for stage in stages):
            if unknown := sorted(required - launch.keys()):
                raise MoetuneError(f"this vllm's {name} also takes {', '.join(unknown)}")
            kernel[(1,)](**{key: launch[key] for key in launch.keys() & taken})
    return compiled


def specialisation(shape: MoeShape, block_m: int, arch: str) -> Hashable:
    """What Triton specialises on. Token counts with equal values compile to the same code."""
    on_amd = arch.startswith("gfx")

    def as_triton_sees(value: Hashable) -> Hashable:
        if isinstance(value, torch.Tensor):  # AMD has faster loads for small buffers
            return value.dtype, on_amd and value.untyped_storage().size() <= LARGEST_INT32
        if type(value) is int:
            return value == 1, value % configs.ALIGNMENT == 0, value <= LARGEST_INT32
        return value

    return tuple(
        as_triton_sees(value)
        for stage in (1, 2)
        for value in (_operands(shape, stage) | _assignment(shape, stage, block_m)).values()
    )


@cache
def installed_kernel(name: str) -> Any:
    spec = find_spec("vllm")
    path = Path(spec.origin).parent / KERNEL_FILE if spec and spec.origin else None
    return load_kernels(path).get(name) if path and path.is_file() else None


def load_kernels(path: Path) -> dict[str, Any]:
    """Loads only a module's Triton functions, keeping their line numbers."""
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


def _launch(shape: MoeShape, config: Config, arch: str, stage: int) -> Arguments:
    """The arguments, by name, with which vLLM launches one of the two GEMMs."""
    launch = config | _operands(shape, stage) | _assignment(shape, stage, config["BLOCK_SIZE_M"])
    launch.update(
        compute_type=tl.bfloat16 if shape.dtype == BF16 else tl.float16,
        use_int8_w8a16=shape.quant == "int8_w",
        SPLIT_K=1,
    )
    own = _grouped_settings(shape, launch) if is_grouped(shape) else _settings(shape, launch, arch)
    return launch | own


def _settings(shape: MoeShape, launch: Arguments, arch: str) -> Arguments:
    block_m, block_n, block_k = (launch[key] for key in configs.TILE_KEYS)
    per_token = shape.format.scaling == "row"
    has_tma = shape.quant_block and arch.startswith(("sm_9", "sm_10"))
    descriptor = None
    if has_tma and launch.get("USE_TMA", True) and launch["N"] % block_n == 0:
        from triton.tools.tensor_descriptor import TensorDescriptor  # not in older Tritons

        descriptor = TensorDescriptor.from_tensor(launch["b_ptr"], [1, block_n, block_k])
    return {
        "a_desc": None,
        "b_bias_ptr": None,
        **_strides(None, "bbe", "bbn"),
        "per_channel_quant": per_token,
        "per_out_ch_quant": per_token,
        "group_n": shape.quant_block,
        "group_k": shape.quant_block,
        "HAS_BIAS": False,
        "use_fp8_w8a8": shape.format.fp8,
        "use_int8_w8a8": shape.quant == "int8_token",
        "SWAP_AB": shape.format.fp8 and arch == "sm_90" and block_m < WARP_GROUP_ROWS <= block_n,
        "b_desc": descriptor,
        "USE_TMA_B": descriptor is not None,
    }


def _grouped_settings(shape: MoeShape, launch: Arguments) -> Arguments:
    has_one_row = launch["num_valid_tokens"] == launch["top_k"]
    block_n, block_k = (32, 64) if has_one_row else (64, 32)  # where a config leaves them open
    block_k = launch.get("BLOCK_SIZE_K", block_k)
    return {
        "BLOCK_SIZE_N": launch.get("BLOCK_SIZE_N", block_n),
        "BLOCK_SIZE_K": block_k,
        "block_k_diviable": launch["K"] % block_k == 0,
        "group_size": shape.quant_block,
        "has_zp": bool(shape.zero_points),
        "use_int4_w4a16": shape.quant == "int4_w",
    }


def _operands(shape: MoeShape, stage: int) -> Arguments:
    slots, w1_rows = shape.token * shape.topk, shape.inter_dim * (1 + shape.use_g1u1)
    rows, k = (shape.token, shape.model_dim) if stage == 1 else (slots, shape.inter_dim)
    weights = _meta_weights(shape.layer())
    b, b_scale, b_zero = (
        (weights.w1, weights.w1_scale, weights.w1_zero)
        if stage == 1
        else (weights.w2, weights.w2_scale, weights.w2_zero)
    )
    a_scale = weights.activation_scale
    if a_scale is None and shape.q_dtype_a != shape.dtype:
        a_scale = _meta(torch.float32, rows, k // (shape.quant_block or k))
    scales_a_row = a_scale is not None and a_scale.dim() == 2
    scale_strides = _strides(b_scale, "bse", "bsn", "bsk")
    if b_scale is None or b_scale.dim() < 2 or b_scale.size(1) < 2:
        scale_strides["stride_bsn"] = 0
    # A server multiplies the grouped kernel's input by its routing weight beforehand.
    weighs = stage == 2 - shape.doweight_stage1 and not (stage == 1 and is_grouped(shape))
    is_told_weights = stage == 2 or not is_grouped(shape)
    return {
        "a_ptr": _meta(torch_dtype(shape.q_dtype_a), rows, k),
        "b_ptr": b,
        # Both GEMMs write into one workspace.
        "c_ptr": _meta(torch_dtype(shape.dtype), slots, max(w1_rows, shape.model_dim)),
        "a_scale_ptr": a_scale,
        "b_scale_ptr": b_scale,
        "b_zp_ptr": b_zero,
        "topk_weights_ptr": _meta(torch.float32, slots) if is_told_weights else None,
        "N": b.size(1),
        "K": k,
        "stride_am": k,
        "stride_ak": 1,
        "stride_cm": b.size(1),
        "stride_cn": 1,
        **_strides(b, "be", "bn", "bk"),
        **_strides(a_scale if scales_a_row else None, "asm", "ask"),
        **scale_strides,
        **_strides(b_zero, "bze", "bzn", "bzk"),
        "MUL_ROUTED_WEIGHT": weighs,
        "top_k": shape.topk if stage == 1 else 1,
    }


@lru_cache
def _meta_weights(layer: MoeShape) -> VllmWeights:
    return loaded_weights(layer, MoeProblem(layer, "meta").outline(1)[0])


def _strides(tensor: torch.Tensor | None, *axes: str) -> Arguments:
    """vLLM passes 0 for an axis or a tensor that is absent."""
    strides = () if tensor is None else tensor.stride()
    return {f"stride_{axis}": step for axis, step in zip_longest(axes, strides, fillvalue=0)}


def _assignment(shape: MoeShape, stage: int, block_m: int) -> Arguments:
    """The arguments that assign slots to blocks. `EM` bounds the rows that the grid covers."""
    slots, experts = shape.token * shape.topk, shape.global_experts
    unsorted = shape.token < configs.first_sorted_token(shape)
    rows = shape.token if stage == 1 else slots
    padded = slots + experts * (block_m - 1)
    if slots < experts or rows < block_m:
        padded = min(padded, slots * block_m)
    return {
        "sorted_token_ids_ptr": None if unsorted else _meta(torch.int32, padded),
        "expert_ids_ptr": _meta(torch.int32, 1),
        "num_tokens_post_padded_ptr": _meta(torch.int32, 1),
        "EM": slots * block_m if unsorted else padded,
        "num_valid_tokens": slots,
        "naive_block_assignment": unsorted,
    }


def _meta(dtype: torch.dtype, *size: int) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")
