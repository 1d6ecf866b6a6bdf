"""Which names and entries SGLang's loader and kernel accept. Imports no torch."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.audit import overflow
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.backends.json_configs.table import Loader
from moetune.kernels.engines.sglang.backend.pairs import TMA
from moetune.kernels.engines.sglang.file_names import NAMING, PER_CHANNEL, spelled, version_of
from moetune.kernels.table.faults import Fault, error, quoted, warning

_W8A8 = ("fp8_w8a8", "int8_w8a8")
_DTYPES = (*_W8A8, "int4_w4a16", "int8_w8a16", "float32")
_SILENTLY_WRONG = "so SGLang computes wrong results, with no error"


class SglangLoader(Loader):
    naming = NAMING

    def why_unasked(self, name: FileName, written: str) -> str | None:
        never = "SGLang never asks for"
        if name.rest not in ("", PER_CHANNEL):
            return f"{never} a name with {name.rest[1:]!r:.60}"
        if name.dtype not in (None, *_DTYPES):
            return (
                f"{never} dtype={name.dtype:.40}: it writes one of {', '.join(_DTYPES)}, "
                "and no dtype for bf16 and fp16"
            )
        if name.block and (0 in name.block or name.dtype not in _W8A8):
            return f"{never} this block_shape: only the names of FP8 and int8 W8A8 have one"
        if name.dtype == "int8_w8a8" and not (name.block or name.rest):
            return f"{never} dtype=int8_w8a8 with neither a block_shape nor {PER_CHANNEL[1:]}"
        if not (name.expert and name.inter_dim):
            return f"{never} a size of 0"
        if (usual := spelled(name).replace(name.device, name.device.replace(" ", "_"))) != written:
            return f"{never} this name; it would spell it {usual}"
        return None

    def launch_fault(self, entry: Mapping[str, Any], name: FileName | None) -> str | None:
        on_nvidia = bool(name and name.is_nvidia)
        fault = configs.settings_fault(entry, configs.REQUIRED_KEYS, [TMA], on_nvidia=on_nvidia)
        if fault or name is None:
            return fault
        # SGLang lowers the down GEMM's tile itself, but only where it splits the blocks.
        is_lowered = name.is_down and name.block and name.block[0] < name.block[1]
        if name.block and not is_lowered and (depth := entry["BLOCK_SIZE_K"]) > name.block[1]:
            return (
                f"has BLOCK_SIZE_K {depth}, above the block of {name.block[1]}, {_SILENTLY_WRONG}"
            )
        if (
            name.is_down
            and entry.get(TMA)
            and name.dtype not in (None, "float32")
            and not name.block
        ):
            return f"has {TMA}, which the down GEMM lacks in this format, {_SILENTLY_WRONG}"
        return overflow(entry, name) if name.expert and name.inter_dim else None

    def place_fault(self, path: PurePath) -> Fault | None:
        folder = path.parent.name
        if version_of(folder):
            return None
        if folder.startswith("triton_"):
            return error(
                1, f"SGLang raises on the folder {quoted(folder)}, which names no version"
            )
        return warning(
            1, "only SGLang reads this name, from a folder such as configs/triton_3_8_0"
        )
