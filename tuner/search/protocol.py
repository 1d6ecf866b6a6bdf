"""The values that go into a search and come out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.results import BaselineKind, Outcome
from moetune.kernels.shapes import Shape

DEFAULT_BUDGET = 20
SAMPLERS = ("gp", "tpe", "random")


@dataclass(frozen=True)
class ShapeTask:
    """One token count of a layer, with all that is known of it before the search.

    `spent` trials count against the budget, and `reused` ones do not; neither is tried again.
    `table_row` is the row of a `--baseline` table, and `active` are the stored winners, in
    order of precedence. `requested` candidates are always tried. `hints` are the winners of
    similar shapes, nearest first.

    Where the user has said what is deployed, `baseline_holds`: the baseline then stays unless it
    is beaten, and the stored winners are only challengers.
    """

    shape: Shape
    space: Space
    spent: Mapping[Candidate, Outcome] = field(default_factory=dict)
    reused: Mapping[Candidate, Outcome] = field(default_factory=dict)
    requested: tuple[Candidate, ...] = ()
    hints: tuple[Candidate, ...] = ()
    table_row: Candidate | None = None
    active: tuple[Candidate, ...] = ()
    baseline_holds: bool = False

    @property
    def baselines(self) -> dict[BaselineKind, Candidate]:
        """What would run without this sweep. The first that the engine can launch does."""
        rows = (self.table_row, self.space.shipped, self.space.default)
        known = zip(BaselineKind, rows, strict=True)
        return {kind: candidate for kind, candidate in known if candidate is not None}

    @property
    def incumbents(self) -> list[Candidate]:
        """The candidates that are raced whatever the budget. Of two that tie, the earlier wins."""
        return list(dict.fromkeys([*self.active, *self.baselines.values(), *self.requested]))


@dataclass(frozen=True)
class Proposal:
    """A candidate to try. One that times above `give_up_above_us` needs no more timings.

    `waves_left` counts the waves of compiles that its layer has yet to wait for, its own too.
    """

    shape: Shape
    candidate: Candidate
    compile_keys: tuple[str, ...] = ()
    give_up_above_us: float | None = None
    waves_left: int = 0
