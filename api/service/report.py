"""A sweep's report: Markdown for a pull request, and the same figures as JSON."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from pydantic import BaseModel, Field

from moetune import db
from moetune.api.schema.shapes import View
from moetune.api.schema.sweeps import SweepView
from moetune.api.schema.winners import WinnerView
from moetune.api.service import sweep_views
from moetune.kernels.results import BaselineKind
from moetune.kernels.shapes import counted
from moetune.tuner.formats import export_warnings
from moetune.tuner.results.grouping import grouped

_MARKUP = re.compile(r"([\\`*_\[\]<>|&#@~$!])")
_STEP_HEADER = ("Model", "Batch (tokens)", "MoE layers", "Before (ms)", "After (ms)", "Saved (ms)")
_BASELINES = {
    BaselineKind.TABLE: "the given table's row",
    BaselineKind.SHIPPED: "the engine's shipped row",
    BaselineKind.DEFAULT: "the engine's default",
}


class ReportRow(WinnerView):
    """A winner, beside what ran before."""

    before: dict[str, Any] | None = Field(description="The baseline's kernels and settings.")
    before_us: float | None
    gain: float | None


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
    gain: float | None = Field(description="The geometric mean of the rows' gains.")
    rows: list[ReportRow]
    steps: list[Step]
    warnings: list[str]
    markdown: str


def report(database: db.Database, sweep_id: int) -> Report:
    sweep = sweep_views.whole_sweep_view(database, sweep_id)
    winners = sweep_views.sweep_winners(database, sweep_id)
    rows = [_row(winner) for winner in winners]
    gains = [row.gain for row in rows if row.gain]
    steps, gaps = _steps(sweep, rows)
    failed = (part for part in sweep.progress if part.state is db.ShapeState.FAILED)
    warnings = [
        *export_warnings.of_sweep(database, sweep_id),
        *sweep.warnings,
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
        gain=geometric_mean(gains) if gains else None,
        rows=rows,
        steps=steps,
        warnings=list(dict.fromkeys(warnings + gaps)),
        markdown="",
    )
    found.markdown = "\n".join(_markdown(found, sweep, winners))
    return found


def _row(winner: db.Winner) -> ReportRow:
    # The first release stored no baseline, only the default's time.
    before_us = winner.baseline.us if winner.baseline else winner.default_us
    return ReportRow.of_winner(
        winner,
        before=winner.baseline.candidate.columns() if winner.baseline else None,
        before_us=before_us,
        gain=before_us / winner.us if before_us and winner.us else None,
    )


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
        times[row.token] = max(before, row.before_us or 0), max(after, row.us or 0)
    return times


def _markdown(found: Report, sweep: SweepView, winners: Sequence[db.Winner]) -> Iterator[str]:
    yield f"## moetune sweep {found.id}{_text(f': {found.label}') if found.label else ''}\n"
    changed = sum(not _stays(winner) for winner in winners)
    verb = "gets" if 1 in (changed, sweep.shapes) else "get"
    mean = f" The geometric mean gain is **{found.gain:.2f}x**." if found.gain else ""
    yield f"{changed} of {counted(sweep.shapes, 'shape')} {verb} a new config.{mean}\n"
    if found.warnings:
        yield "".join(f"- **Warning:** {_text(warning)}\n" for warning in found.warnings)
    if found.steps:
        yield "### Time in MoE layers, per step\n"
        yield from _table(_STEP_HEADER, map(_step_cells, found.steps), numbers=range(1, 6))
        yield "Each is one layer's time on one rank, times the layers. No whole model was run.\n"
    yield "### Kernels\n"
    header = ("Shape", "Before (µs)", "After (µs)", "Gain", "Noise", "Before", "After")
    yield from _table(header, map(_cells, found.rows, winners), numbers=range(1, 5))
    yield "A row's two times were taken in turns. Chance can open a gap as wide as the noise.\n"
    yield "### Setup\n"
    for part in {(p.backend, p.software): p for p in sweep.progress}.values():
        card = f"{part.device_name} ({part.device}, {part.cu_num} CUs)"
        yield f"- Backend {_code(part.backend)} on {_text(card)}, with {_code(part.software)}"
    yield f"- Started {sweep.created_at:%Y-%m-%d %H:%M} UTC; {counted(sweep.trials, 'trial')}"
    yield f"- Command: {_code(found.command) if found.command else 'not recorded'}\n"


def _step_cells(step: Step) -> tuple[object, ...]:
    times = (f"{ms:.3f}" for ms in (step.before_ms, step.after_ms, step.saved_ms))
    return _text(step.model), step.token, step.layers, *times


def _stays(winner: db.Winner) -> bool:
    return winner.is_baseline if winner.baseline else winner.is_default


def _cells(row: ReportRow, winner: db.Winner) -> tuple[str, ...]:
    baseline = winner.baseline
    before = f"{_code(baseline.candidate)} ({_BASELINES[baseline.kind]})" if baseline else "-"
    return (
        _text(winner.shape),
        *(f"{us:.1f}" if us else "-" for us in (row.before_us, row.us)),
        f"{row.gain:.2f}x" if row.gain else "-",
        "-" if row.noise is None else f"{row.noise:.1%}",
        _BASELINES[BaselineKind.DEFAULT] if not baseline and row.before_us else before,
        "unchanged" if baseline and _stays(winner) else _code(winner.candidate),
    )


def _table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numbers: range
) -> Iterator[str]:
    rule = ["--:" if place in numbers else "---" for place in range(len(header))]
    for cells in (header, rule, *rows):
        yield "| " + " | ".join(re.sub(r"(?<!\\)\|", r"\\|", str(cell)) for cell in cells) + " |"
    yield ""


def _text(value: object) -> str:
    """Users' text, escaped so that Markdown makes no link, mention or markup of it."""
    return _MARKUP.sub(r"\\\1", " ".join(str(value).split()))


def _code(value: object) -> str:
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
