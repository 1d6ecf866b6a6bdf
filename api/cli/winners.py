"""Winners as a table for the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moetune.api.cli.terminal import micros, print_table

if TYPE_CHECKING:
    from moetune.api.views import WinnerView


def print_winners(winners: Sequence[WinnerView]) -> None:
    from moetune.api.result_views import candidate_in, shape_in

    def row(winner: WinnerView) -> list[object]:
        before = winner.baseline_us or winner.default_us
        gain = f"{before / winner.us:.2f}x" if before and winner.us else "-"
        return [shape_in(winner), micros(before), micros(winner.us), gain, candidate_in(winner)]

    header = ("shape", "baseline us", "best us", "gain", "config")
    print_table(header, map(row, winners), numbers=range(1, 4))
