"""Whether a candidate may be used for a table key, according to its latest check there.

A failure on one target bars the candidate on that target, and in any import for the same
backend and kind of device. The bar is lifted once a sweep has made it a winner again.
The checks of a withdrawn sweep do not count.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, and_, case, func, or_, select

from moetune.db.schema import decisions, shapes, targets, verdicts
from moetune.db.values import WITHDRAWN_SWEEPS

# Stored keys are spelt from these names, so a change here needs a migration.
_KEY_COLUMNS = (
    "token model_dim inter_dim expert topk act_type dtype "
    "q_dtype_a q_dtype_w q_type use_g1u1 doweight_stage1 grounded"
)
_KEY = func.json_extract(shapes.c.fields, *(f"$.{name}" for name in _KEY_COLUMNS.split()))

_checked_on = targets.alias("checked_on")
_IMPORTED_FOR_IT = and_(
    decisions.c.import_id.is_not(None),
    targets.c.arch.in_([_checked_on.c.arch, ""]),
    *(_checked_on.c[name] == targets.c[name] for name in ("backend", "cu_num")),
)

_LATEST = (
    select(verdicts.c.failure)
    .select_from(verdicts.join(_checked_on))
    .where(verdicts.c.candidate_id == decisions.c.candidate_id, verdicts.c.key == _KEY)
    .where(or_(verdicts.c.target_id == decisions.c.target_id, _IMPORTED_FOR_IT))
    .where(verdicts.c.sweep_id.not_in(WITHDRAWN_SWEEPS))
    .order_by(verdicts.c.id.desc())
    .limit(1)
    .correlate(decisions, shapes, targets)
    .scalar_subquery()
)
_any = verdicts.alias("any_verdict")
_EVER_FAILED = select(_any.c.candidate_id).where(_any.c.failure.is_not(None))

# A column for any query of decisions with their shapes and targets: why one is barred.
# Spelling a key is slow, so among imported rows it is done only for candidates that ever failed.
FAILURE = case(
    (decisions.c.import_id.is_(None), _LATEST),
    (decisions.c.candidate_id.in_(_EVER_FAILED), _LATEST),
)


def add(connection: Connection, ids: Mapping[str, Any], failure: str | None) -> None:
    """Record a check. `ids` has `sweep_id`, `target_id`, `shape_id` and `candidate_id`."""
    key = select(_KEY).where(shapes.c.id == ids["shape_id"]).scalar_subquery()
    row = {name: ids[name] for name in ("sweep_id", "target_id", "candidate_id")}
    connection.execute(verdicts.insert().values(key=key, failure=failure, **row))
