"""SGLang: the keys that it asks for, and the names of its config files."""

import re
from dataclasses import replace
from typing import ClassVar

from moetune.kernels.backends.json_configs.naming import FileName, Naming
from moetune.kernels.backends.logs import MissingFile
from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import Rule
from moetune.kernels.engines.sglang.keys import NO_TRITON_FILES, aiter_key


class SglangNaming(Naming):
    def missing_file(self, name: FileName) -> MissingFile:
        """SGLang names int8 and per-channel scales, and gives int4's width in bytes."""
        file = super().missing_file(name)
        quants = ("int8_token",) if name.dtype == "int8_w8a8" and not file.block else file.quants
        if "per_channel_quant=True" in name.rest:
            quants = tuple(quant for quant in quants if quant.endswith("_token")) or quants
        width = name.inter_dim * (2 if name.dtype == "int4_w4a16" else 1)
        return replace(file, quants=quants, inter_dim=width)


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    log_signs = re.compile(
        rb"\[\d{4}-\d\d-\d\d [\d:.]{8,15}(?: [A-Z]{2}\d{1,4}){1,5}\]"
        rb"|server_args=ServerArgs\(|/sglang/"
    )
    spreads_remainder = False
    splits_both_ways = True
    refusals: ClassVar = {"vllm": NO_TRITON_FILES}
    naming = SglangNaming(
        title,
        backend="vllm",  # SGLang has no backend, and `refusals` warns of this one's files.
        hit_line=b"Using MoE kernel config from",
        own_spelling=re.compile(
            r"/triton_\d+_\d+_\d+/|/sglang/|block_shape=\[\d+, \d|per_channel_quant"
        ),
    )

    def rule(self, backend: str) -> Rule | None:
        return aiter_key if backend == "aiter" else None

    def usual_backend(self, arch: str | None) -> str:
        return "aiter"


ENGINE = Sglang()
