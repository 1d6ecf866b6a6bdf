"""What every pool does: list its devices, and open a session on one."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakSet

from moetune.kernels.errors import MoetuneError
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import WorkerLost

# How long a worker that has only answered questions waits for a sweep before it is ended.
IDLE_S = 60.0


@dataclass(frozen=True)
class Slot:
    """A place for one worker: a GPU, or a machine's CPU if `gpu` is None.

    A slot that `represents` a number of GPUs is only probed for them all, and reserves none.
    """

    name: str
    gpu: str | None = None
    node: str = ""
    represents: int = 0


class Pool(AbstractContextManager["Pool"]):
    """A set of devices and their sessions. Threads may share it; closing it ends its workers."""

    # How long a sweep with no device left waits for one to join.
    patience_s: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._state = threading.Lock()
        self._probing = {gpu: threading.Lock() for gpu in (False, True)}
        self._sessions: WeakSet[DeviceSession] = WeakSet()
        self._idle: dict[Slot, tuple[DeviceSession, threading.Timer]] = {}
        self._closed = False

    @abstractmethod
    def slots(self, gpu: bool) -> list[Slot]:
        """The GPUs, or the CPUs, as they are now."""

    @abstractmethod
    def _open(self, slot: Slot) -> DeviceSession: ...

    def probe_slots(self, gpu: bool) -> list[Slot]:
        """The slots through which to query the devices, even while they are measuring."""
        return self.slots(gpu)

    def delay(self, session: DeviceSession) -> str | None:
        """Why a session that was taken cannot be called yet, if it cannot."""
        return None

    def take(self, slot: Slot) -> DeviceSession:
        """The slot's idle session, or a new one. The caller closes it or gives it back."""
        with self._state:
            if self._closed:
                raise MoetuneError("the workers have been stopped")
            if slot in self._idle:
                session, expiry = self._idle.pop(slot)
                expiry.cancel()
                return session
            session = self._open(slot)
            self._sessions.add(session)
            return session

    def give_back(self, slot: Slot, session: DeviceSession) -> None:
        """Keep a session's worker for a while, for whoever takes the slot next."""
        with suppress(WorkerLost):
            session.release()
        with self._state:
            if not (self._closed or session.closed or slot in self._idle):
                expiry = threading.Timer(IDLE_S, self._expire, (slot, session))
                expiry.daemon = True
                self._idle[slot] = (session, expiry)
                expiry.start()
                return
        session.close()

    @contextmanager
    def probing(self, slots: Sequence[Slot]) -> Iterator[list[DeviceSession]]:
        """Sessions to probe, which then wait for a sweep: a worker takes seconds to start."""
        # One probe at a time, or a burst of requests would start a worker each.
        with self._probing[slots[0].gpu is not None]:
            sessions = [self.take(slot) for slot in slots]
            try:
                yield sessions
            finally:
                for slot, session in zip(slots, sessions, strict=True):
                    self.give_back(slot, session)

    def close(self) -> None:
        with self._state:
            self._closed = True
            sessions = list(self._sessions)
            for _, expiry in self._idle.values():
                expiry.cancel()
            self._idle.clear()
        for session in sessions:
            session.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _expire(self, slot: Slot, session: DeviceSession) -> None:
        with self._state:
            if slot not in self._idle or self._idle[slot][0] is not session:
                return
            del self._idle[slot]
        session.close()
