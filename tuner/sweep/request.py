"""What a user asks of a sweep: before planning, and as it is stored afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape, shape_of
from moetune.tuner.sources import Sources
from moetune.tuner.sweep.options import SweepOptions

Rows = Mapping[Shape, tuple[Candidate, ...]]
_ROWS = ("requested", "baseline")


@dataclass(frozen=True)
class SweepRequest:
    """A sweep's options, parsed sources and tables. `auto` passes over the backends in `skip`.

    A `baseline_label` stands in place of a `baseline` table.
    """

    sources: Sources
    options: SweepOptions
    tries: Sequence[TunedTable] = ()
    baseline: TunedTable | None = None
    skip: Sequence[str] = ()
    baseline_label: str | None = None

    def runner_settings(self, backend: Dialect) -> Settings:
        in_fixed_order = backend.can_be_deterministic and self.options.deterministic is not False
        flags = {"patched": self.options.patched, "deterministic": in_fixed_order}
        return {name: True for name, asked in flags.items() if asked}


@dataclass(frozen=True)
class StoredRequest:
    """What the database keeps of a request, so that any process can resume the sweep.

    The tables are reduced to the planned shapes' rows. `baseline_cells` are the baseline's rows
    as written, which an export keeps where a shape fails. `left_out` names each row of the
    sources that the backend lacks. `origin` is the provenance that `show` and `report` print.
    `planned_by` is the digest of the moetune that planned it. `has_baseline` holds even for a
    baseline with no row for these shapes.
    """

    options: SweepOptions
    settings: Settings = field(default_factory=dict)
    requested: Rows = field(default_factory=dict)
    baseline: Rows = field(default_factory=dict)
    baseline_cells: Sequence[Mapping[str, str]] = field(default_factory=list)
    left_out: Sequence[str] = field(default_factory=list)
    origin: Mapping[str, Any] = field(default_factory=dict)
    planned_by: str = ""
    has_baseline: bool = False

    @property
    def in_fixed_order(self) -> bool:
        return bool(self.settings.get("deterministic"))

    def to_json(self) -> dict[str, Any]:
        """One flat object, with the options beside the other fields."""
        stored = dict(vars(self))
        stored.update(stored.pop("options").model_dump(include=set(SweepOptions.model_fields)))
        stored["time_limit_s"] = stored.pop("time_limit")
        for name in _ROWS:
            stored[name] = [
                [shape.kind, shape.columns(), [candidate.columns() for candidate in candidates]]
                for shape, candidates in stored[name].items()
            ]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "StoredRequest":
        """Read what any release stored. A missing option or field takes its default."""
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        options = {name: stored[name] for name in SweepOptions.model_fields if name in stored}
        options["time_limit"] = stored.get("time_limit_s")
        # They were validated when the sweep was planned, perhaps with other backends installed.
        known["options"] = SweepOptions.model_construct(**options)
        for name in _ROWS:
            known[name] = {
                shape_of(kind, columns): tuple(map(Candidate.from_columns, candidates))
                for kind, columns, candidates in stored.get(name, ())
            }
        return cls(**known)
