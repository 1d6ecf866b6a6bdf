"""Completes a table row's key into the full shape on which to run it."""

from collections.abc import Callable
from dataclasses import replace

from moetune.db import Database, Selection
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.sources import Sources

ASSUMED_HIDDEN_SIZE = 4096
MOST_ASSUMED_TOPK = 8


def workload(
    key: Shape,
    backend: Dialect,
    database: Database | None,
    model: Sources | None,
    notice: Callable[[str], None],
) -> Shape:
    """A row's shape, completed from a `model`, or else from the sweep that last tuned it."""
    found: Shape | None
    if isinstance(key, MoeShape) and backend.columns_not_in_file_name and model:
        found = model.layer_behind(key, backend, notice)
    else:
        found = _last_tuned(key, backend, database) if database else None
    if found:
        return found.with_token(key.token)
    if not (isinstance(key, MoeShape) and backend.columns_not_in_file_name):
        return key
    topk = min(max(key.expert // 4, 1), MOST_ASSUMED_TOPK)
    notice(
        f"warning: assuming a hidden size of {ASSUMED_HIDDEN_SIZE} at top-{topk}, since the "
        "file does not say. For times that hold, give --model"
    )
    return replace(key, model_dim=ASSUMED_HIDDEN_SIZE, topk=topk)


def _last_tuned(key: Shape, backend: Dialect, database: Database) -> Shape | None:
    columns = key.key()
    if unstated := backend.columns_not_in_file_name:  # Its file serves every token count.
        columns = {n: size for n, size in key.sizes().items() if n not in ("token", *unstated)}
    winners = database.winners.find(Selection(backend.name, kind=key.kind, columns=columns))
    tuned = (winner.shape for winner in winners if winner.sweep_id)
    if unstated:
        tuned = (shape for shape in tuned if backend.table_key(shape.layer()) == key.layer())
    return next(tuned, None)
