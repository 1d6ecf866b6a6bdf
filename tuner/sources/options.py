"""How to turn a source into shapes: parallelism, token counts and quantisation."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE, quant_columns
from moetune.tuner.sources.limits import MAX_SHAPES

# Takes a line for the user: what was read from where, or what was changed and why.
Notice = Callable[[str], None]
Tokens = tuple[int, ...] | Literal["all"] | None


@dataclass(frozen=True)
class ShapeOptions:
    """None leaves a setting to the source. `tp` counts all ranks, so `ep` must divide it."""

    tp: int | None = None
    ep: int | None = None
    tokens: Tokens = None
    quant: str | None = None
    fuse_shared: bool = False
    with_router: bool = False

    def __post_init__(self) -> None:
        counts = self.tokens if isinstance(self.tokens, tuple) else ()
        for name, value in [("tp", self.tp), ("ep", self.ep), *(("tokens", n) for n in counts)]:
            if value is not None and (type(value) is not int or not 1 <= value <= LARGEST_SIZE):
                reason = f"must be a whole number from 1 to {LARGEST_SIZE}, not {value!r:.40}"
                raise InputError(reason, name)
        if self.tp and self.ep and self.tp % self.ep:
            raise InputError(
                f"{self.ep} does not divide tp {self.tp}, which counts all ranks", "ep"
            )
        if self.quant is not None:
            quant_columns(self.quant)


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
        if not re.fullmatch(r"0*[1-9][0-9]{0,9}", str(item)):
            reason = f"must be `all` or positive whole numbers such as 1,16,128, not {item!r:.40}"
            raise InputError(reason, "tokens")
    return tuple(dict.fromkeys(int(str(item).lstrip("0")) for item in items))
