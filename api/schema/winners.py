"""Winners and trials as JSON."""

from typing import Any

from pydantic import BaseModel, Field
from typing_extensions import Self

from moetune import db
from moetune.api.schema.shapes import CandidateColumns, ShapeView
from moetune.kernels.results import BaselineKind, TrialStatus

MOST_WINNERS = 10**6


class WinnerView(CandidateColumns, ShapeView):
    origin: db.Origin
    is_default: bool
    us: float | None = Field(description="Null for an imported row that gave no time.")
    default_us: float | None = Field(description="From the same re-timing. Null for an import.")
    baseline: BaselineKind | None = Field(description="What ran before. Null if none was timed.")
    baseline_us: float | None = Field(description="From the same re-timing.")
    is_baseline: bool = Field(description="Nothing beat the baseline, so it stayed.")
    noise: float | None = Field(description="The relative gap that chance could open.")
    peer: str | None = Field(description="The serving engine's own kernels, if they were timed.")
    peer_us: float | None = Field(description="From the same re-timing.")
    failure: str | None = Field(description="Why it no longer serves, if a later check failed.")
    patched: bool = Field(description="The best for an engine with moetune's patches.")
    sweep: int | None
    import_id: int | None
    label: str | None

    @classmethod
    def of_winner(cls, winner: db.Winner, **given: Any) -> Self:
        return cls.of(
            winner.shape,
            winner.target,
            winner,
            **winner.candidate.columns(),
            baseline=winner.baseline.kind if winner.baseline else None,
            baseline_us=winner.baseline.us if winner.baseline else None,
            sweep=winner.sweep_id,
            **given,
        )


class WinnerList(BaseModel):
    winners: list[WinnerView]
    more: bool = Field(description="Whether the limit left some out.")


class TrialView(CandidateColumns, ShapeView):
    id: int
    status: TrialStatus
    us: float | None
    error: float | None = Field(description="Relative L2 error against the reference.")
    reason: str
    reused: bool = Field(description="A re-timing of an earlier sweep's trial.")

    @classmethod
    def of_trial(cls, trial: db.Trial) -> Self:
        return cls.of(trial.shape, trial.target, trial, trial.outcome, **trial.candidate.columns())
