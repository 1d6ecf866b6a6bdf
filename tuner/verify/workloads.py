"""Completes a table row's key into the full shape on which to run it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.sources import Sources

ASSUMED_HIDDEN_SIZE = 4096
MOST_ASSUMED_TOPK = 8


def workload(
    key: Shape,
    backend: Dialect,
    tuned: Iterable[Shape],
    model: Sources | None,
    notice: Callable[[str], None],
) -> Shape:
    """A row's shape, completed from a `model`, or else from the newest `tuned` shape."""
    found: Shape | None
    if isinstance(key, MoeShape) and backend.columns_not_in_file_name and model:
        found = model.layer_behind(key, backend, notice)
    else:
        found = _last_tuned(key, backend, tuned)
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


def _last_tuned(key: Shape, backend: Dialect, tuned: Iterable[Shape]) -> Shape | None:
    """The first of the `tuned` shapes that a row with this key would serve."""
    if backend.columns_not_in_file_name:  # Its file serves every token count.
        return next((s for s in tuned if backend.table_key(s.layer()) == key.layer()), None)
    columns, variant = key.key(), backend.row_variant(key)
    for shape in tuned:
        if shape.token == key.token and shape.key() == columns:
            # A row that names no variant serves only the variants with no table of their own.
            own = backend.row_variant(shape if variant else backend.table_key(shape))
            if own == variant:
                return shape
    return None
