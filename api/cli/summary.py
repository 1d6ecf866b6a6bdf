"""Winners and sweeps as the terminal shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moetune.api.cli.terminal import micros, notice, plain, print_table, shapes_tuned, times, when
from moetune.kernels.results import BaselineKind
from moetune.kernels.shapes import counted

if TYPE_CHECKING:
    from moetune.api.schema.sweeps import SweepView
    from moetune.api.schema.winners import WinnerView

_STAYS = {
    BaselineKind.TABLE: "the baseline stays",
    BaselineKind.SHIPPED: "the shipped row stays",
    BaselineKind.DEFAULT: "the default stays",
}


def print_winners(winners: Sequence[WinnerView]) -> None:
    """Each winner's gain over what the server would otherwise run, and then the two times."""

    def row(winner: WinnerView) -> list[str]:
        gain = "no gain" if winner.within_noise else times(winner.gain)
        before = [winner.before_name or "-", micros(winner.before_us)]
        stays = f" ({_STAYS[winner.baseline]})" if winner.baseline and winner.is_baseline else ""
        return [str(winner.shape), gain, *before, micros(winner.us), f"{winner.candidate}{stays}"]

    header = ("shape", "gain", "over", "its us", "best us", "config")
    print_table(header, map(row, winners), numbers=range(3, 5))


def print_sweeps(sweeps: Sequence[SweepView]) -> None:
    def row(sweep: SweepView) -> tuple[object, ...]:
        promoted = [f"serves as {label}" for label in sweep.labels if label != sweep.label]
        notes = ["withdrawn" if sweep.withdrawn else "", *promoted, sweep.message, *sweep.warnings]
        return (
            sweep.id,
            sweep.status.value,
            f"{sweep.done_shapes}/{sweep.shapes}",
            sweep.failed_shapes,
            sweep.trials,
            times(sweep.gain),
            sweep.backend,
            sweep.device_name,
            when(sweep.created_at),
            sweep.label or "",
            "; ".join(filter(None, notes)),
        )

    header = ("id", "status", "tuned", "failed", "trials", "gain", "backend", "device")
    print_table((*header, "started", "label", "note"), map(row, sweeps), numbers=range(2, 6))


def print_details(sweep: SweepView) -> None:
    """How a sweep was asked for, and where it ran."""
    targets = (f"{p.backend} on {p.device_name} with {p.software}" for p in sweep.progress)
    details = {
        "sweep": f"{sweep.id}, {sweep.status.value}{', withdrawn' if sweep.withdrawn else ''}",
        "label": sweep.label,
        "serves as": ", ".join(sweep.labels),
        "source": " ".join(sweep.source),
        "command": sweep.command or "not recorded",
        "ran": "; ".join(dict.fromkeys(targets)),
        "started": when(sweep.created_at),
        "came in": sweep.bundle,
        "gain": _overall_gain(sweep),
    }
    for name, text in details.items():
        if text:
            print(f"{name + ':':11}{' '.join(plain(text).split())}")


def say_outcome(sweep: SweepView) -> None:
    for part in sweep.progress:
        if part.state == "failed":
            notice(f"failed: {part.shape}: {part.reason}")
    counts = f"{shapes_tuned(sweep)} in {counted(sweep.trials, 'trial')}"
    outcome = "; ".join(filter(None, [counts, _overall_gain(sweep)]))
    notice(f"sweep {sweep.id} {sweep.status.value}: {sweep.message or outcome}")


def say_limits(sweep: SweepView) -> None:
    """Print what limits a sweep's results: its own warnings, and noisy timings."""
    say_warnings([*sweep.warnings, *filter(None, [sweep.noise_warning])])


def say_warnings(warnings: Sequence[str]) -> None:
    """Print warnings in reverse, so that the first and gravest is nearest the prompt."""
    for warning in reversed(warnings):
        notice(f"warning: {warning}")


def _overall_gain(sweep: SweepView) -> str | None:
    if not sweep.gain:
        return None
    return f"{'no gain' if sweep.gain == 1 else times(sweep.gain)} over {sweep.gain_over}"
