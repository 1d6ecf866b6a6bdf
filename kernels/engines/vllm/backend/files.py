"""vLLM's folder of JSON config files: what its loader accepts, and how to install one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moetune.kernels.backends.formats import Export, ExportRequest
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.export import ConfigFormat
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.backends.json_configs.table import Loader
from moetune.kernels.engines import NAMINGS
from moetune.kernels.engines.vllm.file_names import NAMING, other_reader, why_unasked

# vLLM names these cards by their PCI id, and so never by the names that their driver gives.
_RENAMED_CARDS = {
    "AMD_Instinct_MI325_OAM": "AMD_Instinct_MI325X",
    "Radeon_8060S_Graphics": "AMD_Radeon_8060S",
}


class VllmLoader(Loader):
    naming = NAMING
    namings = NAMINGS

    def why_unasked(self, name: FileName, written: str) -> str | None:
        return why_unasked(name, written)

    def launch_fault(self, entry: Mapping[str, Any], name: FileName | None) -> str | None:
        dtype, arch = (name.dtype, name.arch) if name else (None, "")
        lacks_tiles = not entry.keys() >= set(configs.TILE_KEYS)
        if dtype == "int4_w4a16" or (dtype == "int8_w8a16" and lacks_tiles):
            return configs.settings_fault(entry, configs.GROUPED_REQUIRED_KEYS, ["SPLIT_K"], arch)
        return configs.settings_fault(entry, configs.REQUIRED_KEYS, ["SPLIT_K", "USE_TMA"], arch)

    def why_unaudited(self, name: FileName) -> str | None:
        kernel = other_reader(name)
        return f"only vLLM's {kernel} kernel reads this file" if kernel else None

    def name_warning(self, name: FileName) -> str | None:
        card = _RENAMED_CARDS.get(name.device)
        return f"vLLM knows this card as {card}" if card else None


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
