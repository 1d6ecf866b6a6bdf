"""Finds this machine's GPUs without torch, and without starting a GPU runtime."""

import ctypes
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """The indices or UUIDs that each select one GPU, in the runtime's own numbering."""
    # On ROCm, ROCR_ hides GPUs first; HIP_, or else CUDA_, then counts among the rest.
    maybe_rocm = not nvidia_gpus()
    for name in ["HIP_VISIBLE_DEVICES"] * maybe_rocm + ["CUDA_VISIBLE_DEVICES"]:
        if name in environment:
            return _listed(environment[name])
    if maybe_rocm and "ROCR_VISIBLE_DEVICES" in environment:
        count = len(_listed(environment["ROCR_VISIBLE_DEVICES"]))
    else:
        count = nvidia_gpus() or amd_gpus()
    return [str(index) for index in range(count)]


def showing_only(gpu: str | None) -> dict[str, str]:
    """The environment of a worker for one of `visible_gpus`, or of one that needs no GPU."""
    return {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu, "HIP_VISIBLE_DEVICES": gpu}


@cache
def nvidia_gpus() -> int:
    with suppress(OSError, AttributeError):
        nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            nvml.nvmlShutdown()
            return count.value
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


@cache
def amd_gpus() -> int:
    count = 0
    for node in KFD_NODES.glob("*/properties"):
        with suppress(OSError):  # A container may not read the GPUs that it was not given.
            count += bool(re.search(r"^simd_count [1-9]", node.read_text(), re.MULTILINE))
    return count if Path("/dev/kfd").exists() else 0


def _listed(value: str) -> list[str]:
    """As the runtimes read such a list: it ends at the first entry that names nothing."""
    entries = (entry.strip() for entry in value.split(","))
    valid = re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch
    return list(dict.fromkeys(takewhile(valid, entries)))
