"""Finds this machine's GPUs without torch, and without starting a GPU runtime."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from moetune.tuner.measure.worker import Gpu

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
NO_CORE_DUMPS = "HSA_DISABLE_COREDUMP_ON_EXCEPTION"


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """The indices or UUIDs that each select one GPU, in the runtime's own numbering."""
    # On ROCm, ROCR_ hides GPUs first; HIP_, or else CUDA_, then counts among the rest.
    maybe_rocm = not nvidia_gpus()
    if maybe_rocm and "HIP_VISIBLE_DEVICES" in environment:
        return _listed(environment["HIP_VISIBLE_DEVICES"])
    if "CUDA_VISIBLE_DEVICES" in environment:
        return _listed(environment["CUDA_VISIBLE_DEVICES"])
    if maybe_rocm and "ROCR_VISIBLE_DEVICES" in environment:
        count = len(_listed(environment["ROCR_VISIBLE_DEVICES"]))
    else:
        count = nvidia_gpus() or len(amd_gpu_ids())
    return [str(index) for index in range(count)]


def described(gpu: str | None, machine: str) -> Gpu:
    """The environment and lock name for one of `visible_gpus`, or for the CPU if None."""
    if gpu is None:
        return Gpu({}, machine)
    environment = {
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), gpu),
        # ROCm would write gigabytes for each kernel that faults.
        NO_CORE_DUMPS: os.environ.get(NO_CORE_DUMPS, "1"),
    }
    unhidden = _listed(os.environ.get("ROCR_VISIBLE_DEVICES", "")) if not nvidia_gpus() else []
    index = unhidden[int(gpu)] if gpu.isdigit() and int(gpu) < len(unhidden) else gpu
    ids = amd_gpu_ids()
    return Gpu(environment, f"{machine}-{index}", f"-{index}" if len(set(ids)) < len(ids) else "")


@cache
def nvidia_gpus() -> int:
    with suppress(ImportError):  # nvidia-ml-py is installed only on Linux.
        import pynvml  # type: ignore[import-untyped]

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            pynvml.nvmlShutdown()
            return count
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


@cache
def amd_gpu_ids() -> tuple[str, ...]:
    """Each AMD GPU's serial number. The partitions of one card may share it."""
    ids = []
    for node in KFD_NODES.glob("*/properties") if Path("/dev/kfd").exists() else ():
        with suppress(OSError):  # A container may not read the GPUs that it was not given.
            properties = dict(re.findall(r"^(\w+) (\d+)$", node.read_text(), re.MULTILINE))
            if int(properties.get("simd_count", 0)):
                ids.append(properties.get("unique_id", str(node)))
    return tuple(ids)


def _listed(value: str) -> list[str]:
    """The GPUs in a *_VISIBLE_DEVICES list. As in CUDA, it ends at the first invalid entry."""
    entries = (entry.strip() for entry in value.split(","))
    valid = re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch
    return list(dict.fromkeys(takewhile(valid, entries)))
