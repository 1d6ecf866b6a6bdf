"""Sweeps and their plans as JSON."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from moetune import db
from moetune.api.schema.benches import BenchView
from moetune.api.schema.shapes import CandidateColumns, ShapeView, View
from moetune.api.schema.winners import WinnerView


class SweepWinner(WinnerView):
    served_by: int | None = Field(description="The sweep that serves this key with no label.")
    labels: list[str] = Field(description="The labels that serve this row now.")
    baseline_config: CandidateColumns | None = Field(description="The baseline's own settings.")


class ProgressView(ShapeView):
    state: db.ShapeState
    trials: int
    failed_trials: int
    reused_trials: int
    reason: str = Field(description="Why a failed shape has no winner.")


class ModelLayers(BaseModel):
    """One kind of MoE layer in a model."""

    model: str
    layers: int | None = Field(
        description="How many the model has. Null if its config does not say."
    )
    shapes: list[int] = Field(description="The places of its shapes in `progress`.")


class Provenance(BaseModel):
    """How a sweep was asked for. A sweep from the first release has no record of it."""

    command: str = Field(default="", description="The command that asks for the same.")
    source: list[str] = Field(default=[], description="The sources' names.")
    options: dict[str, Any] = Field(default={}, description="Those that were not left as default.")
    notices: list[str] = Field(default=[], description="What planning said on stderr.")
    models: list[ModelLayers] = []


class SweepView(Provenance, View):
    """A sweep. In a list, it lacks its winners and how it was asked for."""

    id: int
    status: db.SweepStatus
    trials: int = Field(description="The number stored.")
    failed_shapes: int
    label: str | None
    message: str = Field(description="Why the sweep failed, or what it is waiting for.")
    created_at: datetime
    ended_at: datetime | None
    failed_trials: int
    shapes: int
    done_shapes: int
    seconds: dict[str, float] = Field(description="Time by activity, summed over workers.")
    reused_trials: int = Field(description="Earlier sweeps' trials that this one re-timed.")
    warnings: list[str] = Field(description="What limits the results, such as the time limit.")
    backend: str = Field(description="That of its MoE shapes, if it has any.")
    device: str = Field(description="The architecture.")
    device_name: str
    gain: float | None = Field(
        description="The geometric mean of its winners' gains, on an unpatched engine."
    )
    gain_over: str | None = Field(
        default=None,
        description="What those are over. Comes with `winners`.",
        examples=["stock vLLM"],
    )
    noise_warning: str | None = Field(
        default=None, description="Set if its timings scattered widely. Comes with `winners`."
    )
    labels: list[str] = Field(description="The labels that serve any of its rows now.")
    bench_verdict: str | None = Field(default=None, description="That of its latest bench.")
    bench: BenchView | None = Field(default=None, description="Its latest. Comes with `winners`.")
    withdrawn: bool
    bundle: str | None = Field(description="The bundle that it came in, if any.")
    left_out: list[str] = Field(
        default=[], description="The sources' rows that the backend lacks."
    )
    share_done: float = Field(0.0, description="An estimate from 0 to 1. Comes with `progress`.")
    progress: list[ProgressView] = []
    winners: list[SweepWinner] = []


class PlanView(View):
    """What a sweep would measure, and where."""

    backend: str
    devices: list[str]
    shapes: list[ShapeView]
    warnings: list[str]


class DryRunView(PlanView):
    """A server's answer to a dry run: the plan, and what planning would say on stderr."""

    notices: list[str]
