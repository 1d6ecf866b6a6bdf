"""Where AITER keeps the row of a layer that clamps its activation by `swiglu_limit`.

The limit is no column. FP8 layers under SiLU have a table of their own, in which a row's `_tag`
gives its limit. Any other clamped layer shares the ordinary row with the plain layer of its key.
AITER ignores the tag there, and moetune writes it so that the row is checked with its clamp.
"""

from moetune.kernels.backends.aiter import names
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import PER_1X128, PER_TENSOR, PER_TOKEN, SILU, MoeShape, Shape
from moetune.kernels.table import LIMIT_TAG

VARIABLE = "AITER_CONFIG_FMOE_SWIGLU_LIMIT"
FILE_NAME = "tuned_swiglu_limit_fmoe.csv"
Q_TYPES = (PER_1X128, PER_TOKEN, PER_TENSOR)
NEEDS_UNSPLIT_CK = "only CK's kernels without split-K can clamp FP8"


def tag(shape: Shape) -> str:
    """The `_tag` of the shape's row, as AITER spells it. A plain layer's is empty."""
    limit = getattr(shape, "swiglu_limit", 0)
    return f"{LIMIT_TAG}{limit:g}" if limit else ""


def has_own_table(shape: Shape) -> bool:
    """Whether AITER looks the shape up in its table for clamped SiLU."""
    if not isinstance(shape, MoeShape):
        return False
    return bool(shape.swiglu_limit) and shape.act_type == SILU and shape.q_type in Q_TYPES


def is_unsplit_ck(candidate: Candidate) -> bool:
    """Whether AITER would run this row for a shape that `has_own_table`.

    It discards any other that it finds in the ordinary table, and raises for one in its own.
    """
    name = candidate.kernel_name1
    splits = candidate.ksplit > 1 or "Splitk" in name
    is_one_stage = dict(candidate.params).get("run_1stage")
    return names.family_of(name) is names.Family.CK and not splits and not is_one_stage


def is_refused(shape: Shape, candidate: Candidate) -> bool:
    """Whether AITER would raise on reading this candidate's row for the shape."""
    return has_own_table(shape) and not is_unsplit_ck(candidate)
