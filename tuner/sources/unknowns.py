"""The facts about a call that AITER's log lines leave out, and what is done without them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.sources.options import Notice, ShapeOptions

# The column of a shape list that names a row's unknown facts.
COLUMN = "unknown"


class Unknown(NamedTuple):
    """`setting` keeps a backend to the kernels that are right whatever the fact is."""

    setting: str
    applies_to: Callable[[MoeShape], bool]
    question: str


def _may_be_clamped(shape: MoeShape) -> bool:
    # AITER logs the clamps of FP8 layers.
    return shape.activation == "silu" and not (shape.act.limit or shape.format.fp8)


# Each has the name of the option that gives it.
UNKNOWNS = {
    "ep": Unknown(
        "may_be_masked",
        lambda shape: shape.ep == 1,
        "whether the server splits its experts over ranks, so ep 1 is timed; give --ep",
    ),
    "swiglu_limit": Unknown(
        "may_be_clamped",
        _may_be_clamped,
        "whether the model clamps SiLU (swiglu_limit), as DeepSeek-V4 does; "
        "give --swiglu-limit, with 0 for no clamp",
    ),
}


def parse(cell: str) -> tuple[str, ...]:
    names = tuple(cell.lower().replace(",", " ").split())
    if not set(names) <= UNKNOWNS.keys():
        raise InputError(f"{cell!r:.60} is not some of {', '.join(UNKNOWNS)}", COLUMN)
    return names


def of_shape(shape: Shape, names: Iterable[str]) -> tuple[str, ...]:
    """Those of the facts that would matter to this shape."""
    if not isinstance(shape, MoeShape):
        return ()
    return tuple(name for name in names if UNKNOWNS[name].applies_to(shape))


def left_open(
    shape: Shape, names: Iterable[str], options: ShapeOptions, source: str, notice: Notice
) -> tuple[str, ...]:
    """Those of a shape's facts that no option gives. Warns of each."""
    still = tuple(name for name in of_shape(shape, names) if getattr(options, name) is None)
    for name in still:
        notice(
            f"warning: {source}: does not show {UNKNOWNS[name].question}, "
            "or name the model beside the log"
        )
    return still
