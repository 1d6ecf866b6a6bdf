"""Each sweep's target and mean gain for a list of sweeps, computed in SQL."""

from math import exp
from typing import NamedTuple

from sqlalchemy import func, select

from moetune.db import values
from moetune.db.records import Target
from moetune.db.schema import decisions, sweep_shapes, targets
from moetune.db.storage import Storage

# Decisions from the first schema have no baseline, only the default's time.
_BEFORE_US = func.coalesce(func.json_extract(decisions.c.baseline, "$.us"), decisions.c.default_us)
_GAINS = (
    select(decisions.c.sweep_id, func.avg(func.ln(_BEFORE_US / decisions.c.us)))
    .where(~decisions.c.patched, decisions.c.us > 0, _BEFORE_US > 0)
    .group_by(decisions.c.sweep_id)
)


class Overview(NamedTuple):
    """`target` is that of the first shape. `gain` is the geometric mean on the stock engine."""

    target: Target
    gain: float | None


def overviews(storage: Storage, oldest: int, newest: int) -> dict[int, Overview]:
    """The overview of each sweep whose id lies in a range."""
    own = sweep_shapes.c.sweep_id
    firsts = select(func.min(sweep_shapes.c.id)).where(own.between(oldest, newest)).group_by(own)
    placed = select(own, *values.TARGET_COLUMNS).join(targets)
    with storage.reading() as connection:
        gains = connection.execute(_GAINS.where(decisions.c.sweep_id.between(oldest, newest)))
        means = {sweep_id: exp(mean) for sweep_id, mean in gains}
        rows = connection.execute(placed.where(sweep_shapes.c.id.in_(firsts.correlate(None))))
        return {r.sweep_id: Overview(values.read_target(r), means.get(r.sweep_id)) for r in rows}
