"""Builds the JSON views of sweeps and plans."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

from pydantic import ValidationError

from moetune import db
from moetune.api.schema.benches import BenchView
from moetune.api.schema.shapes import ShapeView
from moetune.api.schema.sweeps import PlanView, ProgressView, Provenance, SweepView, SweepWinner
from moetune.db.gains import counts_in_mean
from moetune.kernels.shapes import counted
from moetune.tuner.results.active import successors
from moetune.tuner.sweep import Plan

WIDE_NOISE = 0.1


def sweep_views(database: db.Database, sweeps: Sequence[db.Sweep]) -> list[SweepView]:
    """The sweeps as a list shows them: without progress, winners or provenance."""
    ids = [sweep.id for sweep in sweeps]
    span = min(ids, default=0), max(ids, default=0)
    overviews, labels = database.sweeps.overviews(*span), database.labels.serving(*span)
    verdicts = database.benches.latest_verdicts()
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
                labels=labels.get(sweep.id, []),
                bench_verdict=verdicts.get(sweep.id),
            )
        )
    return views


def add_progress(
    database: db.Database, views: Sequence[SweepView], *, shapes: bool = True
) -> None:
    budgets = database.sweeps.budgets(view.id for view in views)
    for view in views:
        view.share_done = share_done(view, budgets[view.id])
    if shapes:
        parts = database.sweeps.progress_of(budgets)
        for view in views:
            view.progress = [ProgressView.of(p.shape, p.target, p) for p in parts[view.id]]


def whole_sweep_view(database: db.Database, sweep_id: int) -> SweepView:
    (view,) = sweep_views(database, [database.sweeps.get(sweep_id)])
    add_progress(database, [view])
    options = database.sweeps.options(sweep_id)
    try:
        provenance = Provenance.model_validate(options.get("origin", {}))
    except ValidationError:  # A sweep from a bundle may hold anything there.
        provenance = Provenance()
    for name, value in provenance:
        setattr(view, name, value)
    view.left_out = options.get("left_out", [])
    view.bench = next(map(BenchView.of, database.benches.of_sweep(sweep_id)), None)
    winners, labels = sweep_winners(database, sweep_id), database.labels.serving_rows(sweep_id)
    view.winners = [
        SweepWinner.of_winner(
            winner,
            served_by=serving.sweep_id if serving else None,
            labels=labels.get(winner.id, []),
            baseline_config=winner.baseline and winner.baseline.candidate.columns(),
        )
        for winner, serving in zip(winners, successors(database, winners), strict=True)
    ]
    in_mean = compress(view.winners, (counts_in_mean(winner.shape) for winner in winners))
    names = Counter(winner.before_name for winner in in_mean if winner.before_name)
    view.gain_over = " or ".join(name for name, _ in names.most_common()) or None
    view.noise_warning = _noise_warning(winners)
    return view


def _noise_warning(winners: Sequence[db.Winner]) -> str | None:
    noises = [winner.noise for winner in winners if winner.noise and winner.noise > WIDE_NOISE]
    if not noises:
        return None
    return (
        f"the timings of {counted(len(noises), 'shape')} had a noise of up to {max(noises):.0%}, "
        "which can hide a gain or a loss. Sweep again on an idle machine"
    )


def share_done(sweep: db.Sweep | SweepView, budget: int | None) -> float:
    """Progress from 0 to 1. Trials count too, since a layer's shapes all end together."""
    ended = sweep.done_shapes + sweep.failed_shapes
    return round(min(max(ended, sweep.trials / budget if budget else 0) / sweep.shapes, 1), 4)


def plan_view(plan: Plan) -> PlanView:
    shapes = [ShapeView.of(shape, target) for shape, target in plan.targets.items()]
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
