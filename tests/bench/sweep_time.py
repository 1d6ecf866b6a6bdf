"""A sweep's wall time and winners beside another checkout's, on this GPU from a cold cache.

    python -m tests.bench.sweep_time OTHER_CHECKOUT OUT.csv [--cases triton vllm]

Both run the real command at the default budget, with an empty database, an empty compile cache
and no shipped rows of moetune's. Their winners are then re-timed in turns, in one process.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

from moetune.kernels.backends import dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import MOE_COLUMNS

ROOT = Path(__file__).parents[2]
QWEN = "token,model_dim,inter_dim,expert,topk\n" + "".join(
    f"{token},2048,768,128,8\n" for token in dialect("vllm").default_tokens
)
SOURCES = {"triton": "r1-mxfp4", "vllm": "qwen3-30b.csv", "cpu": "demo"}
ROUNDS = 25


def install(checkout, folder):
    """A copy of a checkout's package with empty shipped tables, and its bytecode compiled."""
    shutil.copytree(checkout / ".dev/moetune", folder / "moetune")
    # A namespace package would lose to any other moetune on the path.
    (folder / "moetune/__init__.py").touch()
    for table in folder.glob("moetune/kernels/runtime/shipped/*.csv"):
        table.write_text(table.read_text().splitlines(keepends=True)[0])
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    (folder / "qwen3-30b.csv").write_text(QWEN)
    return folder


def sweep(folder, backend):
    """The command's wall time, and its JSON."""
    paths = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(folder / f"cache-{backend}")}
    words = ["sweep", SOURCES[backend], "--backend", backend, "--db", f"{backend}.db", "--json"]
    command = [sys.executable, "-m", "moetune.api.cli", *words, "-o", f"{backend}/"]
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, cwd=folder, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - start
    done.check_returncode()
    return seconds, json.loads(done.stdout)


def retime(backend, pairs):
    """Runs in a process of its own. Prints each shape's median time for each of its winners."""
    runner, times = dialect(backend).runner({}), []
    for pair in pairs:
        shape = MoeShape(**{name: pair[0][name] for name in MOE_COLUMNS if name in pair[0]})
        winners = [Candidate.from_columns(winner) for winner in pair]
        rounds = [[runner.time(shape, each, 1)[0].us for each in winners] for _ in range(ROUNDS)]
        times.append([str(shape), *map(median, zip(*rounds, strict=True))])
    print(json.dumps(times))


def compare(backend, folders):
    """Rows of a measure, this checkout's value and the other's."""
    (seconds, ours), (other_seconds, theirs) = (sweep(folder, backend) for folder in folders)
    yield "wall s", seconds, other_seconds
    for name in ("trials", "failed_trials"):
        yield name, ours[name], theirs[name]
    for activity in {**ours["seconds"], **theirs["seconds"]}.keys() - {"wall"}:
        yield f"{activity} s", ours["seconds"].get(activity), theirs["seconds"].get(activity)
    caches = [folder / f"cache-{backend}" for folder in folders]
    yield "kernels", *(len(list(cache.glob("*/*.ttir"))) for cache in caches)
    winners = zip(ours["winners"], theirs["winners"], strict=True)
    pairs = [pair for pair in winners if pair[0]["kind"] == "moe"]
    if caches[1].exists():
        shutil.copytree(caches[1], caches[0], dirs_exist_ok=True)
    call = f"from tests.bench.sweep_time import retime; retime({backend!r}, {pairs!r})"
    variables = os.environ | {"TRITON_CACHE_DIR": str(caches[0])}
    printed = subprocess.check_output([sys.executable, "-c", call], env=variables, cwd=ROOT)
    times = json.loads(printed.splitlines()[-1])
    yield from ((f"{shape}: us", *both) for shape, *both in times)
    yield "winners' geometric mean us", *(geometric_mean(t[i] for t in times) for i in (1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", choices=SOURCES, default=["triton", "vllm"])
    parser.add_argument("--keep", type=Path, help="a folder for the databases and caches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, arguments.out.open("w", buffering=1) as file:
        checkouts = {"this": ROOT, "other": arguments.other}
        folders = [
            install(tree, Path(arguments.keep or scratch, name))
            for name, tree in checkouts.items()
        ]
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["backend", "measure", *checkouts, "ratio"])
        for backend in arguments.cases:
            for measure, ours, theirs in compare(backend, folders):
                values = [ours, theirs, ours / theirs if ours and theirs else None]
                row = [backend, measure, *(value and round(value, 4) for value in values)]
                table.writerow(row)
                print(*row, sep="  ", flush=True)


if __name__ == "__main__":
    main()
