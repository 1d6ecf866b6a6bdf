"""Keeps a thread at each of a pool's devices for as long as there are jobs for it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping

from moetune.db import StorageError
from moetune.kernels.backends import dialect
from moetune.kernels.errors import MoetuneError
from moetune.tuner.measure.station import Station
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools import Pool, Slot
from moetune.tuner.pools.survey import describe, no_device
from moetune.tuner.sweep.backlog import Backlog, Job
from moetune.tuner.sweep.lab import Assignment, StationLab

ROLL_CALL_S = 1.0
WAITING_POLL_S = 0.25
# Looking costs a second, as the device has to fall idle first.
FOREIGN_LOAD_INTERVAL_S = 60.0
# A device that is lost this often, with no trial stored in between, is given up.
FRUITLESS_LOSSES = 5
STOP_PATIENCE_S = 2.0


class _NoMoreWork(Exception):
    """Other devices took the jobs while this one was getting ready."""


class Crew:
    """Works through a backlog on one target. Its owner calls `muster` until that is done.

    With `hand_over`, workers go back to the pool alive, for the sweep's next target.
    """

    def __init__(self, work: Assignment, backlog: Backlog, pool: Pool, hand_over: bool) -> None:
        self._work, self._backlog, self._pool, self._hand_over = work, backlog, pool, hand_over
        self._needs_gpu = dialect(work.target.backend).needs_gpu
        self._state = threading.Lock()
        self._threads: dict[Slot, threading.Thread] = {}
        self._stations: dict[Slot, Station] = {}
        self._present: set[Slot] = set()
        self._unfit: dict[Slot, str] = {}
        self._waiting: dict[Slot, str] = {}
        self._losses: Counter[Slot] = Counter()
        self._seconds: Counter[str] = Counter()
        self._failure: Exception | None = None
        self._next_roll_call = 0.0
        self._last_manned = time.monotonic()

    def muster(self) -> str:
        """Man the free devices, and say what the sweep is waiting for, if anything.

        Raises what has stopped a thread, or MoetuneError if no device is left.
        """
        if self._failure is not None:
            raise self._failure
        now = time.monotonic()
        if self._backlog.has_waiting and now >= self._next_roll_call:
            self._next_roll_call = now + ROLL_CALL_S
            self._man_free_slots()
        with self._state:
            waiting, unfit = dict(self._waiting), dict(self._unfit)
            all_wait = bool(waiting) and len(waiting) == len(self._stations)
        if self._present - unfit.keys() or not self._backlog.has_waiting:
            self._last_manned = now
            return f"waiting for {_by_slot(waiting)}" if all_wait else ""
        shortage = f"no device can run it: {_by_slot(unfit) or no_device(self._needs_gpu)}"
        if now - self._last_manned >= self._pool.patience_s:
            raise MoetuneError(shortage)
        return f"waiting for a node to join, as {shortage}"

    def seconds(self) -> Mapping[str, float]:
        """The seconds by activity since the last call."""
        with self._state:
            seconds, self._seconds = self._seconds, Counter()
        return seconds

    def dismiss(self) -> None:
        """End the threads, and the workers that they are still using."""
        self._work.stopping.set()
        self._join(WAITING_POLL_S)
        with self._state:
            in_use = list(self._stations.values())
        for station in in_use:
            station.close()
        self._join(STOP_PATIENCE_S)

    def _join(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for thread in self._threads.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _man_free_slots(self) -> None:
        slots = self._pool.slots(self._needs_gpu)
        self._present = set(slots)
        for slot in slots:
            with self._state:
                if slot in self._stations or slot in self._unfit:
                    continue
                station = self._stations[slot] = self._pool.take(slot)
            self._threads[slot] = threading.Thread(
                target=self._serve, args=(slot, station), name=slot.name, daemon=True
            )
            self._threads[slot].start()

    def _serve(self, slot: Slot, station: Station) -> None:
        sound = False
        try:
            self._get_ready(slot, station)
            self._work_through(slot, station)
            sound = True
        except _NoMoreWork:
            pass
        except WorkerLost as error:
            self._note_loss(slot, error)
        except StorageError as error:
            self._failure = error
        except MoetuneError as error:
            self._give_up(slot, str(error))
        except Exception as error:
            self._failure = error
        finally:
            if sound and self._hand_over:
                self._pool.give_back(slot, station)
            else:
                station.close()
            with self._state:
                del self._stations[slot]

    def _get_ready(self, slot: Slot, station: Station) -> None:
        work = self._work
        self._outwait(slot, lambda: self._pool.delay(station))
        station.report()  # What it has spent so far was for others, or for planning.
        device = station.load(work.target.backend, work.options.settings, reuse=True)
        if device != (planned := work.target.device):
            raise MoetuneError(
                f"it is {describe(device)} with {device.software}, "
                f"and the sweep is for {describe(planned)} with {planned.software}"
            )
        self._outwait(slot, station.reserve)
        if (table := station.shipped_table()) is not None:
            work.database.sweeps.keep_shipped_table(work.sweep_id, table)

    def _outwait(self, slot: Slot, obstacle: Callable[[], str | None]) -> None:
        try:
            while reason := obstacle():
                with self._state:
                    self._waiting[slot] = reason
                if self._work.stopping.wait(WAITING_POLL_S) or not self._backlog.has_waiting:
                    raise _NoMoreWork
        finally:
            with self._state:
                self._waiting.pop(slot, None)

    def _work_through(self, slot: Slot, station: Station) -> None:
        next_look = 0.0
        while self._backlog.has_waiting:
            if time.monotonic() >= next_look:
                if load := station.foreign_load():
                    raise MoetuneError(load)
                next_look = time.monotonic() + FOREIGN_LOAD_INTERVAL_S
            if taken := self._backlog.take(workers=len(self._stations)):
                self._tune(slot, station, *taken)

    def _tune(self, slot: Slot, station: Station, job: Job, deadline: float) -> None:
        lab = StationLab(self._work, station, deadline)
        try:
            lab.tune(job, self._pool)
        except BaseException:
            self._backlog.put_back(job)
            raise
        else:
            self._backlog.finish()
        finally:
            with self._state:
                self._seconds.update(lab.seconds)
                if lab.new_trials:
                    self._losses.pop(slot, None)

    def _note_loss(self, slot: Slot, error: WorkerLost) -> None:
        if self._work.stopping.is_set():
            return
        with self._state:
            self._losses[slot] += 1
            hopeless = self._losses[slot] >= FRUITLESS_LOSSES
        if hopeless:
            self._give_up(slot, str(error))
        else:
            self._work.notice(f"lost {slot.name}, and its work is dealt out again: {error}")

    def _give_up(self, slot: Slot, reason: str) -> None:
        with self._state:
            self._unfit[slot] = reason
        if len(self._present) > 1:
            self._work.notice(f"leaving out {slot.name}: {reason}")


def _by_slot(reasons: Mapping[Slot, str]) -> str:
    names: dict[str, list[str]] = {}
    for slot in sorted(reasons, key=lambda slot: slot.name):
        names.setdefault(reasons[slot], []).append(slot.name)
    return "; ".join(f"{', '.join(slots)}: {reason}" for reason, slots in names.items())
