"""Results as JSON. The command line prints the same values that HTTP answers with."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from moetune import db
from moetune.kernels.candidates import ParamValue
from moetune.kernels.results import BaselineKind, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.tuner.results.active import successors

if TYPE_CHECKING:
    from moetune.tuner.sweep import Plan


class View(BaseModel):
    """Its fields can be read as attributes, or by name as in the JSON."""

    def __getitem__(self, name: str) -> Any:
        return dict(self)[name]


class ShapeView(View):
    """A shape's columns, on the device that it is tuned for. Its kind adds the other columns."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    kind: str = Field(examples=["moe", "router"])
    token: int = Field(examples=[16])
    model_dim: int = Field(examples=[7168])
    expert: int = Field(examples=[257])
    topk: int = Field(examples=[9])
    quant: str | None = Field(description="The quantisation that the columns spell.")
    backend: str = Field(examples=["triton"])
    device: str = Field(description="The architecture.", examples=["sm_90"])
    cu_num: int = Field(examples=[132])
    device_name: str = Field(description="Empty for an import.")
    software: str = Field(description="What compiled the kernels. Empty for an import.")


class CandidateView(ShapeView):
    kernelName1: str
    kernelName2: str
    block_m: int
    ksplit: int
    use_non_temporal_load: bool
    params: dict[str, ParamValue]


class WinnerView(CandidateView):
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


class SweepWinner(WinnerView):
    served_by: int | None = Field(description="The sweep whose winner serves this key now.")


class TrialView(CandidateView):
    id: int
    status: TrialStatus
    us: float | None
    error: float | None = Field(description="Relative L2 error against the reference.")
    reason: str
    reused: bool = Field(description="A re-timing of an earlier sweep's trial.")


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
    gain: float | None = Field(description="Geometric mean over the baseline, on a stock engine.")
    labels: list[str] = Field(description="The labels that serve it now.")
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


def as_json(view: BaseModel) -> dict[str, Any]:
    return view.model_dump(mode="json", exclude_unset=True)


def shape_fields(shape: Shape, target: db.Target) -> dict[str, Any]:
    return {
        "kind": shape.kind,
        **shape.columns(),
        "quant": getattr(shape, "quant", None),
        "backend": target.backend,
        "device": target.device.arch,
        "cu_num": target.device.cu_num,
        "device_name": target.device.name,
        "software": target.device.software,
    }


def winner_view(winner: db.Winner) -> WinnerView:
    return WinnerView(
        **shape_fields(winner.shape, winner.target),
        **winner.candidate.columns(),
        origin=winner.origin,
        is_default=winner.is_default,
        us=winner.us,
        default_us=winner.default_us,
        baseline=winner.baseline.kind if winner.baseline else None,
        baseline_us=winner.baseline.us if winner.baseline else None,
        is_baseline=winner.is_baseline,
        noise=winner.noise,
        peer=winner.peer,
        peer_us=winner.peer_us,
        failure=winner.failure,
        patched=winner.patched,
        sweep=winner.sweep_id,
        import_id=winner.import_id,
        label=winner.label,
    )


def trial_view(trial: db.Trial) -> TrialView:
    return TrialView(
        **shape_fields(trial.shape, trial.target),
        **trial.candidate.columns(),
        id=trial.id,
        status=trial.outcome.status,
        us=trial.outcome.us,
        error=trial.outcome.error,
        reason=trial.outcome.reason,
        reused=trial.reused,
    )


def sweep_views(database: db.Database, sweeps: Sequence[db.Sweep]) -> list[SweepView]:
    """As a list has them."""
    ids = [sweep.id for sweep in sweeps]
    overviews = database.sweeps.overviews(min(ids, default=0), max(ids, default=0))
    labels = database.history.labels()
    views = []
    for sweep in sweeps:
        target, gain = overviews[sweep.id]
        views.append(
            SweepView(
                **vars(sweep),
                backend=target.backend,
                device=target.device.arch,
                device_name=target.device.name,
                gain=gain,
                labels=[label for label, served in labels.items() if sweep.id in served],
            )
        )
    return views


def add_progress(database: db.Database, view: SweepView, *, shapes: bool = True) -> None:
    view.share_done = share_done(view, database.sweeps.options(view.id).get("budget"))
    if shapes:
        view.progress = [_progress_view(part) for part in database.sweeps.progress(view.id)]


def whole_sweep_view(database: db.Database, sweep_id: int) -> SweepView:
    (view,) = sweep_views(database, [database.sweeps.get(sweep_id)])
    add_progress(database, view)
    options = database.sweeps.options(sweep_id)
    try:
        provenance = Provenance.model_validate(options.get("origin", {}))
    except ValidationError:  # A program that builds its own requests may store anything there.
        provenance = Provenance()
    for name, value in provenance:
        setattr(view, name, value)
    view.left_out = options.get("left_out", [])
    winners = sweep_winners(database, sweep_id)
    view.winners = [
        SweepWinner(**dict(winner_view(winner)), served_by=serving.sweep_id if serving else None)
        for winner, serving in zip(winners, successors(database, winners), strict=True)
    ]
    return view


def share_done(sweep: db.Sweep | SweepView, budget: int | None) -> float:
    """A layer's shapes end at about the same time, so until then its trials tell more."""
    ended = sweep.done_shapes + sweep.failed_shapes
    return round(min(max(ended, sweep.trials / budget if budget else 0) / sweep.shapes, 1), 4)


def plan_view(plan: "Plan") -> PlanView:
    shapes = [ShapeView(**shape_fields(shape, target)) for shape, target in plan.targets.items()]
    return PlanView(
        backend=plan.backend,
        devices=list(plan.devices),
        shapes=shapes,
        warnings=list(plan.warnings),
    )


def sweep_winners(database: db.Database, sweep_id: int) -> list[db.Winner]:
    """A sweep's winners, patched if it was: MoE shapes first, by layer and then token count."""

    def place(winner: db.Winner) -> tuple[Any, ...]:
        token, *layer = winner.shape.columns().values()
        return (winner.shape.kind, layer, token)

    return sorted(database.winners.find(db.Selection(sweep_id=sweep_id), patched=True), key=place)


def _progress_view(part: db.ShapeProgress) -> ProgressView:
    return ProgressView(
        **shape_fields(part.shape, part.target),
        state=part.state,
        trials=part.trials,
        failed_trials=part.failed_trials,
        reused_trials=part.reused_trials,
        reason=part.reason,
    )
