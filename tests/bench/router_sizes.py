"""The router sizes of the benchmarks, and their inputs."""

import csv
from pathlib import Path

import torch

from moetune.kernels.harness.problems import RouterProblem
from moetune.kernels.shapes import FP32, RouterShape

SHAPES = Path(__file__).parents[1] / "data/shapes"


def shape_of(row):
    """The size that a CSV's row gives."""
    cells = {name: row[name] for name in RouterShape.KEY_COLUMNS if name in row}
    return RouterShape(
        **{name: cell if name == "dtype" else int(cell) for name, cell in cells.items()}
    )


def read_sizes(name):
    return [shape_of(row) for row in csv.DictReader((SHAPES / name).read_text().splitlines())]


SHIPPED = read_sizes("routers.csv")
TRAINING = read_sizes("routers_training.csv")
# Only `tests.bench.router` may time these. They show how the default does where it was not fitted.
HELD_OUT = read_sizes("routers_held_out.csv")


def read_bytes(shape):
    """The size of a call's inputs."""
    gemm_values = shape.grounded * (shape.token + shape.expert) * shape.model_dim
    return (4 if shape.dtype == FP32 else 2) * (shape.token * shape.expert + gemm_values)


def copies_to_outlast_the_cache(shape):
    return 4 * torch.cuda.get_device_properties(0).L2_cache_size // read_bytes(shape)


def distinct_calls(shape, count, device="cuda"):
    """The logits, hidden, ground and alpha of `count` calls, which share no memory."""
    problem = RouterProblem(shape, device)
    ground, alpha = problem.weights()
    return [
        (logits, hidden, None if ground is None else ground.clone(), alpha)
        for logits, hidden in problem.timing_inputs(shape.token, count)
    ]
