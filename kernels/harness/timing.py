"""Stopwatches. Each turns a cycle of calls into a function that times one call, in µs."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Call = Callable[[], object]
Stopwatch = Callable[[], float]
# Takes the output of a cycle's last call, and raises if that is wrong.
Judge = Callable[[Any], object] | None


class WallClock:
    cycle = 2  # The number of calls in one timing.
    cache_bytes = 0

    def stopwatch(self, calls: Sequence[Call], judge: Judge = None) -> Stopwatch:
        def time_once() -> float:
            start = time.perf_counter()
            for call in calls:
                output = call()
            us = (time.perf_counter() - start) * 1e6 / len(calls)
            if judge:
                judge(output)
            return us

        return time_once


class GraphClock:
    """Times CUDA or HIP graphs, as serving runs them, starting from a cold cache."""

    cycle = 8

    def __init__(self) -> None:
        device = torch.cuda.get_device_properties(0)
        # AMD's 256 MiB last-level cache lies behind the L2 that torch reports.
        self.cache_bytes = 2**28 if torch.version.hip else device.L2_cache_size
        self._evictor = torch.ones(3 * self.cache_bytes // 4, device="cuda")
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A memory pool lives only as long as one of its graphs.
        self._pool_keeper = self._capture([self._evictor.sum])[0]

    def stopwatch(self, calls: Sequence[Call], judge: Judge = None) -> Stopwatch:
        graph, output = self._capture(calls)
        graph.replay()
        # Launches overlap in a graph as they do not in a check. The pool's graphs share their
        # memory, so the output is this graph's only until another is replayed.
        if judge:
            judge(output)

        def time_once() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Reading leaves no dirty lines, and keeps the GPU busy while the graph is queued.
            self._evictor.sum()
            self._evictor.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3 / len(calls)

        return time_once

    def _capture(self, calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, object]:
        # torch.cuda.graph is avoided: it empties the allocator, which costs more than a timing.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), _garbage_kept():
            calls[0]()
            self._stream.synchronize()
            graph.capture_begin(self._pool)
            try:
                for call in calls[:-1]:
                    call()
                output = calls[-1]()
            finally:
                graph.capture_end()
        return graph, output


@contextmanager
def _garbage_kept() -> Iterator[None]:
    """An old graph may be garbage, and destroying it during a capture would void the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Clock = WallClock | GraphClock
