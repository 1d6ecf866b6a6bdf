"""A sweep's work, in jobs of one layer or one range of its token counts."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import pairwise

from moetune.kernels.shapes import Shape

Job = tuple[Shape, ...]


def divide(shapes: Iterable[Shape], workers: int) -> list[Job]:
    """Whole layers, the largest first. If workers outnumber them, ranges of token counts."""
    by_layer: defaultdict[Shape, list[Shape]] = defaultdict(list)
    for shape in shapes:
        by_layer[shape.layer()].append(shape)
    parts = dict.fromkeys(by_layer, 1)
    for _ in range(workers - len(by_layer)):
        parts[max(parts, key=lambda layer: len(by_layer[layer]) / parts[layer])] += 1
    jobs = [job for layer, own in by_layer.items() for job in _ranges(own, parts[layer])]
    return sorted(jobs, key=len, reverse=True)


def _ranges(shapes: Sequence[Shape], count: int) -> list[Job]:
    ordered = sorted(shapes, key=lambda shape: shape.token)
    edges = [len(ordered) * part // count for part in range(count + 1)]
    return [tuple(ordered[start:end]) for start, end in pairwise(edges) if start < end]


class Backlog:
    """Hands jobs to threads. Each job gets its share of the time until `deadline`."""

    def __init__(self, jobs: Sequence[Job], deadline: float) -> None:
        self._changed = threading.Condition()
        self._waiting = deque(jobs)
        self._waiting_shapes = sum(map(len, jobs))
        self._taken = 0
        self._deadline = deadline

    def take(self, workers: int) -> tuple[Job, float] | None:
        """A job and its deadline on the monotonic clock, or None if none is waiting."""
        with self._changed:
            if not self._waiting:
                return None
            job = self._waiting.popleft()
            share = min(len(job) * workers / self._waiting_shapes, 1)
            self._waiting_shapes -= len(job)
            self._taken += 1
        now = time.monotonic()
        return job, now + share * (self._deadline - now) if self._deadline < math.inf else math.inf

    def finish(self) -> None:
        with self._changed:
            self._taken -= 1
            self._changed.notify_all()

    def put_back(self, job: Job) -> None:
        with self._changed:
            self._waiting.appendleft(job)
            self._waiting_shapes += len(job)
            self._taken -= 1
            self._changed.notify_all()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def wait_until_done(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting and not self._taken, timeout_s)
