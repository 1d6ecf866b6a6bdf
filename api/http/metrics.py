"""What Prometheus scrapes: counts only, since `/metrics` needs no token."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moetune.db import Database, SweepStatus


def new_registry(database: Database) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StoredCounts(database))
    return registry


class _StoredCounts(Collector):
    """Counts that each scrape reads from the database, so other processes' sweeps count too."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        sweeps = self._database.sweeps.newest_first()
        statuses = Counter(sweep.status for sweep in sweeps)
        by_status = {status.value: statuses[status] for status in SweepStatus}
        yield _gauge("moetune_sweeps", "Sweeps by status.", "status", by_status)

        failed = sum(sweep.failed_trials for sweep in sweeps)
        trials = {"ok": sum(sweep.trials for sweep in sweeps) - failed, "failed": failed}
        yield _gauge("moetune_trials", "Stored trials by outcome.", "outcome", trials)

        unfinished = [sweep for sweep in sweeps if not sweep.status.ended]
        shapes = {
            "pending": sum(s.shapes - s.done_shapes - s.failed_shapes for s in unfinished),
            "done": sum(sweep.done_shapes for sweep in sweeps),
            "failed": sum(sweep.failed_shapes for sweep in sweeps),
        }
        yield _gauge("moetune_shapes", "Sweeps' shapes by state.", "state", shapes)


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


class RequestTimer:
    """Times requests by route pattern and never by path, so no client can add a series."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "moetune_http_request_seconds",
            "Time until an answer starts.",
            ["route", "status"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, timed)
