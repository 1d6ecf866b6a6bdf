"""Runs a database's unfinished sweeps in the background, for a server."""

import threading
import traceback
from contextlib import ExitStack, suppress

from moetune.db import Claim, Database, SweepBusy
from moetune.kernels.errors import MoetuneError
from moetune.tuner.pools import Pool
from moetune.tuner.sources import Notice
from moetune.tuner.sweep.coordinator import Coordinator
from moetune.tuner.sweep.lifecycle import enter, requeue
from moetune.tuner.sweep.planning import Plan

POLL_S = 1.0
STOP_PATIENCE_S = 5.0


class SweepQueue:
    """Oldest first, and one sweep at a time on each kind of device.

    The database is the queue, so a sweep whose process was killed is taken up like any other.
    """

    def __init__(self, database: Database, pool: Pool, notice: Notice) -> None:
        self._database, self._pool, self._notice = database, pool, notice
        self._changed = threading.Event()
        self._leaving = threading.Event()
        self._dispatcher = threading.Thread(target=self._dispatch, name="queue", daemon=True)
        self._running: dict[int, tuple[threading.Thread, set[str]]] = {}
        self._held_up: str | None = None

    @property
    def trouble(self) -> str | None:
        """Why queued sweeps would not start, if they would not."""
        has_died = self._dispatcher.ident is not None and not self._dispatcher.is_alive()
        return "the queue has stopped" if has_died else self._held_up

    def start(self) -> None:
        self._dispatcher.start()

    def leave(self) -> None:
        """Start no more sweeps, and tell those that are running to go back into the queue."""
        self._leaving.set()
        self._changed.set()

    def stop(self) -> None:
        """Leave, and wait for the running sweeps to do so."""
        self.leave()
        if self._dispatcher.is_alive():
            self._dispatcher.join(STOP_PATIENCE_S)
        for thread, _ in list(self._running.values()):
            thread.join(STOP_PATIENCE_S)

    def submit(self, plan: Plan, request_key: str | None = None) -> int:
        """Queue a planned sweep, and return its id."""
        with enter(self._database, plan, request_key) as claim:
            sweep_id = claim.sweep_id
        self._changed.set()
        return sweep_id

    def resume(self, sweep_id: int) -> None:
        """Queue a stopped sweep again, its failed shapes included. Raises SweepBusy."""
        with self._database.sweeps.claim(sweep_id) as claim:
            requeue(self._database, claim)
        self._changed.set()

    def _dispatch(self) -> None:
        while not self._leaving.is_set():
            self._changed.clear()
            try:
                self._start_what_can_run()
                self._held_up = None
            except Exception as error:  # Whatever it is, the next look may go better.
                if self._held_up != (reason := f"the queue is held up: {error}"):
                    self._held_up = reason
                    self._notice(reason)
            self._changed.wait(POLL_S)

    def _start_what_can_run(self) -> None:
        running = dict(self._running)
        taken = {device for _, devices in running.values() for device in devices}
        for sweep in self._database.sweeps.unfinished():
            if sweep.id in running:
                continue
            devices = {target.device.name for target in self._database.sweeps.targets(sweep.id)}
            if not devices & taken:
                with suppress(SweepBusy):  # Another process has it.
                    self._start(sweep.id, devices)
                    taken |= devices

    def _start(self, sweep_id: int, devices: set[str]) -> None:
        with ExitStack() as unless_started:
            claim = unless_started.enter_context(self._database.sweeps.claim(sweep_id, 0))
            if self._database.sweeps.get(sweep_id).status.ended:
                return
            name = f"sweep {sweep_id}"
            thread = threading.Thread(target=self._run, args=(claim,), name=name, daemon=True)
            self._running[sweep_id] = (thread, devices)
            thread.start()
            unless_started.pop_all()

    def _run(self, claim: Claim) -> None:
        try:
            sweep = Coordinator(
                self._database, claim, self._pool, self._notice, leaving=self._leaving
            ).run()
            self._notice(f"sweep {sweep.id} {sweep.status.value}: {sweep.message}".rstrip(": "))
        except Exception as error:  # The server outlives it, and must not take it up again.
            claim.note_failure(f"{type(error).__name__}: {error}")
            cause = error if isinstance(error, MoetuneError) else traceback.format_exc()
            self._notice(f"sweep {claim.sweep_id} failed: {cause}")
        finally:
            claim.release()
            del self._running[claim.sweep_id]
            self._changed.set()
