"""Runs a sweep's layers on one target: a thread for each GPU, and the searches in the caller's."""

import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from moetune.db import ShapeProgress, ShapeState, StorageError
from moetune.kernels.backends import dialect
from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Device
from moetune.tuner.measure.ledger import GPU_WAIT
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import ANOTHER_SWEEP, WorkerLost
from moetune.tuner.pools import Pool, Slot
from moetune.tuner.pools.probe import describe, no_device
from moetune.tuner.results.grouping import grouped
from moetune.tuner.sweep import upgrades
from moetune.tuner.sweep.assignment import Assignment, Shares
from moetune.tuner.sweep.layer_job import LayerJob
from moetune.tuner.sweep.recorder import Recorder

NEW_DEVICES_POLL_S = 1.0
LOCK_POLL_S = 0.25
WORK_POLL_S = 0.1
# Checking for another program's load takes a second, as the device must fall idle first.
FOREIGN_LOAD_INTERVAL_S = 60.0
# A device that is lost this often, with no trial stored in between, is given up.
FRUITLESS_LOSSES = 5
STOP_PATIENCE_S = 2.0
# A GPU's thread takes the GIL anew after each call, and a search would keep it for Python's
# default of 5 ms every time.
SWITCH_INTERVAL_S = 0.0005


class _Busy(MoetuneError):
    """Another program is using the GPU, and may have finished by the next look."""


class Scheduler:
    """Tunes the pending `parts` within `limit_s`. Its owner calls `poll` until it is `done`.

    With `hand_over`, workers go back to the pool alive, for the sweep's next target.
    """

    def __init__(
        self,
        recorder: Recorder,
        parts: Sequence[ShapeProgress],
        pool: Pool,
        limit_s: float,
        hand_over: bool,
    ) -> None:
        self._recorder, self._pool, self._hand_over = recorder, pool, hand_over
        self._needs_gpu = dialect(recorder.target.backend).needs_gpu
        self._assignment = Assignment(_jobs(parts, recorder))
        self._state = threading.RLock()
        self._new_work = threading.Condition(self._state)
        self._new_results = threading.Event()
        self._threads: dict[Slot, threading.Thread] = {}
        self._sessions: dict[Slot, DeviceSession] = {}
        self._listing: set[LayerJob] = set()
        self._present: set[Slot] = set()
        self._unfit: dict[Slot, tuple[str, float]] = {}  # the reason, and until when
        self._waiting: dict[Slot, str] = {}
        self._losses: Counter[Slot] = Counter()
        self._seconds: Counter[str] = Counter()
        self._failure: Exception | None = None
        self._has_begun = False
        self._last_poll = self._last_usable = time.monotonic()
        self._next_device_poll = self._waited_s = 0.0
        self._deadline = self._now() + limit_s
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_S))

    @property
    def done(self) -> bool:
        with self._state:
            return not (self._assignment.has_unclaimed or self._assignment.open_jobs)

    def poll(self, duration_s: float) -> str:
        """Run the searches for a while, and say what the sweep is waiting for, if anything.

        Raises what has stopped a GPU's thread, or MoetuneError if no device is left.
        """
        end, message = time.monotonic() + duration_s, self._check_devices()
        while not (self.done or self._failure) and (left_s := end - time.monotonic()) > 0:
            self._new_results.clear()
            if not self._advance_searches():
                self._new_results.wait(left_s)
        if self._failure is not None:
            raise self._failure
        return message

    def seconds(self) -> Mapping[str, float]:
        """The seconds by activity since the last call."""
        with self._state:
            seconds, self._seconds = self._seconds, Counter()
        return seconds

    def stop(self) -> None:
        """Stop the threads, and the workers that they are still using."""
        self._recorder.stopping.set()
        with self._new_work:
            self._new_work.notify_all()
        self._join(LOCK_POLL_S)
        for session in list(self._sessions.values()):
            session.close()
        self._join(STOP_PATIENCE_S)

    def _now(self) -> float:
        """The clock of the time limit, which stands still while every GPU is waited for."""
        return time.monotonic() - self._waited_s

    def _advance_searches(self) -> bool:
        with self._state:
            jobs = self._assignment.open_jobs
        advanced = False
        for job in jobs:
            start = time.perf_counter()
            if job.advance(self._now()):
                advanced = True
                with self._new_work:
                    self._seconds.update({"search": time.perf_counter() - start})
                    self._new_work.notify_all()
        return advanced

    def _check_devices(self) -> str:
        now = time.monotonic()
        with self._state:
            has_unclaimed = self._assignment.has_unclaimed
            if has_unclaimed and now >= self._next_device_poll:
                self._next_device_poll = now + NEW_DEVICES_POLL_S
                self._start_threads(now)
            all_wait = bool(self._waiting) and len(self._waiting) == len(self._sessions)
            if all_wait:
                self._waited_s += now - self._last_poll
                self._seconds.update({GPU_WAIT: now - self._last_poll})
            self._last_poll = now
            if self._present - self._unfit.keys() or not has_unclaimed:
                self._last_usable = now
                return f"waiting for {_by_slot(self._waiting)}" if all_wait else ""
            reasons = _by_slot({slot: reason for slot, (reason, _) in self._unfit.items()})
        shortage = f"no device can run it: {reasons or no_device(self._needs_gpu)}"
        if now - self._last_usable >= self._pool.patience_s:
            raise MoetuneError(shortage)
        return f"waiting for a node to join, as {shortage}"

    def _start_threads(self, now: float) -> None:
        slots = self._pool.slots(self._needs_gpu)
        self._present = set(slots)
        self._unfit = {slot: unfit for slot, unfit in self._unfit.items() if now < unfit[1]}
        for slot in slots:
            if slot not in self._sessions and slot not in self._unfit:
                session = self._sessions[slot] = self._pool.take(slot)
                self._assignment.join(slot)
                self._threads[slot] = threading.Thread(
                    target=self._run_device, args=(slot, session), name=slot.name, daemon=True
                )
                self._threads[slot].start()

    def _join(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for thread in self._threads.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _run_device(self, slot: Slot, session: DeviceSession) -> None:
        """The body of a GPU's thread: start its worker, measure, and release it."""
        sound = False
        try:
            if self._get_ready(slot, session):
                self._work(slot, session)
                sound = True
        except WorkerLost as error:
            self._note_loss(slot, error)
        except StorageError as error:
            self._failure = error
        except MoetuneError as error:
            self._give_up(slot, error)
        except Exception as error:
            self._failure = error
        finally:
            with self._new_work:
                self._assignment.leave(slot)
                self._new_work.notify_all()
            self._new_results.set()
            if sound and self._hand_over:
                self._pool.give_back(slot, session)
            else:
                session.close()
            with self._state:
                del self._sessions[slot]

    def _get_ready(self, slot: Slot, session: DeviceSession) -> bool:
        """Start the worker and take the GPU's lock. False if others took the work meanwhile."""
        recorder = self._recorder

        def obstacle() -> str | None:
            if self._needs_gpu and session.timed_by_another():
                return ANOTHER_SWEEP
            device = session.load(recorder.target.backend, recorder.request.settings, reuse=True)
            self._require_target(device)
            return session.reserve()

        if not self._wait_out(slot, partial(self._pool.delay, session)):
            return False
        session.report()  # What it has spent so far was for others, or for planning.
        if not self._wait_out(slot, obstacle):
            return False
        if (table := session.shipped_table()) is not None:
            recorder.database.sweeps.keep_shipped_table(recorder.sweep_id, table)
        return True

    def _require_target(self, device: Device) -> None:
        recorder = self._recorder
        with self._state:
            planned = recorder.target.device
            # A sweep that was planned while its GPUs were being timed learns its software here.
            if not planned.software and (device.arch, device.name) == (planned.arch, planned.name):
                recorder.retarget(device)
            elif device != planned:
                if self._has_begun or not upgrades.only_moetune_changed(
                    planned, device, recorder.request.planned_by
                ):
                    raise MoetuneError(
                        f"it is {describe(device)} with {device.software}, "
                        f"and the sweep is for {describe(planned)} with {planned.software}"
                    )
                recorder.retarget(device)
                recorder.warn(upgrades.SEARCHED_AGAIN)
            self._has_begun = True

    def _wait_out(self, slot: Slot, obstacle: Callable[[], str | None]) -> bool:
        try:
            while reason := obstacle():
                with self._state:
                    self._waiting[slot] = reason
                    self._assignment.leave(slot)
                if self._recorder.stopping.wait(LOCK_POLL_S) or not self._assignment.has_unclaimed:
                    return False
        finally:
            with self._state:
                self._waiting.pop(slot, None)
                self._assignment.join(slot)
        return True

    def _work(self, slot: Slot, session: DeviceSession) -> None:
        """Measure until no shape is left for this GPU."""
        next_look, opened, alternates = 0.0, list[LayerJob](), False
        while not self._recorder.stopping.is_set():
            if not opened and time.monotonic() >= next_look and self._assignment.has_unclaimed:
                if not os.environ.get("MOETUNE_IGNORE_LOAD") and (load := session.foreign_load()):
                    raise _Busy(f"{load} (MOETUNE_IGNORE_LOAD=1 measures all the same)")
                next_look = time.monotonic() + FOREIGN_LOAD_INTERVAL_S
            if not (shares := self._claim(slot)):
                if not self._assignment.has_unclaimed:
                    break
                continue
            if list(shares) != opened:
                opened = list(shares)
                alternates = session.hold([shape for own in shares.values() for shape in own])
                # Layers that run side by side share their time too.
                for job in shares if alternates else ():
                    job.deadline = max(each.deadline for each in shares)
            for job in shares:
                self._list_spaces(job, session)
            self._step(slot, session, shares, runnable=len(shares) if alternates else 1)
            self._settle(session)
            with self._state:
                opened = opened if self._assignment.shares(slot) else []

    def _step(self, slot: Slot, session: DeviceSession, shares: Shares, runnable: int) -> None:
        """Run one compiled trial, or else one shape's finals, or else wait briefly."""
        now = self._now()
        queued = {
            job: [p for s in own for p in job.waiting(s, now)] for job, own in shares.items()
        }
        jobs = list(shares)[:runnable]
        for job, proposals in queued.items():
            if new := job.first_seen(proposals):
                session.compile_ahead(new, urgent=job in jobs)
        ready = [(job, proposal) for job in jobs for proposal in queued[job]]
        proposals = [proposal for _, proposal in ready]
        tried = session.try_first(proposals, wait_s=0) if ready else None
        if not tried and (finishing := next((job for job in jobs if job.searched), None)):
            finishing.decide(shares[finishing][0], session, lambda: self._settle(session))
        elif not tried and ready:
            self._claim(slot, one_more=True)
            tried = session.try_first(proposals, wait_s=WORK_POLL_S)
        elif not tried:
            self._await_proposals(shares, jobs)
        if tried:
            job, proposal = ready[tried[0]]
            job.add_trial(proposal, tried[1])
            self._losses.pop(slot, None)
        self._new_results.set()

    def _await_proposals(self, shares: Shares, jobs: Sequence[LayerJob]) -> None:
        self._new_results.set()
        with self._new_work:
            if not any(job.searched or job.has_waiting(shares[job]) for job in jobs):
                self._new_work.wait(WORK_POLL_S)

    def _claim(self, slot: Slot, *, one_more: bool = False) -> Shares:
        with self._state:
            job = self._assignment.claim(slot, one_more=one_more)
            shares = self._assignment.shares(slot)
            # Another GPU may have failed the claimed shapes while it listed their layer.
            if job and job in shares and job.deadline == math.inf:
                left_s = self._deadline - (now := self._now())
                job.deadline = now + self._assignment.time_share(slot) * left_s
            return shares

    def _list_spaces(self, job: LayerJob, session: DeviceSession) -> None:
        """List a layer's search spaces, unless another GPU's thread has begun to."""
        with self._state:
            if job.is_listed or job in self._listing:
                return
            self._listing.add(job)
        try:
            job.list_spaces(session)
        finally:
            self._listing.discard(job)

    def _settle(self, session: DeviceSession) -> None:
        """Record the session's times and warnings, and the candidates it blames for faults."""
        recorder, report = self._recorder, session.report()
        with self._state:
            self._seconds.update(report.seconds)
        for warning in report.warnings:
            recorder.say_once(f"warning: {warning}")
        for culprit, outcome in report.culprits:
            if culprit.shape in recorder.records:
                recorder.add_trial(culprit.shape, culprit.candidate, outcome)

    def _note_loss(self, slot: Slot, error: WorkerLost) -> None:
        if self._recorder.stopping.is_set():
            return
        self._losses[slot] += 1
        if self._losses[slot] >= FRUITLESS_LOSSES:
            self._give_up(slot, error)
        else:
            self._recorder.notice(f"lost {slot.name}, and its work is dealt out again: {error}")

    def _give_up(self, slot: Slot, error: MoetuneError) -> None:
        pause_s = FOREIGN_LOAD_INTERVAL_S if isinstance(error, _Busy) else math.inf
        with self._state:
            self._unfit[slot] = str(error), time.monotonic() + pause_s
        if len(self._present) > 1:
            self._recorder.say_once(f"leaving out {slot.name}: {error}")


def _jobs(parts: Sequence[ShapeProgress], recorder: Recorder) -> list[LayerJob]:
    """A job for each layer that has pending shapes, the largest first."""
    jobs = [
        LayerJob(pending, recorder, any(part.state is ShapeState.DONE for part in own))
        for own in grouped(parts, lambda part: part.shape.layer()).values()
        if (pending := [part.shape for part in own if part.state is ShapeState.PENDING])
    ]
    return sorted(jobs, key=lambda job: -len(job.undecided))


def _by_slot(reasons: Mapping[Slot, str]) -> str:
    groups = grouped(sorted(reasons, key=lambda slot: slot.name), reasons.get)
    return "; ".join(f"{', '.join(s.name for s in slots)}: {why}" for why, slots in groups.items())
