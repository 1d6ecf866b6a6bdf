"""The steps that engines share as they turn a layer into the key of a tuned row.

An engine pads widths, picks block sizes and activation types, and may add a slot to top-k.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from moetune.kernels.backends.aiter import keys
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, FP8, GATE, MoeShape, RouterShape, q_types_by_block

# The `Checkpoint.method` of a 16-bit model that the server quantises as it loads it.
ONLINE = "online"
USE_ANOTHER_SPLIT = "use a smaller --tp, or split by --ep"
# In a larger batch, the launches that a fused gate saves are a small part of a layer's time.
MOST_GATED_TOKENS = 32
_drops_ep_slot = cache(keys.drops_ep_slot)


@dataclass(frozen=True)
class Checkpoint:
    """What a model's config says beyond a layer's shape. For a listed shape, nothing is known.

    `method` is the toolkit's `quant_method`. `names` are the model's types and classes, in lower
    case and without punctuation. `reorders` is GPTQ's activation ordering. With `shared_differs`,
    the shared experts are stored in another format than the routed ones.
    """

    method: str = ""
    names: tuple[str, ...] = ()
    reorders: bool = False
    shared_differs: bool = False

    def is_of(self, *families: str) -> bool:
        """Whether one of the model's names starts with one of these."""
        return any(name.startswith(families) for name in self.names)


class Layer(NamedTuple):
    """One rank's layer, as a rule gets it. `note` shows the user a remark on the key."""

    shape: MoeShape
    checkpoint: Checkpoint
    arch: str | None
    note: Callable[[str], None]

    @property
    def is_on_amd(self) -> bool:
        return (self.arch or "").startswith("gfx")

    @property
    def is_on_gpu(self) -> bool:
        return (self.arch or "").startswith(("sm_", "gfx"))


Rule = Callable[[Layer], MoeShape]


def gate_of(key: MoeShape) -> RouterShape | None:
    """The key of the gate before a plug-in's layer, if our kernels can run it for this call."""
    if key.token > MOST_GATED_TOKENS or key.hidden_pad or key.shared_experts:
        return None
    try:
        return RouterShape(key.token, key.model_dim, key.global_experts, key.topk, key.dtype, GATE)
    except InputError:  # The router kernels lack this number of experts, or this top-k.
        return None


def require_whole_blocks(shape: MoeShape, why: str) -> MoeShape:
    for name in ("model_dim", "inter_dim"):
        if (width := getattr(shape, name)) % (shape.quant_block or 1):
            reason = f"{width} is no multiple of the quant block, {shape.quant_block}; {why}"
            raise InputError(reason, name)
    return shape


def with_halved_groups(shape: MoeShape) -> MoeShape:
    """The layer after `MoeWNA16Method` has halved its group until that divides the shard."""
    group = math.gcd(shape.quant_block, shape.inter_dim, shape.model_dim)
    return replace(shape, q_type=q_types_by_block(str(shape.quant)).get(group, shape.q_type))


def is_set(variable: str, *, default: bool = False) -> bool:
    """Whether one of the server's switches is on. moetune is run with the server's variables."""
    setting = os.environ.get(variable, "").strip().lower()
    return setting in ("1", "true", "yes", "y") if setting else default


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
    """Sets AITER's top-k under expert parallelism: the ids' width, in some versions less one."""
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


def _bound(variable: str) -> int:
    setting = os.environ.get(variable, "")
    return int(setting) if setting.isdecimal() else keys.DEFAULT_BOUND
