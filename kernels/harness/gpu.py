"""Describes the first visible GPU, and detects other processes' load on it."""

import time
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.ops.gpus import architecture
from moetune.kernels.results import Device

BUSY_PERCENT = 20
# Utilisation is a trailing average, so our own work has to be given time to leave it.
LOAD_SAMPLES = 8
LOAD_INTERVAL_S = 0.25
# What ROCm calls a card that its table of names lacks.
PLACEHOLDER_NAMES = ("", "AMD Radeon Graphics")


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
        _name(properties),
        " ".join(versions),
        memory_bytes=torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(),
        uuid=str(getattr(properties, "uuid", "")),
    )


def foreign_gpu_load() -> str | None:
    """Says how busy the GPU is, if it stays busy while this process leaves it idle."""
    for _ in range(LOAD_SAMPLES):
        percent = _utilisation()
        if percent < BUSY_PERCENT:
            return None
        time.sleep(LOAD_INTERVAL_S)
    return f"another process keeps it {percent}% busy"


def _utilisation() -> int:
    """The GPU's load in percent. Raises whatever the vendor's library raises."""
    if not torch.version.hip:
        return torch.cuda.utilization()
    return int(_ask_amdsmi("amdsmi_get_gpu_activity")["gfx_activity"])


def _name(properties: Any) -> str:
    """A name that tells one model of card from another, since trials are shared by name."""
    if not torch.version.hip or properties.name.strip() not in PLACEHOLDER_NAMES:
        return properties.name
    with suppress(Exception):
        asic = _ask_amdsmi("amdsmi_get_gpu_asic_info")
        named = asic["market_name"] not in (*PLACEHOLDER_NAMES, "N/A")
        return asic["market_name"] if named else f"AMD {architecture()} {asic['device_id']}"
    return f"AMD {architecture()}"


def _ask_amdsmi(query: str) -> Any:
    """Queries amdsmi by PCI address, since torch's own index ignores ROCR_VISIBLE_DEVICES."""
    amdsmi = import_module("amdsmi")
    gpu: Any = torch.cuda.get_device_properties(0)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    amdsmi.amdsmi_init()
    return getattr(amdsmi, query)(amdsmi.amdsmi_get_processor_handle_from_bdf(address))
