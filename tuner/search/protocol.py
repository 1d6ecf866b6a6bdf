"""What the search is given, and the lab through which it measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.results import Decision, Outcome
from moetune.kernels.shapes import Shape

DEFAULT_BUDGET = 20


@dataclass(frozen=True)
class ShapeTask:
    """One token count of a layer.

    `spent` holds this sweep's stored trials, which count against the budget; `reused`
    holds earlier sweeps' trials, which do not. Neither is tried again. `requested` are the
    user's own rows, and `hints` the winners of similar shapes, nearest first.
    """

    shape: Shape
    space: Space
    spent: Mapping[Candidate, Outcome] = field(default_factory=dict)
    reused: Mapping[Candidate, Outcome] = field(default_factory=dict)
    requested: tuple[Candidate, ...] = ()
    hints: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class Proposal:
    """A candidate to try. One that times above `give_up_above_us` needs no more timings."""

    shape: Shape
    candidate: Candidate
    compile_keys: tuple[str, ...] = ()
    give_up_above_us: float | None = None


class Lab(Protocol):
    """Measures and records for the search. A cancelled sweep raises out of any method."""

    def compile_ahead(self, proposals: Sequence[Proposal]) -> None:
        """Start compiling, and return at once."""

    def try_out(self, proposals: Sequence[Proposal]) -> list[Outcome]:
        """Check, time and store each as its compile ends. Outcomes are in proposal order."""

    def retime(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[Outcome]:
        """Time tried candidates again, interleaved. Each outcome has the new timings only."""

    def confirm(self, shape: Shape, candidate: Candidate) -> bool:
        """Run the checks that a winner must pass. A failure is stored on its trial."""

    def decide(self, decision: Decision) -> None:
        """Store a winner. A shape that gets none has failed."""

    def out_of_time(self) -> bool:
        """Whether to stop exploring, and decide among what has been tried."""
