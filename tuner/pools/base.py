"""What every pool does: list its devices, and open a station on one."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakSet

from moetune.kernels.errors import MoetuneError
from moetune.tuner import search
from moetune.tuner.measure.station import Station
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools.searchers import Searchers
from moetune.tuner.search.protocol import Lab, ShapeTask

# How long a worker that has only answered questions waits for a sweep before it is ended.
IDLE_S = 60.0
# From this many stations on, their searches would queue for the interpreter.
MANY_STATIONS = 4


@dataclass(frozen=True)
class Slot:
    """A place for one worker: a GPU, or a machine's CPU if `gpu` is None.

    A slot that `stands_for` others only answers questions about them, and reserves none.
    """

    name: str
    gpu: str | None = None
    node: str = ""
    stands_for: int = 0


class Pool(ABC):
    """Threads may share a pool. Closing it ends every worker that it has started."""

    # How long a sweep with no device left waits for one to join.
    patience_s: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._state = threading.Lock()
        self._consultation = threading.Lock()
        self._stations: WeakSet[Station] = WeakSet()
        self._idle: dict[Slot, tuple[Station, threading.Timer]] = {}
        self._searchers: Searchers | None = None
        self._closed = False

    @abstractmethod
    def slots(self, gpu: bool) -> list[Slot]:
        """The GPUs, or the CPUs, as they are now."""

    @abstractmethod
    def _open(self, slot: Slot) -> Station: ...

    def scouts(self, gpu: bool) -> list[Slot]:
        """Where to ask about `slots`, even while they are measuring."""
        return self.slots(gpu)

    def delay(self, station: Station) -> str | None:
        """Why a station that was taken cannot be called yet, if it cannot."""
        return None

    def take(self, slot: Slot) -> Station:
        """The slot's idle station, or a new one. The caller closes it or gives it back."""
        with self._state:
            if self._closed:
                raise MoetuneError("the workers have been stopped")
            if slot in self._idle:
                station, expiry = self._idle.pop(slot)
                expiry.cancel()
                return station
            station = self._open(slot)
            self._stations.add(station)
            if (
                self._searchers is None
                and sum(not s.closed for s in self._stations) >= MANY_STATIONS
            ):
                self._searchers = Searchers()
            return station

    def tune_layer(
        self, tasks: Sequence[ShapeTask], lab: Lab, *, budget: int | None, seed: int
    ) -> None:
        """The search, in this process unless the pool is large. Its results are the same."""
        tune = search.tune_layer if self._searchers is None else self._searchers.tune_layer
        tune(tasks, lab, budget=budget, seed=seed)

    def give_back(self, slot: Slot, station: Station) -> None:
        """Keep a station's worker for a while, for whoever takes the slot next."""
        with suppress(WorkerLost):
            station.release()
        with self._state:
            if not (self._closed or station.closed or slot in self._idle):
                expiry = threading.Timer(IDLE_S, self._expire, (slot, station))
                expiry.daemon = True
                self._idle[slot] = (station, expiry)
                expiry.start()
                return
        station.close()

    @contextmanager
    def consulting(self, slots: Sequence[Slot]) -> Iterator[list[Station]]:
        """Stations to ask, which then wait for a sweep: a worker takes seconds to start."""
        # One asker at a time, or a burst of requests would start a worker each.
        with self._consultation:
            stations = [self.take(slot) for slot in slots]
            try:
                yield stations
            finally:
                for slot, station in zip(slots, stations, strict=True):
                    self.give_back(slot, station)

    def close(self) -> None:
        with self._state:
            self._closed = True
            stations = list(self._stations)
            for _, expiry in self._idle.values():
                expiry.cancel()
            self._idle.clear()
        if self._searchers is not None:
            self._searchers.close()
        for station in stations:
            station.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _expire(self, slot: Slot, station: Station) -> None:
        with self._state:
            if slot not in self._idle or self._idle[slot][0] is not station:
                return
            del self._idle[slot]
        station.close()
