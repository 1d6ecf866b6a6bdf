"""From a sweep's options, as either door receives them, to a plan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from moetune.kernels import backends
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.tuner import sweep
from moetune.tuner.pools import Pool
from moetune.tuner.request import SweepRequest
from moetune.tuner.sources import Notice

# Given the backend, since a model's token counts default to that backend's own.
ShapesFor = Callable[[Dialect | None], Sequence[Shape]]


def parse_budget(budget: int | str) -> int | None:
    """Trials per shape, or None for `all`."""
    text = str(budget).strip().lower()
    if text == "all":
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise InputError(f"must be a whole number above 0, or all, not {text[:40]!r}", "budget")
    return int(text)


def rows_to_try(
    tables: Iterable[TunedTable], notice: Notice
) -> tuple[tuple[Shape, Candidate], ...]:
    """The candidates that tables' rows ask for. A damaged row is passed over, with a warning."""
    tries: list[tuple[Shape, Candidate]] = []
    for table in tables:
        rows, faults = table.tuned_rows()
        earlier = len(tries)
        for row in rows:
            try:
                if candidate := backends.dialect_of(row).candidate_of(row):
                    tries.append((row.shape, candidate))
            except InputError as error:
                faults.append(error.at(source=table.source, line=row.line))
        if len(tries) == earlier:
            raise faults[0] if faults else InputError("has no rows to try", source=table.source)
        for fault in faults:
            notice(f"warning: not tried: {fault}")
    return tuple(tries)


def plan_sweep(
    request: SweepRequest,
    shapes_for: ShapesFor,
    pool: Pool,
    notice: Notice,
    skip: Sequence[str] = (),
) -> sweep.Plan:
    """Fill in the request's shapes and plan it. Raises InputError, and queues nothing."""
    if request.settings.get("patched"):
        if request.backend not in ("auto", "aiter"):
            raise InputError(f"is for the aiter backend, not {request.backend}", "patched")
        request = replace(request, backend="aiter")
    dialect = None if request.backend == "auto" else backends.dialect(request.backend)
    request = replace(request, shapes=tuple(shapes_for(dialect)))
    return sweep.plan(request, pool, notice, skip=skip, shapes_for=None if dialect else shapes_for)
