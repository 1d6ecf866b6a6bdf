"""How to turn a source into shapes: parallelism, token counts, quantisation and engine."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from moetune.kernels.engines import ENGINE_NAMES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape, quant_columns, require_choice
from moetune.tuner.sources.limits import MAX_SHAPES

# Takes a line for the user: what was read from where, or what was changed and why.
Notice = Callable[[str], None]
Tokens = tuple[int, ...] | Literal["all"] | None


@dataclass(frozen=True)
class ShapeOptions:
    """The options, where None leaves one to the source or the engine. `ep` divides `tp`."""

    tp: int | None = None
    ep: int | None = None
    tokens: Tokens = None
    quant: str | None = None
    fuse_shared: bool | None = None
    with_router: bool = False
    engine: str | None = None
    redundant_experts: int | None = None
    swiglu_limit: float | None = None

    def __post_init__(self) -> None:
        counts = self.tokens if isinstance(self.tokens, tuple) else ()
        sizes = [("tp", self.tp, 1), ("ep", self.ep, 1), *(("tokens", n, 1) for n in counts)]
        for name, value, least in [*sizes, ("redundant_experts", self.redundant_experts, 0)]:
            if value is not None and not (type(value) is int and least <= value <= LARGEST_SIZE):
                reason = (
                    f"must be a whole number from {least} to {LARGEST_SIZE}, not {value!r:.40}"
                )
                raise InputError(reason, name)
        if self.tp and self.ep and self.tp % self.ep:
            raise InputError(
                f"{self.ep} does not divide tp {self.tp}, which counts all ranks", "ep"
            )
        if self.quant is not None:
            quant_columns(self.quant)
        if self.engine is not None:
            require_choice("engine", self.engine, ENGINE_NAMES)
        if self.swiglu_limit is not None:
            MoeShape(1, 1, 1, 1, 1, swiglu_limit=self.swiglu_limit)  # This checks the value.

    def clamped(self, shape: MoeShape) -> MoeShape:
        """A gated SiLU layer with `swiglu_limit`, which never replaces a limit that it states."""
        limit = self.swiglu_limit
        if limit is None or shape.activation != "silu" or not shape.use_g1u1:
            return shape
        if shape.swiglu_limit not in (0, limit):
            reason = f"{limit:g} contradicts the source, whose limit is {shape.swiglu_limit:g}"
            raise InputError(reason, "swiglu_limit")
        return replace(shape, swiglu_limit=limit)


def silent(_: str) -> None:
    """The notice for a trial whose remarks are not for the user."""


def once_each(notice: Notice) -> Notice:
    """`notice`, but silent on what it has said before."""
    return cache(notice)


def parse_tokens(given: object) -> Tokens:
    """Token counts from `1,16,128`, `all`, a number or a list of numbers."""
    if given is None:
        return None
    if isinstance(given, str) and given.strip().lower() == "all":
        return "all"
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    items = given if isinstance(given, list | tuple) else [given]
    if not 1 <= len(items) <= MAX_SHAPES:
        raise InputError(f"must be `all`, or from 1 to {MAX_SHAPES:,} token counts", "tokens")
    for item in items:
        if re.fullmatch(r"0[0-9]+", str(item)):
            reason = f"{item!r:.40} starts with 0; write 1024 and the like with no thousands mark"
            raise InputError(reason, "tokens")
        if not re.fullmatch(r"[1-9][0-9]{0,9}", str(item)):
            reason = f"must be `all` or positive whole numbers such as 1,16,128, not {item!r:.40}"
            raise InputError(reason, "tokens")
    return tuple(dict.fromkeys(int(str(item)) for item in items))
