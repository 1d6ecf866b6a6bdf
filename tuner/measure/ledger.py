"""Accounts for a sweep's time by activity."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

WALL = "wall"
START_UP = "start-up"
GPU_WAIT = "waiting for a GPU"


class Ledger:
    """One thread's seconds by activity. A nested activity's time counts for it alone."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._activities: list[str] = []

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        self._activities.append(activity)
        start = time.perf_counter()
        try:
            yield
        finally:
            spent = time.perf_counter() - start
            self._seconds[self._activities.pop()] += spent
            if self._activities:
                self._seconds[self._activities[-1]] -= spent

    def settle(self) -> dict[str, float]:
        """What has been spent since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
