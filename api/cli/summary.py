"""Winners and sweeps as the terminal shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moetune.api.cli import terminal
from moetune.api.cli.terminal import micros, notice, plain, print_table, shapes_tuned, times, when
from moetune.kernels.shapes import counted

if TYPE_CHECKING:
    from moetune.api.schema.sweeps import SweepView
    from moetune.api.schema.winners import WinnerView


def print_winners(winners: Sequence[WinnerView]) -> None:
    """Each winner beside its baseline, and beside the engine's own kernels if they were timed."""
    peers = ["peer us", "over peer"] if any(winner.peer for winner in winners) else []

    def row(winner: WinnerView) -> list[str]:
        # The first release stored no baseline, and only the default's time.
        before, us = winner.baseline_us or winner.default_us, winner.us
        kind = winner.baseline.value if winner.baseline else "default" if before else "-"
        peer = [micros(winner.peer_us), terminal.speedup(winner.peer_us, us)][: len(peers)]
        stays = " (the baseline stays)" if winner.is_baseline else ""
        timed = [micros(before), micros(us), terminal.speedup(before, us)]
        return [str(winner.shape), kind, *timed, *peer, f"{winner.candidate}{stays}"]

    header = ("shape", "baseline", "baseline us", "best us", "gain", *peers, "config")
    print_table(header, map(row, winners), numbers=range(2, len(header) - 1))
    for peer in dict.fromkeys(winner.peer for winner in winners if winner.peer):
        print(plain(f"The peer is {peer}, which the server runs by itself."))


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
        "gain": sweep.gain and times(sweep.gain),
    }
    for name, text in details.items():
        if text:
            print(f"{name + ':':11}{' '.join(plain(text).split())}")


def say_outcome(sweep: SweepView) -> None:
    for part in sweep.progress:
        if part.state == "failed":
            notice(f"failed: {part.shape}: {part.reason}")
    counts = f"{shapes_tuned(sweep)} in {counted(sweep.trials, 'trial')}"
    notice(f"sweep {sweep.id} {sweep.status.value}: {sweep.message or counts}")


def say_warnings(warnings: Sequence[str]) -> None:
    """Print warnings in reverse, so that the first and gravest is nearest the prompt."""
    for warning in reversed(warnings):
        notice(f"warning: {warning}")
