"""The interface of an engine's rules, and the steps that several engines share."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import ClassVar, NamedTuple

from moetune.kernels.backends.aiter import keys
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, FP8, MoeShape

# In place of a checkpoint's method: the server quantises 16-bit weights as it loads them.
ONLINE = "online"


@dataclass(frozen=True)
class Checkpoint:
    """What a model's config says beyond a layer's shape. For a listed shape, nothing is known.

    `method` is the toolkit's `quant_method`. `reorders` is GPTQ's activation ordering.
    """

    method: str = ""
    model_type: str = ""
    has_clamp: bool = False
    reorders: bool = False


class Layer(NamedTuple):
    """One rank's call, and its surroundings. `note` takes what the user must know of its key."""

    shape: MoeShape
    checkpoint: Checkpoint
    arch: str | None
    note: Callable[[str], None]


Rule = Callable[[Layer], MoeShape]


class Engine(ABC):
    name: ClassVar[str]  # for `--engine`, and the engine's Python package
    title: ClassVar[str]
    log_signs: ClassVar[re.Pattern[bytes]]  # what only this engine writes in a log
    # Whether its ranks may hold unequal numbers of experts, and whether EP may be below TP.
    spreads_remainder: ClassVar[bool]
    splits_both_ways: ClassVar[bool]
    redundancy_needs_ep: ClassVar[bool] = False
    # The backends whose files it cannot read, and why.
    refusals: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def rule(self, backend: str) -> Rule | None:
        """What turns a layer into the key that this engine has `backend` look up, if known.

        A rule raises InputError for a layer that the engine does not load.
        """

    @abstractmethod
    def usual_backend(self, arch: str | None) -> str:
        """The backend whose keys to print where the user names none."""

    def usual_tokens(self, backend: str) -> tuple[int, ...] | None:
        """The token counts to tune, where they are not the backend's usual ones."""
        return None

    def is_installed(self) -> bool:
        found = find_spec(self.name)
        return found is not None and found.origin is not None


def padded(shape: MoeShape, *, intermediate: int = 1, hidden: int = 1) -> MoeShape:
    """`shape` with its widths rounded up to multiples of these."""
    more_hidden, more_intermediate = -shape.model_dim % hidden, -shape.inter_dim % intermediate
    return replace(
        shape,
        model_dim=shape.model_dim + more_hidden,
        inter_dim=shape.inter_dim + more_intermediate,
        hidden_pad=shape.hidden_pad + more_hidden,
        intermediate_pad=shape.intermediate_pad + more_intermediate,
    )


def require_whole_blocks(shape: MoeShape, why: str) -> MoeShape:
    for name in ("model_dim", "inter_dim"):
        if (width := getattr(shape, name)) % (shape.quant_block or 1):
            reason = f"{width} is no multiple of the quant block, {shape.quant_block}; {why}"
            raise InputError(reason, name)
    return shape


def interleaved(layer: Layer, shape: MoeShape, *, always_fp8: bool = False) -> MoeShape:
    """An MXFP4 call to AITER with interleaved gates: large ones get FP8 activations on gfx950."""
    is_large = always_fp8 or shape.token >= _bound(keys.FP8_BOUND)
    has_fp8 = is_large and layer.arch != "gfx942"
    return replace(shape, gate_mode="interleave", q_dtype_a=FP8 if has_fp8 else shape.dtype)


def separated(shape: MoeShape) -> MoeShape:
    """An MXFP4 call to AITER with separate gates: all but small SwiGLU calls get FP4."""
    has_fp4 = shape.activation != "swiglu" or shape.token >= _bound(keys.FP4_BOUND)
    return replace(shape, gate_mode="separated", q_dtype_a=FP4 if has_fp4 else shape.dtype)


def with_ep_topk(layer: Layer, shape: MoeShape, dummy_slots: int) -> MoeShape:
    """Under expert parallelism, AITER's key has the ids' width, or in some versions one less."""
    if shape.ep == 1:
        return shape
    drops = _drops_ep_slot()
    if drops is None:
        layer.note(
            "AITER is not installed here, so top-k under expert parallelism is as AITER v0.1.20 "
            "looks it up. Some versions ask for one more; a sweep asks the installed one"
        )
    topk = shape.routes + dummy_slots - (drops is not False)
    if topk < 1:
        layer.note("this AITER looks top-1 under expert parallelism up as 0, and finds no row")
        return shape
    return replace(shape, topk=topk, extra_routes=shape.routes - topk)


@cache
def _drops_ep_slot() -> bool | None:
    return keys.drops_ep_slot()


def _bound(variable: str) -> int:
    setting = os.environ.get(variable, "")
    return int(setting) if setting.isdecimal() else keys.DEFAULT_BOUND
