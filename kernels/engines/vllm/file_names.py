"""How vLLM spells the names of its config files. Imports no torch."""

import re

from moetune.kernels.backends.json_configs.naming import QUANTS_OF_DTYPE, FileName, Naming
from moetune.kernels.shapes import MoeShape

NAMING = Naming(title="vLLM", backend="vllm", hit_line=b"Using configuration from")


def file_name(shape: MoeShape, card: str) -> FileName:
    """The file that vLLM asks for to run `shape` on the card of that name."""
    block = (shape.quant_block, shape.quant_block) if shape.quant == "fp8_block" else None
    return FileName(shape.expert, shape.inter_dim, device_name(card), dtype_name(shape), block)


def spelled(name: FileName) -> str:
    dtype = f",dtype={name.dtype}" if name.dtype else ""
    block = f",block_shape=[{name.block[0]},{name.block[1]}]" if name.block else ""
    ending = dtype + block + name.rest + ("_down" if name.is_down else "")
    return f"E={name.expert},N={name.inter_dim},device_name={name.device}{ending}.json"


def dtype_name(shape: MoeShape) -> str | None:
    if shape.quant == "fp8_block":
        return "fp8_w8a8"
    return next((name for name, quants in QUANTS_OF_DTYPE.items() if shape.quant in quants), None)


def device_name(card: str) -> str:
    """A card's name as vLLM spells it. Every kind of H200 shares one."""
    name = re.sub(r"[\s/]+", "_", card)
    return "NVIDIA_H200" if "H200" in name.split("_") else name
