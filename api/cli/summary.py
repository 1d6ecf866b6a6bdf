"""What `sweep` and `resume` print when a sweep ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moetune.api.cli.terminal import micros, print_table

if TYPE_CHECKING:
    from moetune.db import Winner


def print_winners(winners: Sequence[Winner]) -> None:
    """Each winner beside its baseline, and beside the engine's own kernels if they were timed."""
    peers = ["peer us", "over peer"] * any(winner.peer for winner in winners)

    def row(winner: Winner) -> list[str]:
        baseline, us = winner.baseline, winner.us
        before = [baseline.kind.value, micros(baseline.us)] if baseline else ["-", "-"]
        peer = [micros(winner.peer_us), _gain(winner.peer_us, us)][: len(peers)]
        config = f"{winner.candidate}{' (the baseline stays)' * winner.is_baseline}"
        gain = _gain(baseline.us if baseline else None, us)
        return [str(winner.shape), *before, micros(us), gain, *peer, config]

    header = ("shape", "baseline", "baseline us", "best us", "gain", *peers, "config")
    print_table(header, map(row, winners), numbers=range(2, len(header) - 1))
    for peer in dict.fromkeys(winner.peer for winner in winners if winner.peer):
        print(f"The peer is {peer}, which the server runs by itself.")


def _gain(before_us: float | None, us: float | None) -> str:
    return f"{before_us / us:.2f}x" if before_us and us else "-"
