"""What torch can say of the first visible GPU."""

import time
from importlib import import_module

import torch

from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.results import Device

BUSY_PERCENT = 20
# Utilisation is a trailing average, so our own work has to be given time to leave it.
LOAD_SAMPLES = 8
LOAD_INTERVAL_S = 0.25


def architecture(index: int | None = 0) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def describe_gpu(*packages: str) -> Device:
    """The GPU, with the versions of torch and of the named packages as its software."""
    if not torch.cuda.is_available():
        raise BackendUnavailable(f"torch {torch.__version__} sees no GPU")
    try:
        versions = [f"{name}={import_module(name).__version__}" for name in ("torch", *packages)]
    except ImportError as error:
        raise BackendUnavailable(f"{error.name} is not installed") from error
    properties = torch.cuda.get_device_properties(0)
    return Device(
        architecture(),
        properties.multi_processor_count,
        properties.name,
        " ".join(versions),
        memory_bytes=torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(),
        uuid=str(getattr(properties, "uuid", "")),
    )


def foreign_gpu_load() -> str | None:
    """Says how busy the GPU is, if it stays busy while this process leaves it idle."""
    for _ in range(LOAD_SAMPLES):
        try:
            percent = torch.cuda.utilization()
        except Exception:  # the vendor's library is missing, or raises its own "not supported"
            return None
        if percent < BUSY_PERCENT:
            return None
        time.sleep(LOAD_INTERVAL_S)
    return f"another process keeps it {percent}% busy"
