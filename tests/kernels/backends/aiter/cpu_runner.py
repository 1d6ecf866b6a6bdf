"""The real runner and the real AITER, on a CPU."""

import os
import time
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from moetune.kernels.backends.aiter import DIALECT, precompile, rows
from moetune.kernels.backends.aiter.runner import AiterRunner
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape
from tests.kernels.backends.aiter.launches import torch_launches
from tests.kernels.backends.aiter.machine import GFX, rocm_machine

# At this token count nothing beats the heuristic, and at any other everything does.
HEURISTIC_WINS_AT = 4
COMPILE_S = 6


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

    def compile(self, device, shape, candidate, stage=None):
        with mock.patch.object(precompile, "compile_stage", _stand_in_compile):
            super().compile(device, shape, candidate, stage)

    def time(self, shape, candidate, count):
        if (shape, candidate) not in self._launched:
            super().time(shape, candidate, 1)
            self._launched.add((shape, candidate))
        if rows.is_heuristic(candidate):
            return [Timing(10.0 if shape.token == HEURISTIC_WINS_AT else 1000.0)] * count
        us = 200.0 + zlib.crc32(f"{shape}{candidate}".encode()) % 100
        return [Timing(us / 2 if rows.needs_patch(candidate) else us)] * count


def _stand_in_compile(aiter, shape, stage):
    """In place of FlyDSL, takes a fixed time, and notes when in the file COMPILE_LOG."""
    if log := os.environ.get("COMPILE_LOG"):
        start = time.monotonic()
        time.sleep(COMPILE_S)
        with Path(log).open("a") as file:
            print(start, time.monotonic(), os.environ["HIP_VISIBLE_DEVICES"] or "none", file=file)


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
