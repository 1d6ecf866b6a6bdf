"""The key that AITER looks up for a call, and the variables that it depends on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from moetune.kernels import buckets
from moetune.kernels.backends.aiter.locate import require_aiter
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.shapes import (
    FP4,
    FP8,
    FP8_FNUZ,
    LARGEST_SIZE,
    SITUV2,
    SWIGLU,
    MoeShape,
    padded,
)

TABLE_VARIABLE = "AITER_CONFIG_FMOE"
# Calls with fewer tokens than these bounds keep their activations in 16 bits.
FP4_BOUND = "GPTOSS_SWIGLU_MXFP4_BF16_BOUND"
FP8_BOUND = "AITER_BF16_FP8_MOE_BOUND"
DEFAULT_BOUND = 256
SITUV2_SWITCHES = {FP8: "AITER_SITUV2_A8W4", FP4: "AITER_SITUV2_A4W4"}
# Each of these makes AITER tune by itself, ignore rows, or bend its heuristic.
OVERRIDING_VARIABLES = (
    "AITER_ONLINE_TUNE",
    "AITER_BYPASS_TUNE_CONFIG",
    "AITER_KSPLIT",
    "AITER_USE_NT",
)

_ARCH_OF_CU_NUM = {80: "gfx942", 256: "gfx950", 304: "gfx942"}
_MXFP4_K_TILE = 128
_MXFP4_PADDING = 256


def arch_of(cu_num: int) -> str | None:
    """The architecture that AITER assumes for a row with no `gfx`, where it assumes one."""
    return _ARCH_OF_CU_NUM.get(cu_num)


def drops_ep_slot() -> bool | None:
    """Whether the installed AITER looks up one less than an expert-parallel call's top-k.

    None where AITER is not installed. This reads its source, for processes that cannot import
    it. A worker asks the dispatcher itself, and warns if the two disagree.
    """
    try:
        source = (require_aiter() / "fused_moe.py").read_text(encoding="utf-8")
    except BackendUnavailable:
        return None
    return re.search(r"^\s*topk -= .*is_ep", source, re.MULTILINE) is not None


def looked_up(shape: MoeShape, arch: str | None) -> MoeShape:
    """`shape` with the engine's padding, fp8 flavour, gate layout and activation dtype."""
    if shape.format.mxfp4:
        # Engines pad each width that the K tile does not divide: 2880 becomes 3072.
        widths = (shape.model_dim, shape.inter_dim)
        hidden, inter = (_MXFP4_PADDING if width % _MXFP4_K_TILE else 1 for width in widths)
        shape = _with_activations(padded(shape, intermediate=inter, hidden=hidden), arch)
    elif shape.format.microscaled:
        shape = replace(shape, gate_mode="interleave")  # MXFP8 kernels read no other layout.
    return shape.with_fp8_of(arch) if arch and arch.startswith("gfx9") else shape


def variables(shape: MoeShape) -> dict[str, str]:
    """What to set so that `fused_moe` derives this key's `q_dtype_a` in its whole bucket."""
    if not shape.format.mxfp4:
        return {}
    quantised = shape.q_dtype_a != shape.dtype
    if shape.act_type == SITUV2:
        return {SITUV2_SWITCHES[shape.q_dtype_a.replace(FP8_FNUZ, FP8)]: "1"} if quantised else {}
    bound = _bound_variable(shape)
    return {bound: "0" if quantised else str(LARGEST_SIZE)} if bound else {}


def missing_variables(shape: MoeShape) -> dict[str, str]:
    """The `variables` without which no call at all reaches this key."""
    needed = variables(shape)
    if needed.keys() & {FP4_BOUND, FP8_BOUND} and _reaches(shape, DEFAULT_BOUND):
        return {}
    return needed


def needed_variables(shapes: Iterable[MoeShape]) -> tuple[dict[str, str], list[str]]:
    """The settings under which calls reach these keys, and a warning for each conflict."""
    by_variable: dict[str, list[MoeShape]] = defaultdict(list)
    situv2_dtypes = set()
    for shape in shapes:
        for name in variables(shape):
            by_variable[name].append(shape)
        if shape.act_type == SITUV2 and shape.format.mxfp4:
            situv2_dtypes.add(shape.q_dtype_a)
    settings, conflicts = {}, []
    for name, governed in by_variable.items():
        if name in SITUV2_SWITCHES.values():
            settings[name] = "1"
        elif (bound := _bound_for(governed)) is None:
            conflicts.append(
                f"no value of {name} reaches every row: calls with fewer tokens than it look up "
                "16-bit activations, and all others quantised ones"
            )
        elif bound != DEFAULT_BOUND:
            settings[name] = str(bound)
    if len(situv2_dtypes) > 1:
        conflicts.append(
            f"a server reaches SiTU rows of one activation dtype only: fp8 with "
            f"{SITUV2_SWITCHES[FP8]}=1, else fp4 with {SITUV2_SWITCHES[FP4]}=1, else 16 bits"
        )
    return settings, conflicts


def with_gate_mode(shape: MoeShape) -> MoeShape:
    """`shape` with an interleaved gate, if only that leads to its `q_dtype_a`."""
    if not shape.format.mxfp4:
        return shape
    keeps_16_bits = shape.q_dtype_a == shape.dtype and shape.act_type not in (SWIGLU, SITUV2)
    if keeps_16_bits or shape.q_dtype_a in (FP8, FP8_FNUZ):
        return replace(shape, gate_mode="interleave")
    return shape


def _with_activations(shape: MoeShape, arch: str | None) -> MoeShape:
    """`shape` with the activation dtype that AITER picks, where it picks by token count.

    A checkpoint with 16-bit activations says nothing about that choice. Any other dtype that
    some setting reaches stays: it may be the very key that a server has logged.
    """
    shape = with_gate_mode(shape)
    bound_variable = _bound_variable(shape)
    is_open = shape.q_dtype_a == shape.dtype and shape.act_type == SWIGLU
    is_impossible = shape.q_dtype_a == FP4 and shape.gate_mode == "interleave"
    if not bound_variable or not (is_open or is_impossible):
        return shape
    if shape.gate_mode == "interleave" and arch == "gfx942":  # AITER never picks FP8 there.
        return replace(shape, q_dtype_a=shape.dtype)
    setting = os.environ.get(bound_variable, "")
    bound = int(setting) if setting.isdecimal() else DEFAULT_BOUND
    narrow = FP8 if shape.gate_mode == "interleave" else FP4
    if shape.q_dtype_a == shape.dtype and _reaches(shape, bound):
        return shape
    return replace(shape, q_dtype_a=shape.dtype if shape.token < bound else narrow)


def _bound_variable(shape: MoeShape) -> str | None:
    if shape.act_type == SITUV2:
        return None
    if with_gate_mode(shape).gate_mode == "interleave":
        return FP8_BOUND
    return FP4_BOUND if shape.act_type == SWIGLU else None


def _reaches(shape: MoeShape, bound: int) -> bool:
    """Whether a call of this bucket falls on the side of `bound` that the key stands for."""
    bucket = buckets.round_up(shape.token)
    if shape.q_dtype_a == shape.dtype:
        return bucket // 2 + 1 < bound
    return bucket >= bound


def _bound_for(shapes: Sequence[MoeShape]) -> int | None:
    """A bound that reaches all of `shapes`: AITER's own, or else one between their buckets."""
    wide = [buckets.round_up(shape.token) for shape in shapes if shape.q_dtype_a == shape.dtype]
    last_wide = max(wide, default=-1)
    choices = (DEFAULT_BOUND, last_wide + 1, last_wide)
    return next((bound for bound in choices if all(_reaches(s, bound) for s in shapes)), None)
