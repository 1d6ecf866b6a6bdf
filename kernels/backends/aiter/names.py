"""Parses AITER's kernel names into family, stage, tile and options. It does not list them."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import FP4, FP8, FP8_FNUZ, INT4, PER_1X32, SITUV2, SWIGLU, MoeShape

# The `_tag` of rows that stood in for FlyDSL rows where `flydsl` was missing.
FALLBACK_TAG = "flydsl_fallback"
# The CK-tile launcher takes no name, but AITER fails on an empty cell.
CKTILE_LABELS = ("cktile_moe_stage1", "cktile_moe_stage2")


class Family(str, Enum):
    """The kernels that share a code generator, a name grammar and a launcher."""

    CK = "ck"
    CKTILE = "cktile"
    ASM = "asm"
    ASM_ONE_STAGE = "asm_1stage"
    FLYDSL = "flydsl"
    FLYDSL_V2 = "flydsl_v2"
    MXMOE = "mxmoe"
    OPUS = "opus"
    WHOLE_LAYER = "whole_layer"


# FlyDSL compiles each of these kernels by itself, for one layer's sizes.
FLYDSL_FAMILIES = (Family.FLYDSL, Family.FLYDSL_V2, Family.MXMOE, Family.WHOLE_LAYER)


@dataclass(frozen=True)
class KernelName:
    """A parsed name. `tile` is M, N and K, as far as it gives them; `words` are its options."""

    family: Family
    stage: int | None
    tile: tuple[int, ...] = ()
    words: tuple[str, ...] = ()

    @property
    def block_m(self) -> int | None:
        """The block_m that the kernel expects tokens to be sorted by, if its name tells."""
        if "flat" in self.words or not self.tile:
            return None
        return self.number("sbm") or self.tile[0]

    def number(self, prefix: str, default: int = 0) -> int:
        """The number of a word such as `kb4`."""
        numbers = (word.removeprefix(prefix) for word in self.words if word.startswith(prefix))
        return next((int(number) for number in numbers if number.isdecimal()), default)


_TILE = r"(?P<tile>\d{1,5}x\d{1,5}(?:x\d{1,5})?)"
_WORDS = r"(?P<words>(?:_[^\W_]{1,64})*)"
_GRAMMAR = {
    Family.CK: rf"moe_ck2stages_gemm(?P<stage>[12])_\d+x{_TILE}{_WORDS}",
    Family.ASM: rf"_ZN5aiter\d+fmoe_stage(?P<stage>1)_\w*?_{_TILE}{_WORDS}E",
    # Some are not mangled, and some spell their tile with letters.
    Family.ASM_ONE_STAGE: (
        rf"(?:_ZN5aiter\d+)?fmoe(?P<lead>_\w*?_g1u[01]\w*?)(?:_{_TILE}{_WORDS})?E?"
    ),
    Family.FLYDSL_V2: rf"flydsl_moe(?P<stage>2)_layout_\w*?_t{_TILE}{_WORDS}",
    Family.FLYDSL: rf"flydsl_moe(?P<stage>[12])_\w*?_t{_TILE}{_WORDS}",
    Family.MXMOE: rf"flydsl_mxmoe_g(?P<stage>[12])_a[48]w4_{_TILE}{_WORDS}",
    Family.OPUS: rf"opus_moe(?P<stage>[12])_\w*?_t{_TILE}{_WORDS}",
    Family.CKTILE: r"cktile_\w+|\w+_cktile",
    Family.WHOLE_LAYER: r"impl__\w+?__\S+",
}
_LONGEST_NAME = 512


@lru_cache(maxsize=8192)
def parse(name: str) -> KernelName | None:
    """The name's parts, or None if it is not AITER's: a blank, `Null`, or one of moetune's."""
    if len(name) > _LONGEST_NAME:
        return None
    for family, pattern in _GRAMMAR.items():
        if match := re.fullmatch(pattern, name, re.ASCII):
            parts = match.groupdict()
            words = parts.get("lead", "") + (parts.get("words") or "")
            return KernelName(
                family,
                int(parts["stage"]) if "stage" in parts else None,
                tuple(map(int, parts["tile"].split("x"))) if parts.get("tile") else (),
                tuple(words.split("_")[1:]),
            )
    return None


def family_of(name: str) -> Family | None:
    parsed = parse(name)
    return parsed.family if parsed else None


def overridden(shape: MoeShape, candidate: Candidate, *, run_1stage: bool) -> str | None:
    """What AITER v0.1.20 and later launch in place of a row that they find, if anything."""
    pair = (candidate.kernel_name1, candidate.kernel_name2)
    runs_as_named = any(name.startswith("flydsl_") for name in pair) or pair[0].startswith("opus_")
    if run_1stage or runs_as_named or shape.q_type != PER_1X32:
        return None
    if shape.q_dtype_w == INT4:
        return "AITER launches its fixed int4 FlyDSL pair instead"
    names_cktile = all(family_of(name) in (Family.CKTILE, None) for name in pair)
    interleaved_swiglu = shape.act_type == SWIGLU and shape.q_dtype_a != FP4
    if interleaved_swiglu and shape.q_dtype_w == FP4:
        return None if names_cktile else "AITER launches CK-tile instead"
    if shape.use_g1u1 and not shape.doweight_stage1:
        if shape.act_type in (SWIGLU, SITUV2):
            return "AITER launches its FlyDSL heuristic instead"
        if shape.q_dtype_a in (FP4, FP8, FP8_FNUZ):
            return "AITER launches its FlyDSL heuristic instead, unless AITER_FLYDSL_FORCE=0"
    if candidate.ksplit > 1 and shape.q_dtype_w == FP4 and not names_cktile:
        return "a ksplit above 1 makes AITER launch CK-tile instead"
    return None
