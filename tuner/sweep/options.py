"""What a sweep stores of its request, so that any process can carry on with it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape, shape_of
from moetune.kernels.table import TableRow, parse_row
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS

Rows = Mapping[Shape, tuple[Candidate, ...]]
_ROWS = ("requested", "baseline")


@dataclass(frozen=True)
class Options:
    """A request's options, with its tables reduced to the planned shapes' rows.

    `baseline_cells` are the baseline's rows as written, for an export to keep where a shape
    fails. `left_out` names each row of the sources that the backend lacks. `planned_by` tells
    whether moetune has been upgraded since.
    """

    budget: int | None = DEFAULT_BUDGET
    time_limit_s: float | None = None
    seed: int = 0
    fresh: bool = False
    settings: Settings = field(default_factory=dict)
    requested: Rows = field(default_factory=dict)
    baseline: Rows = field(default_factory=dict)
    baseline_cells: tuple[Mapping[str, str], ...] = ()
    min_gain: float = 0.0
    sampler: str = SAMPLERS[0]
    left_out: tuple[str, ...] = ()
    origin: Mapping[str, Any] = field(default_factory=dict)
    planned_by: str = ""

    @property
    def in_fixed_order(self) -> bool:
        return bool(self.settings.get("deterministic"))

    def baseline_rows(self, shapes: Iterable[Shape]) -> list[TableRow]:
        """The baseline's rows that have these shapes' keys."""
        keys = {tuple(shape.key().items()) for shape in shapes}
        rows = (parse_row(cells, line=0) for cells in self.baseline_cells if keys)
        return [row for row in rows if tuple(row.shape.key().items()) in keys]

    def to_json(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        for name in _ROWS:
            stored[name] = [
                [shape.kind, shape.columns(), [candidate.columns() for candidate in candidates]]
                for shape, candidates in stored[name].items()
            ]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Options":
        """Reads every release's options: one that is missing takes its default."""
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        for name in _ROWS:
            known[name] = {
                shape_of(kind, columns): tuple(map(Candidate.from_columns, candidates))
                for kind, columns, candidates in stored.get(name, ())
            }
        known.update({n: tuple(value) for n, value in known.items() if isinstance(value, list)})
        return cls(**known)
