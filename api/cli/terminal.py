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
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from typer import Exit

from moetune.kernels.shapes import counted

if TYPE_CHECKING:
    from moetune.api.schema.sweeps import SweepView
    from moetune.db import Sweep

    ShowProgress = Callable[[Sweep | SweepView, float], None]

LOG_EVERY_S = 10.0

# Labels and tables' cells are other people's text, which must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object) -> str:
    return _UNPRINTABLE.sub("?", str(text))


def notice(text: str) -> None:
    """Print a line on stderr. It never raises, so that a lost message stops no sweep."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{plain(text)}\n")
        sys.stderr.flush()


def print_json(value: Any) -> None:
    """Print plain values, or the views of `api/schema` as the server would send them."""
    dump = methodcaller("model_dump", mode="json", exclude_unset=True)
    print(json.dumps(value, indent=2, default=dump))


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


def times(gain: float | None) -> str:
    return f"{gain:.2f}x" if gain else "-"


def speedup(before_us: float | None, us: float | None) -> str:
    return times(before_us / us if before_us and us else None)


def micros(us: float | None) -> str:
    return f"{us:.1f}" if us else "-"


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
def progress_display() -> Iterator[ShowProgress]:
    """A `status_display` of a sweep."""
    with status_display() as show:
        yield lambda sweep, share: show(_status_line(sweep), share)


@contextmanager
def status_display() -> Iterator[Callable[[str, float], None]]:
    """Shows a status and the share that is done: a bar on a terminal, and lines in a log."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def show(status: str, share: float) -> None:
            # With no total, the bar pulses.
            bar.update(
                task, description=plain(status), total=1 if share else None, completed=share
            )

        yield show


def _progress_lines() -> Callable[[str, float], None]:
    due = time.monotonic() + LOG_EVERY_S

    def show(status: str, _: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_EVERY_S
            notice(status)

    return show


def shapes_tuned(sweep: Sweep | SweepView) -> str:
    return f"{sweep.done_shapes} of {counted(sweep.shapes, 'shape')} tuned"


def _status_line(sweep: Sweep | SweepView) -> str:
    counts = f"{shapes_tuned(sweep)}, {counted(sweep.trials, 'trial')}"
    return f"sweep {sweep.id}: {counts}{f' ({sweep.message})' if sweep.message else ''}"
