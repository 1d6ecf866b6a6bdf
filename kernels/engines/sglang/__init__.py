"""SGLang: the keys that it asks for, and the names of its config files."""

import re
from typing import ClassVar

from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import Rule
from moetune.kernels.engines.sglang.file_names import NAMING
from moetune.kernels.engines.sglang.keys import NO_TRITON_FILES, aiter_key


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
    naming = NAMING

    def rule(self, backend: str) -> Rule | None:
        return aiter_key if backend == "aiter" else None

    def usual_backend(self, arch: str | None) -> str:
        return "aiter"


ENGINE = Sglang()
