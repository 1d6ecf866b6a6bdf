"""Checks and times the CPU kernels."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.digest import SHARED_SOURCES, source_version
from moetune.kernels.harness.problems import STATIC_ACTIVATION_SCALE, as_checkpointed
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.ops.cpu import variants
from moetune.kernels.ops.cpu.moe import fused_moe
from moetune.kernels.ops.cpu.router import route
from moetune.kernels.reference import MoeWeights
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape

KERNEL_SOURCES = (*SHARED_SOURCES, "ops/cpu/*.py")
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CpuRunner(TorchRunner):
    torch_device = "cpu"
    input_scale = STATIC_ACTIVATION_SCALE

    def device(self) -> Device:
        software = f"torch={torch.__version__} {source_version(*KERNEL_SOURCES)}"
        return Device("cpu", 0, _processor(), software, _free_memory())

    def space(self, shape: Shape) -> Space:
        if isinstance(shape, MoeShape):
            return variants.moe_space(shape, deterministic=self._deterministic)
        return variants.router_space(shape)

    def arrange(self, shape: Shape, weights: tuple) -> tuple:
        """The kernels read the plain layout."""
        return as_checkpointed(weights, shape) if isinstance(weights, MoeWeights) else weights

    def memory_needed(self, shape: Shape) -> int:
        if not isinstance(shape, MoeShape):
            return super().memory_needed(shape)
        padding = min(shape.expert, shape.token * shape.topk) * variants.MOE_BLOCKS_M[-1]
        return super().memory_needed(shape) + 4 * padding * (shape.model_dim + 2 * shape.inter_dim)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        if isinstance(shape, MoeShape):
            if self._deterministic and variants.without_atomics(candidate) != candidate:
                raise InvalidCandidate("it sums atomically, and the sweep is deterministic")
            run = partial(
                fused_moe,
                candidate=candidate,
                activation=shape.act,
                doweight_stage1=bool(shape.doweight_stage1),
                block=shape.quant_block,
            )
            yield Launcher(run)
        else:
            yield Launcher(
                lambda weights, x: route(x.logits, shape.topk, candidate, x.hidden, *weights)
            )

    @property
    def _deterministic(self) -> bool:
        return bool(self.settings.get("deterministic"))


def _processor() -> str:
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return model[1].strip()
    return platform.machine() or "cpu"


def _free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such controller, or no limit.
            limits.append(int(Path(path).read_text()))
    return min(limits)
