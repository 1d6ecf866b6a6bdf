"""The real runner and the real AITER, on a CPU."""

import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from moetune.kernels.backends.aiter import DIALECT, rows
from moetune.kernels.backends.aiter.runner import AiterRunner
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape
from tests.kernels.backends.aiter.launches import torch_launches
from tests.kernels.backends.aiter.machine import GFX, rocm_machine

# At this token count nothing beats the heuristic, and at any other everything does.
HEURISTIC_WINS_AT = 4


@contextmanager
def pretend_gpu():
    """Yields the log of launches."""
    with rocm_machine(), torch_launches() as log:
        yield log


class CpuAiterRunner(AiterRunner):
    torch_device = "cpu"

    def gpu(self):
        return Device("", 0, "A pretend Instinct", f"torch={torch.__version__}", 2**33, "pretend")


class ScriptedAiterRunner(CpuAiterRunner):
    """For a sweep's worker. It launches as usual, but scripts the times, and so the winners."""

    _machine = None

    def __init__(self, settings):
        super().__init__(settings)
        if ScriptedAiterRunner._machine is None:
            ScriptedAiterRunner._machine = ExitStack()
            ScriptedAiterRunner._machine.enter_context(pretend_gpu())
        self._launched = set()

    def time(self, shape, candidate, count):
        if (shape, candidate) not in self._launched:
            super().time(shape, candidate, 1)
            self._launched.add((shape, candidate))
        if rows.is_heuristic(candidate):
            return [Timing(10.0 if shape.token == HEURISTIC_WINS_AT else 1000.0)] * count
        us = 200.0 + zlib.crc32(f"{shape}{candidate}".encode()) % 100
        return [Timing(us / 2 if rows.needs_patch(candidate) else us)] * count


def r1_shapes():
    """DeepSeek-R1 in MXFP4, with its shared expert, as GPU MODE's leaderboard has it."""
    sizes = [(token, 256, 257) for token in (16, 128, 512)]
    sizes += [(token, 512, 33) for token in (16, 128, 512)] + [(512, 2048, 33)]
    return [
        MoeShape(token, 7168, inter_dim, expert, 9, shared_experts=1).with_quant("mxfp4")
        for token, inter_dim, expert in sizes
    ]


def small(quant, **changes):
    """A shape that a CPU runs in a moment, as AITER looks it up."""
    shape = replace(MoeShape(128, 512, 256, 4, 2).with_quant(quant), **changes)
    return DIALECT.engine_shape(shape, GFX)
