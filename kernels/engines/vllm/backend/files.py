"""vLLM's folder of JSON config files: what its loader accepts, and how to install one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moetune.kernels.backends.formats import Export, ExportRequest
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.export import ConfigFormat
from moetune.kernels.backends.json_configs.naming import QUANTS_OF_DTYPE, FileName
from moetune.kernels.backends.json_configs.table import Loader
from moetune.kernels.engines.vllm.file_names import NAMING, device_name, spelled

# vLLM asks for the last two as well, but no backend tunes their kernels.
_DTYPES = (*QUANTS_OF_DTYPE, "fp8_w8a16", "float32")
# vLLM names these cards by their PCI id, and so never by the names that their driver gives.
# The first pattern that a name holds tells its card.
_RENAMED_CARDS = {
    "MI300A": "AMD_Instinct_MI300A",
    "MI300X.*HF": "AMD_Instinct_MI300X_HF",
    "MI300X": "AMD_Instinct_MI300X",
    "MI308X(?!.*[HV]F)": "AMD_Instinct_MI308X",
    "MI325": "AMD_Instinct_MI325X",
    "7900_?XTX": "AMD_Radeon_RX7900XTX",
    "Radeon.*890M": "AMD_Radeon_890M",
    "Radeon.*8060S": "AMD_Radeon_8060S",
    "9070_?XT": "AMD_Radeon_RX9070XT",
    "R9700": "AMD_Radeon_R9700",
}


class VllmLoader(Loader):
    naming = NAMING
    unread_keys = ("triton_version",)

    def why_unasked(self, name: FileName, written: str) -> str | None:
        never = "vLLM never asks for"
        if reason := self.why_unaudited(name):
            return f"{reason}, which no backend tunes"
        if name.rest:
            return f"{never} a name with {name.rest[1:]!r:.60}"
        if name.dtype not in _DTYPES:
            return (
                f"{never} dtype={name.dtype:.40}: it writes one of "
                f"{', '.join(filter(None, _DTYPES))}, and no dtype for bf16, fp16 and int8 W8A8"
            )
        if name.block and (0 in name.block or not (name.dtype or "").startswith("fp8")):
            return f"{never} this block_shape: only the names of block FP8 have one"
        if name.is_down and (name.dtype, name.block) != ("fp8_w8a8", (128, 128)):
            return f"{never} a _down file, except for FP8 in blocks of 128"
        if not (name.expert and name.inter_dim):
            return f"{never} a size of 0"
        if (usual := spelled(replace(name, device=device_name(name.device)))) != written:
            return f"{never} this name; it would spell it {usual}"
        return None

    def launch_fault(self, entry: Mapping[str, Any], name: FileName | None) -> str | None:
        dtype, on_nvidia = (name.dtype, name.is_nvidia) if name else (None, False)
        lacks_tiles = not entry.keys() >= set(configs.TILE_KEYS)
        if dtype == "int4_w4a16" or (dtype == "int8_w8a16" and lacks_tiles):
            return configs.settings_fault(
                entry, configs.GROUPED_REQUIRED_KEYS, ["SPLIT_K"], on_nvidia=on_nvidia
            )
        return configs.settings_fault(
            entry, configs.REQUIRED_KEYS, ["SPLIT_K", "USE_TMA"], on_nvidia=on_nvidia
        )

    def why_unaudited(self, name: FileName) -> str | None:
        """Two other kernels read such files, and their entries have forms of their own."""
        kernel = "NVFP4 emulation" if name.dtype == "nvfp4_emulation" else None
        if name.rest == ",backend=flydsl":
            kernel = "FlyDSL"
        return f"only vLLM's {kernel} kernel reads this file" if kernel else None

    def name_warning(self, name: FileName) -> str | None:
        cards = (card for sign, card in _RENAMED_CARDS.items() if re.search(sign, name.device))
        card = next(cards, name.device)
        return f"vLLM knows this card as {card}" if card != name.device else None


class VllmFormat(ConfigFormat):
    name = "vllm"
    file_name = "vllm.zip"
    loader = VllmLoader()
    install = (
        "vLLM reads these files, and only under its Triton MoE backend: "
        "VLLM_TUNED_CONFIG_FOLDER={path} vllm serve MODEL --moe-backend triton. "
        "A file's name holds neither hidden size nor top-k, so keep one folder for each model."
    )

    def write(self, request: ExportRequest) -> Export:
        export = super().write(request)
        if not any("int4_w4a16" in name for name in export.files):
            return export
        hint = "For an AWQ checkpoint, add --quantization moe_wna16."
        return replace(export, install=f"{export.install} {hint}")
