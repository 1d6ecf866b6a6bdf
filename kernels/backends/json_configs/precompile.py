"""Compiles an engine's kernel for a config with neither a GPU nor the imported engine.

Importing an engine costs as much as ten compiles, in each process of the pool. So the kernel is
taken from the installed source alone, and its arguments are worked out here. Triton keys its
disk cache by both: if a release launches otherwise, the measuring process finds no entry and
compiles for itself, which costs time and changes no result.
"""

import ast
from collections.abc import Hashable, Iterable
from functools import cache
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.errors import MoetuneError
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.shapes import BF16, MoeShape

Arguments = dict[str, Any]

LARGEST_INT32 = 2**31 - 1


@cache
def installed_kernel(module: str, name: str) -> Any:
    """A Triton function of an installed module. Raises MoetuneError if there is none."""
    package = module.partition(".")[0]
    spec = find_spec(package)
    kernel = spec and spec.origin and load_kernels(Path(spec.origin).parents[1], module).get(name)
    if not kernel:
        raise MoetuneError(f"this {package} has no {name} in {module}")
    return kernel


def load_kernels(root: Path, module: str) -> dict[str, Any]:
    """Loads only a module's Triton functions, and those that they import. Line numbers stay."""
    path = root / f"{module.replace('.', '/')}.py"
    if not path.is_file():
        return {}
    tree = ast.parse(path.read_bytes())
    functions = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        and [ast.unparse(decorator) for decorator in node.decorator_list] == ["triton.jit"]
    ]
    used = {node.id for each in functions for node in ast.walk(each) if isinstance(node, ast.Name)}
    namespace = {"__name__": module, "triton": triton, "tl": tl}
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and (names := used & {n.name for n in node.names}):
            theirs = load_kernels(root, node.module or "")
            namespace.update({name: theirs[name] for name in names & theirs.keys()})
    exec(compile(ast.Module([*functions], []), path, "exec"), namespace)
    return namespace


def compile_launches(kernel: Any, launches: Iterable[Arguments], arch: str) -> list[Any]:
    """The kernel, compiled for each launch. Raises MoetuneError if it takes other arguments."""
    required = {parameter.name for parameter in kernel.params if not parameter.has_default}
    taken = {*kernel.arg_names, *configs.LAUNCH_OPTIONS, "launch_pdl"}
    with compile_only(arch) as compiled:
        for launch in launches:
            if unknown := sorted(required - launch.keys()):
                raise MoetuneError(f"the installed kernel also takes {', '.join(unknown)}")
            kernel[(1,)](**{key: launch[key] for key in launch.keys() & taken})
    return compiled


def as_triton_sees(value: Hashable, arch: str) -> Hashable:
    """What Triton specialises a kernel on, of one argument."""
    if isinstance(value, torch.Tensor):  # AMD has faster loads for small buffers.
        is_small = value.untyped_storage().size() <= LARGEST_INT32
        return value.dtype, arch.startswith("gfx") and is_small
    if type(value) is int:
        return value == 1, value % configs.ALIGNMENT == 0, value <= LARGEST_INT32
    return value


def gemm_arguments(shape: MoeShape, stage: int, weights: LoadedWeights, block: int) -> Arguments:
    """The arguments that both engines pass alike. `block` values of a row of A share a scale."""
    slots = shape.token * shape.topk
    rows, k = (shape.token, shape.model_dim) if stage == 1 else (slots, shape.inter_dim)
    b, b_scale, b_zero = (
        (weights.w1, weights.w1_scale, weights.w1_zero)
        if stage == 1
        else (weights.w2, weights.w2_scale, weights.w2_zero)
    )
    a_scale = weights.activation_scale
    if a_scale is None and shape.q_dtype_a != shape.dtype:
        a_scale = meta(torch.float32, rows, k // (block or k))
    scales_a_row = a_scale is not None and a_scale.dim() == 2
    return {
        "a_ptr": meta(torch_dtype(shape.q_dtype_a), rows, k),
        "b_ptr": b,
        "c_ptr": meta(torch_dtype(shape.dtype), slots, b.size(1)),
        "a_scale_ptr": a_scale,
        "b_scale_ptr": b_scale,
        "b_zp_ptr": b_zero,
        "topk_weights_ptr": meta(torch.float32, slots),
        "expert_ids_ptr": meta(torch.int32, 1),
        "num_tokens_post_padded_ptr": meta(torch.int32, 1),
        "N": b.size(1),
        "K": k,
        "num_valid_tokens": slots,
        "stride_am": k,
        "stride_ak": 1,
        "stride_cm": b.size(1),
        "stride_cn": 1,
        **strides(b, "be", "bn", "bk"),
        **strides(a_scale if scales_a_row else None, "asm", "ask"),
        **strides(b_scale, "bse", "bsn", "bsk"),
        **strides(b_zero, "bze", "bzn", "bzk"),
        "MUL_ROUTED_WEIGHT": stage == 2 - shape.doweight_stage1,
        "top_k": shape.topk if stage == 1 else 1,
        "compute_type": tl.bfloat16 if shape.dtype == BF16 else tl.float16,
        "use_fp8_w8a8": shape.format.fp8,
        "use_int8_w8a8": shape.quant == "int8_token",
        "use_int8_w8a16": shape.quant == "int8_w",
        "use_int4_w4a16": shape.quant == "int4_w",
        "per_channel_quant": shape.format.scaling == "row",
        "group_size": shape.quant_block,
        "has_zp": bool(shape.zero_points),
    }


def swaps_operands(shape: MoeShape, config: configs.Config, arch: str) -> bool:
    """Whether a short FP8 tile is transposed, to reach Hopper's warp-group instruction."""
    is_short = config["BLOCK_SIZE_M"] < configs.WARP_GROUP_ROWS <= config["BLOCK_SIZE_N"]
    return shape.format.fp8 and arch == "sm_90" and is_short


def descriptor(tensor: torch.Tensor, *tile: int) -> Any:
    """The argument by which a kernel reads tiles of a tensor with TMA."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # not in older Tritons

    return TensorDescriptor.from_tensor(tensor, list(tile))


def strides(tensor: torch.Tensor | None, *axes: str) -> Arguments:
    """The engines pass 0 for an axis or a tensor that is absent."""
    steps = () if tensor is None else tensor.stride()
    return {f"stride_{axis}": step for axis, step in zip_longest(axes, steps, fillvalue=0)}


def meta(dtype: torch.dtype, *size: int) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")
