"""Times `moetune serve` over a large database and over a tenth of it, each with a sweep running.

python -m tests.bench.service [--shapes 10000] [--only lookups|labels]

`labels` times the polling of one large label, and the list of sweeps among many labels.
The two servers take turns, so that other load weighs on both alike. `/healthz` does no work, and
shows what the machine and HTTP alone cost.
"""

import argparse
import random
import re
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from moetune.db import Database, SweepStatus
from moetune.kernels.results import Decision, Outcome, Timing, TrialStatus
from moetune.kernels.shapes import MoeShape
from moetune.tuner.formats.imports import import_table
from tests.api.servers import client_for, serve_command, until
from tests.tuner.stock import AITER_TABLE, H100, SHAPE, TUNED, finish, promote

TRIALS_PER_SHAPE = 100
TOKENS = [2**power for power in range(10)]
TURNS, REQUESTS = 5, 100
LABEL_ROWS, LABEL_COUNTS = 30_000, (200, 2000)
RUNNING = {"preset": "demo", "tokens": "all", "backend": "cpu", "budget": "all", "fresh": True}
# One commit for each would take minutes, so the first shape's trials are copied to the others.
COPY_TRIALS = """
INSERT INTO trials
    (sweep_id, shape_id, target_id, candidate_id, status, error, reason, timings, retimings)
SELECT t.sweep_id, s.shape_id, t.target_id, candidate_id, status, error, '', timings, retimings
FROM sweep_shapes AS s CROSS JOIN trials AS t WHERE s.shape_id != t.shape_id;
UPDATE sweep_shapes SET trials = (SELECT max(trials) FROM sweep_shapes);
"""


def stock(path, count):
    layers = [(1024 * (1 + n % 8), 64 * (1 + n // 8)) for n in range(count // len(TOKENS))]
    shapes = [MoeShape(token, *widths, 64, 8) for widths in layers for token in TOKENS]
    outcome = Outcome(TrialStatus.OK, (Timing(40.0),) * 5, 0.002)
    with Database(path) as database, database.sweeps.add(dict.fromkeys(shapes, H100), {}) as claim:
        for number in range(TRIALS_PER_SHAPE):
            candidate = replace(TUNED, ksplit=number)
            database.trials.add(claim.sweep_id, H100, shapes[0], candidate, outcome)
        decisions = {Decision(shape, TUNED, 40.0, 50.0, False): 0.002 for shape in shapes}
        database.winners.add_together(claim.sweep_id, H100, decisions)
        database.sweeps.set_status(claim.sweep_id, SweepStatus.DONE)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(COPY_TRIALS)
    return shapes


def seconds_to_get(client, route, status=200, headers=None, **params):
    start = time.perf_counter()
    with client.stream("GET", route, params=params, headers=headers, timeout=None) as answer:
        for _ in answer.iter_raw():
            pass
    assert answer.status_code == status, route
    return time.perf_counter() - start


@contextmanager
def sweeping(client):
    running = client.post("/v1/sweeps", json=RUNNING).headers["location"]
    until(lambda: client.get(running).json()["trials"])
    yield
    assert client.post(f"{running}/cancel").json()["status"] == "cancelled"


class Server:
    def __init__(self, stack, path, count):
        self.shapes = stock(path, count)
        self.process, url = stack.enter_context(serve_command(path))
        self.client = stack.enter_context(client_for(url))
        self.idle, self.hits, self.misses, self.tables = [], [], [], []

    def take_turn(self, seed):
        get = partial(seconds_to_get, self.client)
        with sweeping(self.client):
            for shape in random.Random(seed).choices(self.shapes, k=REQUESTS):
                self.idle.append(get("/healthz"))
                self.hits.append(get("/v1/best", **shape.sizes()))
            self.misses.append(get("/v1/best", 404, **{**shape.sizes(), "model_dim": 100}))
            self.tables.append(get("/v1/export/tuned_fmoe.csv", backend="triton"))

    def figures(self):
        with sweeping(self.client):
            trials_s = seconds_to_get(self.client, "/v1/export/trials.csv", backend="triton")
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return {
            "/healthz, median ms": 1e3 * median(self.idle),
            "/v1/best, median ms": 1e3 * median(self.hits),
            "/v1/best, 99th percentile ms": 1e3 * quantiles(self.hits, n=100)[-1],
            "/v1/best that finds nothing, median ms": 1e3 * median(self.misses),
            "tuned_fmoe.csv, slowest s": max(self.tables),
            "trials.csv, s": trials_s,
            "the server's peak memory, MB": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e3,
        }


def time_polling(folder):
    header, row = AITER_TABLE.splitlines()
    layers = [(1024 * (1 + n % 8), 256 * (1 + n // 8)) for n in range(LABEL_ROWS // len(TOKENS))]
    sizes = (f"256,{token},{wide},{inter}," for wide, inter in layers for token in TOKENS)
    lines = [header, *(row.replace("256,16,7168,256,", each, 1) for each in sizes)]
    with Database(path := Path(folder, "label.db")) as database:
        import_table(database, "table.csv", "\n".join(lines))
        start = time.perf_counter()
        assert promote(database, "import:1").move.row_count == LABEL_ROWS
        print(f"promoting {LABEL_ROWS:,} imported rows, s: {time.perf_counter() - start:.1f}")
    route = "/v1/export/tuned_fmoe.csv"
    with serve_command(path) as (_, url), client_for(url) as client:
        table = client.get(route, params={"label": "prod"}, timeout=None)
        known = {"If-None-Match": table.headers["etag"]}
        polls = [seconds_to_get(client, route, 304, known, label="prod") for _ in range(REQUESTS)]
    with serve_command(path) as (_, url), client_for(url) as client:
        restarted = seconds_to_get(client, route, 304, known, label="prod")
    print(f"its first 304 after a restart, s: {restarted:.2f}")
    print(f"the label's first download, s: {table.elapsed.total_seconds():.1f}")
    print(f"its 304, median ms: {1e3 * median(polls):.1f}; slowest: {1e3 * max(polls):.1f}")


def time_lists(folder):
    """Each sweep has a label of its own. The two servers take turns."""
    paths = {count: Path(folder, f"{count}_labels.db") for count in LABEL_COUNTS}
    with Database(Path(folder, "growing.db")) as database:
        for number in range(1, max(paths) + 1):
            with database.sweeps.add({SHAPE: H100}, {}, f"label {number}"):
                database.winners.add(number, H100, Decision(SHAPE, TUNED, 40.0, 50.0, False))
                finish(database, number)
            if number in paths:
                database.copy_to(paths[number])
    routes = {"/v1/sweeps": {"limit": 20}, "/v1/export/tuned_fmoe.csv": {"label": "label 1"}}
    with ExitStack() as stack:
        urls = [stack.enter_context(serve_command(path))[1] for path in paths.values()]
        clients = [stack.enter_context(client_for(url)) for url in urls]
        for route, params in routes.items():
            turns = [
                [seconds_to_get(c, route, **params) for c in clients] for _ in range(REQUESTS)
            ]
            for count, times in zip(paths, zip(*turns, strict=True), strict=True):
                print(f"{route} among {count:,} labels, median ms: {1e3 * median(times):.1f}")


def time_lookups(shapes):
    counts = (shapes // 10, shapes)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = [Server(stack, Path(folder, f"{count}.db"), count) for count in counts]
        for turn in range(TURNS):
            for server in servers:
                server.take_turn(turn)
        small, large = (server.figures() for server in servers)
    print(f"{'trials':40}", *(f"{count * TRIALS_PER_SHAPE:>10,}" for count in counts), "  ratio")
    for name in large:
        print(
            f"{name:40} {small[name]:10.2f} {large[name]:10.2f} {large[name] / small[name]:7.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument("--only", choices=["lookups", "labels"])
    arguments = parser.parse_args()
    if arguments.only != "labels":
        time_lookups(arguments.shapes)
    if arguments.only != "lookups":
        with tempfile.TemporaryDirectory() as folder:
            time_polling(folder)
            time_lists(folder)


if __name__ == "__main__":
    main()
