"""How vLLM and SGLang call AITER, as far as that changes which row is fastest."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from moetune.kernels.backends.aiter.rows import DISPATCH_POLICIES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import SILU, SWIGLU, MoeShape

# Each engine's variable for the sorter's dispatch policy, and its default.
_POLICIES = {
    "vllm": ("VLLM_ROCM_AITER_MOE_DISPATCH_POLICY", 0),
    "sglang": ("SGLANG_AITER_MOE_SORTING_DISPATCH_POLICY", 2),
}
POLICY_VARIABLES = tuple(variable for variable, _ in _POLICIES.values())
OPUS_FP8_VARIABLE = "AITER_OPUS_STAGE2_FP8"
_GPT_OSS_WIDTHS = (2880, 3072)
_SGLANG_TABLES = "srt/utils/aiter_tuned_configs/fmoe"
# SGLang's own kernel for small batches: by format and width, the most tokens and the top-ks.
_SMALL_M_HIDDEN = 4096
_SMALL_M = {
    ("mxfp4", 256): (40, (10, 11)),
    ("mxfp4", 512): (16, (8, 9)),
    ("fp8_block", 256): (20, (10, 11)),
    ("fp8_block", 128): (48, (10, 11)),
}


def sorting_policy(engine: str | None) -> int:
    """The `moe_sorting_dispatch_policy` that the engine passes."""
    variable, default = _POLICIES.get(engine or "", ("", 0))
    setting = os.environ.get(variable, "").strip() or str(default)
    if setting not in map(str, DISPATCH_POLICIES):
        raise InputError(f"must be 0, 1 or 2, not {setting[:40]!r}", variable)
    return int(setting)


def has_biases(shape: MoeShape) -> bool:
    """Whether the layer is gpt-oss's: SwiGLU on MXFP4, in its width or in any padded one."""
    is_its_width = shape.model_dim in _GPT_OSS_WIDTHS or shape.hidden_pad > 0
    return shape.act_type == SWIGLU and shape.format.mxfp4 and is_its_width


def own_tables(engine: str | None) -> list[Path]:
    """The rows that SGLang adds to AITER's, until the user names a table."""
    found = find_spec("sglang") if engine != "vllm" else None
    if found is None or found.origin is None:
        return []
    return sorted((Path(found.origin).parent / _SGLANG_TABLES).glob("*.csv"))


def untimed_paths(engine: str | None, shape: MoeShape, arch: str) -> Iterator[str]:
    """Warns of each of SGLang's own kernels that takes the place of one that a sweep times."""
    if engine != "sglang" or arch != "gfx950":
        return
    yield (
        "on gfx950 SGLang sorts small batches with its own kernel, which is not timed here, so "
        "`moetune bench` should confirm a decode winner that does its own sorting"
    )
    quant = "mxfp4" if shape.format.mxfp4 else shape.quant or ""
    most_tokens, topks = _SMALL_M.get((quant, shape.inter_dim), (0, ()))
    is_plain = shape.act_type == SILU and shape.ep == 1 and not shape.doweight_stage1
    if is_plain and shape.model_dim == _SMALL_M_HIDDEN and shape.routes in topks:
        yield (
            f"SGLang may run this layer without AITER at up to {most_tokens} tokens, and then "
            "reads no row, unless SGLANG_ROCM_SMALLM_MOE=0"
        )
    may_be_kimi = (shape.activation, shape.quant) == ("situv2", "mxfp4_a8")
    if may_be_kimi and OPUS_FP8_VARIABLE not in os.environ:
        yield (
            f"SGLang serves Kimi K3.1 with {OPUS_FP8_VARIABLE}=0, which changes opus's stage 2; "
            "for that model, sweep with it set"
        )
