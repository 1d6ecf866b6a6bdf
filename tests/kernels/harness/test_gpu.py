"""Naming an AMD GPU and reading its load, with stand-ins for ROCm and amdsmi."""

import sys
from types import SimpleNamespace

import pytest
import torch

from moetune.kernels.harness import gpu


@pytest.fixture
def card(monkeypatch):
    properties = SimpleNamespace(
        name="AMD Radeon Graphics",
        gcnArchName="gfx950:sramecc+",
        pci_domain_id=0,
        pci_bus_id=0xC5,
        pci_device_id=0,
    )
    ours = {"gfx_activity": 97, "market_name": "N/A", "device_id": "0x75a3"}
    amdsmi = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf={"0000:c5:00.0": ours}.__getitem__,
        amdsmi_get_gpu_activity=dict,
        amdsmi_get_gpu_asic_info=dict,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(gpu, "LOAD_INTERVAL_S", 0)
    return properties


def test_the_load_is_read_from_the_gpu_at_our_pci_address(card):
    assert gpu.foreign_gpu_load() == "another process keeps it 97% busy"


def test_a_card_with_a_placeholder_name_is_named_by_its_device_id(card):
    assert gpu._name(card) == "AMD gfx950 0x75a3"
    card.name = "AMD Instinct MI355X"
    assert gpu._name(card) == card.name
