"""A sweep's report: Markdown for a pull request, and the same figures as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field

from moetune import db
from moetune.api.schema.benches import BenchView
from moetune.api.schema.shapes import View
from moetune.api.schema.sweeps import SweepView
from moetune.api.schema.winners import WinnerView, name_of
from moetune.api.service import bench_report, sweep_views
from moetune.api.service.markdown import code, table, text
from moetune.db.gains import (
    Gain,
    Reference,
    counts_in_mean,
    gain_of,
    gain_over_baseline,
    gain_over_peer,
    mean_gain,
)
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import counted
from moetune.tuner.formats import export_warnings
from moetune.tuner.results.grouping import grouped

_STEP_HEADER = ("Model", "Batch (tokens)", "MoE layers", "Before (ms)", "After (ms)", "Saved (ms)")
_NOISE = (
    "A row's times were taken in turns. Chance can open a gap as wide as the noise, so a gap "
    "inside it counts as no gain.\n"
)


class ReportRow(WinnerView):
    """A winner, beside what the server would otherwise run."""

    before: dict[str, Any] | None = Field(description="That config's kernels and settings.")


class Step(BaseModel):
    """One forward pass of a batch through all of a model's MoE layers, on one rank."""

    model: str
    token: int
    layers: int
    before_ms: float
    after_ms: float
    saved_ms: float


class Report(View):
    id: int
    status: db.SweepStatus
    label: str | None
    command: str
    source: list[str]
    options: dict[str, Any]
    backend: str
    device: str
    device_name: str
    software: str
    gain: float | None = Field(
        description="The geometric mean of the rows' gains, but for gates'."
    )
    gain_over: str | None = Field(description="What the gains are over, in words.")
    bench: BenchView | None = Field(description="The sweep's latest, on the real server.")
    rows: list[ReportRow]
    steps: list[Step]
    warnings: list[str]
    markdown: str


def report(database: db.Database, sweep_id: int) -> Report:
    sweep = sweep_views.whole_sweep_view(database, sweep_id)
    winners = sweep_views.sweep_winners(database, sweep_id)
    rows = [_row(winner) for winner in winners]
    steps, gaps = _steps(sweep, rows)
    failed = (part for part in sweep.progress if part.state is db.ShapeState.FAILED)
    warnings = [
        *export_warnings.of_sweep(database, sweep_id),
        *sweep.warnings,
        *sweep.left_out,
        *filter(None, [sweep.noise_warning]),
        *(f"{part.shape} has no winner: {part.reason}" for part in failed),
        *(
            f"the winner for {w.shape} has since failed its check: {w.failure}"
            for w in winners
            if w.failure
        ),
        *export_warnings.lost_to_peers(winners),
    ]
    if any(winner.patched for winner in winners):
        warnings.append("these winners need a patched engine")
    found = Report(
        **sweep.model_dump(include=Report.model_fields.keys() - {"gain", "warnings"}),
        software=sweep.progress[0].software,
        gain=mean_gain(_counted_gains(winners)),
        rows=rows,
        steps=steps,
        warnings=list(dict.fromkeys(warnings + gaps)),
        markdown="",
    )
    found.markdown = "\n".join(_markdown(found, sweep, winners))
    return found


def _counted_gains(winners: Iterable[db.Winner]) -> list[Gain]:
    return [gain for each in winners if counts_in_mean(each.shape) and (gain := gain_of(each))]


def _row(winner: db.Winner) -> ReportRow:
    before = _before(winner)
    return ReportRow.of_winner(winner, before=before.columns() if before else None)


def _before(winner: db.Winner) -> Candidate | None:
    gain = gain_of(winner)
    if gain and gain.over is Reference.PEER and winner.peer:
        return Candidate(winner.peer)
    return winner.baseline.candidate if winner.baseline else None


def _steps(sweep: SweepView, rows: Sequence[ReportRow]) -> tuple[list[Step], list[str]]:
    """A step for each token count at which all of a model's layers were timed, and warnings."""
    by_shape = {row.shape: row for row in rows if row.gain}
    timed = {at: by_shape.get(part.shape) for at, part in enumerate(sweep.progress)}
    steps, gaps = [], []
    for model, kinds in grouped(sweep.models, lambda kind: kind.model).items():
        counts = [kind.layers or 0 for kind in kinds]
        if not all(counts):
            gaps.append(f"the config of {model} does not say how many MoE layers it has")
            continue
        times = [_slowest(timed.get(at) for at in kind.shapes) for kind in kinds]
        for token in sorted(set.intersection(*map(set, times))):
            before, after = (
                sum(count * own[token][side] for count, own in zip(counts, times, strict=True))
                / 1e3
                for side in (0, 1)
            )
            figures = {"before_ms": before, "after_ms": after, "saved_ms": before - after}
            steps.append(Step(model=model, token=token, layers=sum(counts), **figures))
    return steps, gaps


def _slowest(rows: Iterable[ReportRow | None]) -> dict[int, tuple[float, float]]:
    """Each token count's times before and after. Where ranks differ, all wait for the slowest."""
    times: dict[int, tuple[float, float]] = {}
    for row in filter(None, rows):
        before, after = times.get(row.token, (0.0, 0.0))
        us = row.before_us if row.within_noise else row.us
        times[row.token] = max(before, row.before_us or 0), max(after, us or 0)
    return times


def _markdown(found: Report, sweep: SweepView, winners: Sequence[db.Winner]) -> Iterator[str]:
    yield f"## moetune sweep {found.id}{text(f': {found.label}') if found.label else ''}\n"
    if found.bench:
        yield from bench_report.markdown(found.bench, level=3)
        yield "### The layer alone\n"
    yield " ".join(_summary(found, sweep, winners)) + "\n"
    if found.warnings:
        yield "".join(f"- **Warning:** {text(warning)}\n" for warning in found.warnings)
    if found.steps:
        yield "### Time in MoE layers, per step\n"
        yield from table(_STEP_HEADER, map(_step_cells, found.steps), numbers=range(1, 6))
        yield "Each is an estimate: one layer's time on one rank, times the layers.\n"
    yield "### Kernels\n"
    header = ("Shape", "Before (µs)", "After (µs)", "Gain", "Noise", "Before", "After")
    yield from table(header, map(_cells, found.rows, winners), numbers=range(1, 5))
    yield _NOISE
    yield "### Setup\n"
    for part in {(p.backend, p.software): p for p in sweep.progress}.values():
        card = f"{part.device_name} ({part.device}, {part.cu_num} CUs)"
        yield f"- Backend {code(part.backend)} on {text(card)}, with {code(part.software)}"
    yield f"- Started {sweep.created_at:%Y-%m-%d %H:%M} UTC; {counted(sweep.trials, 'trial')}"
    yield f"- Command: {code(found.command) if found.command else 'not recorded'}\n"


def _summary(found: Report, sweep: SweepView, winners: Sequence[db.Winner]) -> Iterator[str]:
    """The gain over what the server would otherwise run, then over what else was timed."""
    if found.gain:
        shapes = counted(len(_counted_gains(winners)), "shape")
        gain = _times(found.gain).capitalize()
        yield f"**{gain}** over {text(found.gain_over)}, as the geometric mean of {shapes}."
    others = (
        (name_of(gain.over, winner), gain)
        for winner in winners
        for gain in (gain_over_peer(winner), gain_over_baseline(winner))
        if gain and gain != gain_of(winner)
    )
    for name, own in grouped(others, lambda pair: pair[0]).items():
        mean = mean_gain(gain for _, gain in own)
        yield f"Over {text(name)}: {_times(mean)} on {counted(len(own), 'shape')}."
    changed = sum(not _stays(winner) for winner in winners)
    verb = "gets" if 1 in (changed, sweep.shapes) else "get"
    yield f"{changed} of {counted(sweep.shapes, 'shape')} {verb} a new config."


def _times(gain: float | None) -> str:
    return "-" if gain is None else "no gain" if gain == 1 else f"{gain:.2f}x"


def _step_cells(step: Step) -> tuple[object, ...]:
    times = (f"{ms:.3f}" for ms in (step.before_ms, step.after_ms, step.saved_ms))
    return text(step.model), step.token, step.layers, *times


def _stays(winner: db.Winner) -> bool:
    """Whether the server would run the same config without this sweep."""
    before = _before(winner)
    return winner.candidate == before if before else winner.is_default


def _cells(row: ReportRow, winner: db.Winner) -> tuple[str, ...]:
    before, name = _before(winner), text(row.before_name or "-")
    is_peer = row.gain_over is Reference.PEER
    return (
        text(winner.shape),
        *(f"{us:.1f}" if us else "-" for us in (row.before_us, row.us)),
        _times(row.gain),
        "-" if row.noise is None else f"{row.noise:.1%}",
        f"{code(winner.peer if is_peer else before)} ({name})" if before else name,
        "unchanged" if before and _stays(winner) else code(winner.candidate),
    )
