"""Times `runtime.grounded_top2` beside torch's addmm, topk and softmax, on six router sizes.

    python -m tests.bench.router OUT.csv [--table CSV]

Every input, the ground too, rotates through enough copies to come from HBM.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from moetune.kernels.harness.accuracy import check_routes
from moetune.kernels.harness.problems import RouterProblem
from moetune.kernels.runtime import grounded_top2
from moetune.kernels.shapes import RouterShape
from tests.bench import graphs

SIZES = Path(__file__).parents[1] / "data/shapes/routers.csv"
COLUMNS = ("token", "model_dim", "expert", "torch_us", "us", "floor_us", "error")


def with_torch(hidden, logits, ground, alpha):
    scores, ids = torch.addmm(logits, hidden, ground.T, alpha=alpha).topk(2)
    return ids, scores.softmax(-1)


def measure(table):
    bandwidth, _ = graphs.ceilings()
    cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    for line in SIZES.read_text().split()[1:]:
        shape = RouterShape(*map(int, line.split(",")))
        problem = RouterProblem(shape, "cuda")
        ground, alpha = problem.weights()
        moved = 4 * shape.token * (shape.model_dim + shape.expert) + problem.weight_bytes()
        inputs = problem.timing_inputs(shape.token, max(4 * cache_bytes // moved, 8))
        calls = [(hidden, logits, ground.clone(), alpha) for logits, hidden in inputs]
        routers = {"torch_us": with_torch, "us": partial(grounded_top2, table=table)}
        out = routers["us"](*calls[0])
        error = check_routes(out[:, 1], out[:, 0], *inputs[0], ground, alpha)
        times = graphs.race(
            {
                name: graphs.capture([partial(run, *call) for call in calls])
                for name, run in routers.items()
            }
        )
        size = {name: getattr(shape, name) for name in COLUMNS[:3]}
        yield {**size, **times, "floor_us": round(moved / bandwidth, 1), "error": f"{error:.1e}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--table")
    arguments = parser.parse_args()
    rows = graphs.record(arguments.out, COLUMNS, measure(arguments.table))
    gains = [row["torch_us"] / row["us"] for row in rows]
    floors = geometric_mean(row["us"] / row["floor_us"] for row in rows)
    print(
        f"{geometric_mean(gains):.2f}x torch, {min(gains):.2f}x at least; {floors:.2f}x the floor"
    )


if __name__ == "__main__":
    main()
