"""How the names of SGLang's config files differ from the common spelling."""

import re
from dataclasses import replace

from moetune.kernels.backends.json_configs.naming import FileName, Naming
from moetune.kernels.backends.logs import MissingFile


class SglangNaming(Naming):
    title = "SGLang"
    backend = "vllm"  # SGLang has no backend, and `Sglang.refusals` warns of this one's files.
    hit_line = b"Using MoE kernel config from"
    own_spelling = re.compile(
        r"/triton_\d+_\d+_\d+/|/sglang/|block_shape=\[\d+, \d|per_channel_quant"
    )

    def missing_file(self, name: FileName) -> MissingFile:
        """SGLang names int8 and per-channel scales, and gives int4's width in bytes."""
        file = super().missing_file(name)
        quants = ("int8_token",) if name.dtype == "int8_w8a8" and not file.block else file.quants
        if "per_channel_quant=True" in name.rest:
            quants = tuple(quant for quant in quants if quant.endswith("_token")) or quants
        width = name.inter_dim * (2 if name.dtype == "int4_w4a16" else 1)
        return replace(file, quants=quants, inter_dim=width)


NAMING = SglangNaming()
