"""Times the router beside torch's addmm, topk and softmax, on six tuned and six untuned sizes.

    python -m tests.bench.router OUT.csv [--table CSV]

The untuned sizes have no row in any table, and were held out when the default was fitted. Every
input, the ground too, rotates through enough copies to come from HBM.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from moetune.kernels.harness.accuracy import check_routes
from moetune.kernels.runtime import route
from tests.bench import graphs, router_sizes

SIZES = {"tuned": router_sizes.SHIPPED, "untuned": router_sizes.HELD_OUT}
SIZE_COLUMNS = ("token", "model_dim", "expert", "topk", "dtype")
COLUMNS = ("sizes", *SIZE_COLUMNS, "torch_us", "us", "floor_us", "error")


def with_torch(topk, logits, hidden, ground, alpha):
    if hidden is not None:
        logits = torch.addmm(logits, hidden, ground.T, alpha=alpha)
    scores, ids = logits.topk(topk)
    return scores.softmax(-1), ids


def with_moetune(table, topk, logits, hidden, ground, alpha):
    return route(logits, topk, hidden=hidden, expert_ground=ground, alpha=alpha, table=table)


def race(shape, routers, device="cuda"):
    """Each router's time on a size, in microseconds."""
    count = max(router_sizes.copies_to_outlast_the_cache(shape), 8)
    calls = router_sizes.distinct_calls(shape, count, device)
    return graphs.race(
        {
            name: graphs.capture([partial(run, *call) for call in calls])
            for name, run in routers.items()
        }
    )


def measure(table):
    bandwidth, _ = graphs.ceilings()
    for name, shapes in SIZES.items():
        for shape in shapes:
            ours = partial(with_moetune, table, shape.topk)
            [call] = router_sizes.distinct_calls(shape, 1)
            yield {
                "sizes": name,
                **{column: getattr(shape, column) for column in SIZE_COLUMNS},
                "error": f"{check_routes(*ours(*call), *call):.1e}",
                **race(shape, {"torch_us": partial(with_torch, shape.topk), "us": ours}),
                "floor_us": round(router_sizes.read_bytes(shape) / bandwidth, 1),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--table")
    arguments = parser.parse_args()
    all_rows = graphs.record(arguments.out, COLUMNS, measure(arguments.table))
    for name in SIZES:
        rows = [row for row in all_rows if row["sizes"] == name]
        gains = [row["torch_us"] / row["us"] for row in rows]
        floors = geometric_mean(row["us"] / row["floor_us"] for row in rows)
        print(
            f"{name}: {geometric_mean(gains):.2f}x torch, {min(gains):.2f}x at least;",
            f"{floors:.2f}x the floor",
        )


if __name__ == "__main__":
    main()
