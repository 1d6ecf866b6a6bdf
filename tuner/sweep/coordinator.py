"""Runs one claimed sweep, new or resumed, until it ends."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from moetune.db import (
    Claim,
    Database,
    ShapeProgress,
    ShapeState,
    StorageError,
    Sweep,
    SweepStatus,
    Target,
    WritesStopped,
)
from moetune.kernels.errors import MoetuneError
from moetune.tuner.measure.ledger import GPU_WAIT, WALL
from moetune.tuner.pools import Pool
from moetune.tuner.results.grouping import grouped
from moetune.tuner.results.promotion import release_sweep
from moetune.tuner.sources import Notice
from moetune.tuner.sweep.recorder import Recorder
from moetune.tuner.sweep.request import StoredRequest

if TYPE_CHECKING:
    from moetune.tuner.sweep.scheduler import Scheduler

TICK_S = 0.2
SECONDS_INTERVAL_S = 5.0

OnProgress = Callable[[Sweep], None]


class _Stopped(Exception):
    """Raised to stop an unfinished sweep and leave it in `status`."""

    def __init__(self, status: SweepStatus) -> None:
        self.status = status


class Coordinator:
    """Runs one sweep, a target at a time, and keeps its status in the database.

    Once `leaving` is set, it stops and leaves the sweep queued for the next server.
    """

    def __init__(
        self,
        database: Database,
        claim: Claim,
        pool: Pool,
        notice: Notice,
        *,
        on_progress: OnProgress | None = None,
        leaving: threading.Event | None = None,
    ) -> None:
        self._database, self._claim, self._pool, self._notice = database, claim, pool, notice
        self._id = claim.sweep_id
        self._on_progress = on_progress
        self._leaving = leaving or threading.Event()
        self._request = StoredRequest.from_json(database.sweeps.options(self._id))
        self._seconds: Counter[str] = Counter(database.sweeps.get(self._id).seconds)
        self._began = time.monotonic() - self._seconds[WALL]
        self._seconds_due = 0.0
        self._message = ""

    def run(self) -> Sweep:
        """Run the sweep, and return it as it ended. Ctrl-C cancels it, and is raised again."""
        try:
            self._check_for_stop()
            self._database.sweeps.set_status(self._id, SweepStatus.RUNNING)
            self._tune_all()
            if not self._database.sweeps.get(self._id).done_shapes:
                raise MoetuneError("no shape has a winner")
            self._end(SweepStatus.DONE, release_sweep(self._database, self._id))
        except _Stopped as stop:
            self._end(stop.status)
        except MoetuneError as error:
            self._end(SweepStatus.FAILED, str(error))
        except KeyboardInterrupt:
            self._end(SweepStatus.CANCELLED, "interrupted")
            self._notice(f"`moetune resume {self._id}` goes on with this sweep")
            raise
        except Exception as error:
            self._end(SweepStatus.FAILED, f"{type(error).__name__}: {error}")
            raise
        sweep = self._database.sweeps.get(self._id)
        if sweep.status is SweepStatus.DONE:
            self._notice(f"sweep {self._id} took {_breakdown(sweep.seconds)}")
        return sweep

    def _tune_all(self) -> None:
        by_target = grouped(self._database.sweeps.progress(self._id), lambda part: part.target)
        left = sum(_pending(parts) for parts in by_target.values())
        for target, parts in by_target.items():
            if own := _pending(parts):
                self._tune(target, parts, own / left * self._seconds_left(), hand_over=own < left)
                left -= own

    def _tune(
        self, target: Target, parts: Sequence[ShapeProgress], limit_s: float, hand_over: bool
    ) -> None:
        # Commands that only queue or cancel a sweep should not wait for Optuna and SciPy.
        from moetune.tuner.sweep.scheduler import Scheduler

        recorder = Recorder(self._database, self._id, target, self._request, self._notice)
        scheduler = Scheduler(recorder, parts, self._pool, limit_s, hand_over)
        try:
            while not scheduler.done:
                self._tick(scheduler)
        finally:
            scheduler.stop()
            self._seconds.update(scheduler.seconds())

    def _tick(self, scheduler: "Scheduler") -> None:
        self._check_for_stop()
        if (message := scheduler.poll(TICK_S)) != self._message:
            self._message = message
            self._database.sweeps.set_status(self._id, SweepStatus.RUNNING, message)
            if message:
                self._notice(f"sweep {self._id} is {message}")
        if time.monotonic() >= self._seconds_due:
            self._seconds_due = time.monotonic() + SECONDS_INTERVAL_S
            self._seconds.update(scheduler.seconds())
            self._store_seconds()
        if self._on_progress is not None:
            self._on_progress(self._database.sweeps.get(self._id))

    def _check_for_stop(self) -> None:
        if self._database.sweeps.cancel_requested(self._id):
            raise _Stopped(SweepStatus.CANCELLED)
        if self._leaving.is_set():
            raise _Stopped(SweepStatus.QUEUED)

    def _seconds_left(self) -> float:
        """What remains of the time limit. Earlier runs count, and waiting for a GPU does not."""
        used_s = time.monotonic() - self._began - self._seconds[GPU_WAIT]
        return (self._request.options.time_limit or math.inf) - used_s

    def _store_seconds(self) -> None:
        seconds = {**self._seconds, WALL: time.monotonic() - self._began}
        rounded = {activity: round(spent, 3) for activity, spent in seconds.items()}
        self._database.sweeps.set_seconds(self._id, rounded)

    def _end(self, status: SweepStatus, message: str = "") -> None:
        try:
            self._store_seconds()
            self._database.sweeps.set_status(self._id, status, message)
        except WritesStopped:
            pass  # With its claim released, it reads as queued, and the next server goes on.
        except StorageError as error:
            self._claim.note_failure(message if status is SweepStatus.FAILED else str(error))


def _pending(parts: Sequence[ShapeProgress]) -> int:
    return sum(part.state is ShapeState.PENDING for part in parts)


def _breakdown(seconds: Mapping[str, float]) -> str:
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    parts = [f"{name} {spent:.1f}" for name, spent in ranked if name != WALL and spent >= 0.05]
    total = f"{seconds[WALL]:.1f} s"
    return f"{total} ({', '.join(parts)})" if parts else total
