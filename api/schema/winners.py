"""Winners and trials as JSON."""

from functools import lru_cache
from statistics import median
from typing import Any

from pydantic import BaseModel, Field
from typing_extensions import Self

from moetune import db
from moetune.api.schema.shapes import CandidateColumns, ShapeView
from moetune.db.gains import Reference, gain_of
from moetune.kernels.backends.engines import serving_engines
from moetune.kernels.results import BaselineKind, TrialStatus

MOST_WINNERS = 10**6
_MAKERS = {"triton": "moetune", "cpu": "moetune", "aiter": "AITER"}


class WinnerView(CandidateColumns, ShapeView):
    origin: db.Origin
    is_default: bool
    us: float | None = Field(description="Null for an imported row that gave no time.")
    gain: float | None = Field(
        description="Over what the server would otherwise run. It is 1 inside the noise."
    )
    gain_over: Reference | None = Field(description="What that is. Null if nothing was timed.")
    before_name: str | None = Field(description="The same in words.", examples=["stock vLLM"])
    before_us: float | None = Field(description="Its time, from the same re-timing.")
    within_noise: bool = Field(description="Chance could explain the gap between the two.")
    default_us: float | None = Field(description="From the same re-timing. Null for an import.")
    baseline: BaselineKind | None = Field(description="What ran before. Null if none was timed.")
    baseline_us: float | None = Field(description="From the same re-timing.")
    is_baseline: bool = Field(description="Nothing beat the baseline, so it stayed.")
    noise: float | None = Field(description="The relative gap that chance could open.")
    peer: str | None = Field(description="The serving engine's own kernels, if they were timed.")
    peer_us: float | None = Field(description="From the same re-timing.")
    failure: str | None = Field(description="Why it no longer serves, if a later check failed.")
    withdrawn: bool = Field(description="This row is, or all of its sweep or import.")
    patched: bool = Field(description="The best for an engine with moetune's patches.")
    sweep: int | None
    import_id: int | None
    label: str | None

    @classmethod
    def of_winner(cls, winner: db.Winner, **given: Any) -> Self:
        gain = gain_of(winner)
        return cls.of(
            winner.shape,
            winner.target,
            winner,
            **winner.candidate.columns(),
            gain=gain and gain.ratio,
            gain_over=gain and gain.over,
            before_name=gain and name_of(gain.over, winner),
            before_us=gain and gain.before_us,
            within_noise=bool(gain and gain.is_within_noise),
            baseline=winner.baseline.kind if winner.baseline else None,
            baseline_us=winner.baseline.us if winner.baseline else None,
            sweep=winner.sweep_id,
            **given,
        )


def name_of(reference: Reference, winner: db.Winner) -> str:
    """What a winner was timed beside, in words that say whose kernels those are."""
    if reference is Reference.TABLE:
        return "the deployed table"
    if reference is Reference.PEER:
        return f"stock {_maker((winner.peer or 'engine').partition(':')[0])}"
    row = "shipped row" if reference is Reference.SHIPPED else "default"
    return f"{_maker(winner.target.backend)}'s {row}"


@lru_cache
def _maker(name: str) -> str:
    """Whose kernels a backend or an engine has."""
    titles = {name: engine.title for name, engine in serving_engines().items()}
    return (_MAKERS | titles).get(name, name)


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
    retimings: int = Field(description="How often the finals timed it again.")
    retimed_us: float | None = Field(description="The median of those timings.")

    @classmethod
    def of_trial(cls, trial: db.Trial) -> Self:
        again = [timing.us for timing in trial.retimings]
        return cls.of(
            trial.shape,
            trial.target,
            trial,
            trial.outcome,
            **trial.candidate.columns(),
            retimings=len(again),
            retimed_us=median(again) if again else None,
        )
