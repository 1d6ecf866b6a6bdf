"""What commands print. Results go to stdout; progress and warnings go to stderr."""

from __future__ import annotations

import json
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from typer import Exit

if TYPE_CHECKING:
    from moetune.db import Sweep, Winner

LOG_EVERY_S = 10.0

# Labels and tables' cells are other people's text, which must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object) -> str:
    return _UNPRINTABLE.sub("?", str(text))


def notice(text: str) -> None:
    """A line on stderr. It never raises, since no message is worth a sweep."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{plain(text)}\n")
        sys.stderr.flush()


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, numbers: range) -> None:
    """Aligned columns, one line a row whatever the terminal's width, so that grep works."""
    lines = [header, *([" ".join(plain(cell).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(width) if place in numbers else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def micros(us: float | None) -> str:
    return f"{us:.1f}" if us else "-"


def print_winners(winners: Iterable[Winner]) -> None:
    def row(winner: Winner) -> list[str]:
        us, default_us = winner.us, winner.default_us
        gain = f"{default_us / us:.2f}x" if us and default_us else "-"
        config = f"{winner.candidate}{' (the default)' * winner.is_default}"
        return [str(winner.shape), micros(default_us), micros(us), gain, config]

    header = ("shape", "default us", "best us", "gain", "config")
    print_table(header, map(row, winners), numbers=range(1, 4))


@contextmanager
def unless_unread() -> Iterator[None]:
    yield


@contextmanager
def stoppable() -> Iterator[None]:
    """SIGTERM stops the work as Ctrl-C does, and both end in a message."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        notice("interrupted")
        raise Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def progress_display(budget: int | None) -> Iterator[Callable[[Sweep], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return

    from rich import progress
    from rich.console import Console

    from moetune.api.views import share_done

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def show(sweep: Sweep) -> None:
            share = share_done(sweep, budget)
            # With no total, the bar pulses.
            bar.update(
                task, description=_standing(sweep), total=1 if share else None, completed=share
            )

        yield show


def _progress_lines() -> Callable[[Sweep], None]:
    due = time.monotonic() + LOG_EVERY_S

    def show(sweep: Sweep) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_EVERY_S
            notice(_standing(sweep))

    return show


def _standing(sweep: Sweep) -> str:
    counts = f"{sweep.done_shapes} of {sweep.shapes} shapes tuned, {sweep.trials} trials"
    return plain(f"sweep {sweep.id}: {counts}{f' ({sweep.message})' if sweep.message else ''}")
