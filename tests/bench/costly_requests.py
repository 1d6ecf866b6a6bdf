"""What the requests that could cost a server most take of its CPU, memory and write lock.

python -m tests.bench.costly_requests [--beside CHECKOUT] > costly_requests.csv

Each request goes to a fresh `moetune serve`, so the peak memory is its own, start-up included.
`--beside` names a checkout of another version, which gets the same requests in the same run.
"""

import argparse
import csv
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from tests.api.servers import client_for, serve_command

PROBE_EVERY_S = 0.005
HEADER = "cu_num,token,model_dim,inter_dim,expert,topk,block_m,ksplit,kernelName1,kernelName2,us"
KERNELS = "flydsl_moe1_abf16_wbf16_bf16_t32x128x256,flydsl_moe2_abf16_wbf16_bf16_t32x128x256"
# Run by each version for itself, since their schemas differ.
STOCK_SWEEPS = """
import sys
from moetune.db import Database, SweepStatus, Target
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape

target = Target("triton", Device("sm_90", 132, "H100", ""))
with Database(sys.argv[1]) as database:
    for count in [100] * 10 + [1223] * 81:
        shapes = [MoeShape(16, 64 * (1 + n), 64, 8, 2) for n in range(count)]
        with database.sweeps.add(dict.fromkeys(shapes, target), {}) as claim:
            database.sweeps.set_status(claim.sweep_id, SweepStatus.CANCELLED)
"""


def table(first, count):
    sizes = (
        (2 ** (n % 10), 1 + n // 1000, 1 + n // 10 % 100) for n in range(first, first + count)
    )
    rows = (f"256,{token},{128 * k},{128 * n},8,2,32,0,{KERNELS},9" for token, k, n in sizes)
    return "\n".join([HEADER, *rows])


def requests():
    """Each one's name, database, route and body, in an order that builds the databases."""
    keys = {f"{n:x}": 0 for n in range(1_300_000)}
    bodies = {
        "1.3 million unknown keys": keys,
        "5 million empty shapes": {"shapes": [{}] * 5_000_000},
        "390,000 unknown keys": dict(list(keys.items())[:390_000]),
        "390,000 shapes that are numbers": {"shapes": [1] * 390_000},
    }
    yield "import 100,000 rows", "rows", "/v1/imports", table(0, 100_000)
    yield "import 40,000 more", "rows", "/v1/imports", table(100_000, 40_000)
    yield "list the exports of 140,000 rows", "rows", "/v1/export", None
    yield "list 91 sweeps of 100,000 shapes", "sweeps", "/v1/sweeps", None
    for name, body in bodies.items():
        yield f"refuse {name}", "sweeps", "/v1/sweeps", json.dumps(body, separators=(",", ":"))


def longest_lock(path, answer):
    """The longest time for which another writer could not have begun, until `answer` is done."""
    longest, was_free = 0.0, time.perf_counter()
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as other:
        while not answer.done():
            try:
                other.executescript("BEGIN IMMEDIATE; ROLLBACK")
                was_free = time.perf_counter()
            except sqlite3.OperationalError:
                longest = max(longest, time.perf_counter() - was_free)
            time.sleep(PROBE_EVERY_S)
    return longest


def measure(path, variables, route, body):
    with (
        serve_command(path, **variables) as (process, url),
        client_for(url) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        client.get("/healthz")
        server = psutil.Process(process.pid)
        before = sum(server.cpu_times()[:2])
        method = "POST" if body else "GET"
        answer = thread.submit(client.request, method, route, content=body, timeout=None)
        locked_s = longest_lock(path, answer)
        cpu_s = sum(server.cpu_times()[:2]) - before
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak_mb = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    return answer.result().status_code, f"{cpu_s:.2f}", f"{peak_mb:.0f}", f"{locked_s:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    versions = {"this": {}}
    if beside := parser.parse_args().beside:
        versions[beside.name] = {"PYTHONPATH": str(beside.resolve() / ".dev")}
    out = csv.writer(sys.stdout, lineterminator="\n")
    out.writerow(["request", "version", "status", "cpu_s", "peak_mb", "longest_write_lock_s"])
    with tempfile.TemporaryDirectory() as folder:
        for version, variables in versions.items():
            command = [sys.executable, "-c", STOCK_SWEEPS, Path(folder, f"{version}-sweeps")]
            subprocess.run(command, env={**os.environ, **variables}, check=True)
        for name, stored, route, body in requests():
            for version, variables in versions.items():
                path = Path(folder, f"{version}-{stored}")
                out.writerow([name, version, *measure(path, variables, route, body)])
                sys.stdout.flush()


if __name__ == "__main__":
    main()
