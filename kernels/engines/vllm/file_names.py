"""How vLLM spells the names of its config files. Imports no torch."""

import re
from dataclasses import replace

from moetune.kernels.backends.json_configs.naming import QUANTS_OF_DTYPE, FileName, Naming
from moetune.kernels.shapes import MoeShape

# vLLM asks for the last two as well, but no backend tunes their kernels.
_DTYPES = (*QUANTS_OF_DTYPE, "fp8_w8a16", "float32")


class VllmNaming(Naming):
    title = "vLLM"
    backend = "vllm"
    hit_line = b"Using configuration from"


NAMING = VllmNaming()


def file_name(shape: MoeShape, card: str) -> FileName:
    """The file that vLLM asks for to run `shape` on the card of that name."""
    block = (shape.quant_block, shape.quant_block) if shape.quant == "fp8_block" else None
    return FileName(shape.expert, shape.inter_dim, device_name(card), dtype_name(shape), block)


def spelled(name: FileName) -> str:
    dtype = f",dtype={name.dtype}" if name.dtype else ""
    block = f",block_shape=[{name.block[0]},{name.block[1]}]" if name.block else ""
    ending = dtype + block + name.rest + ("_down" if name.is_down else "")
    return f"E={name.expert},N={name.inter_dim},device_name={name.device}{ending}.json"


def other_reader(name: FileName) -> str | None:
    """The kernel that reads this file, if it is one whose entries have a form of their own."""
    if name.rest == ",backend=flydsl":
        return "FlyDSL"
    return "NVFP4 emulation" if name.dtype == "nvfp4_emulation" else None


def why_unasked(name: FileName, written: str) -> str | None:
    """Why vLLM's loader never asks for this name, as it is `written`, if it never does."""
    never = "vLLM never asks for"
    if kernel := other_reader(name):
        return f"only vLLM's {kernel} kernel reads this file, which no backend tunes"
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


def dtype_name(shape: MoeShape) -> str | None:
    if shape.quant == "fp8_block":
        return "fp8_w8a8"
    return next((name for name, quants in QUANTS_OF_DTYPE.items() if shape.quant in quants), None)


def device_name(card: str) -> str:
    """A card's name as vLLM spells it. Every kind of H200 shares one."""
    name = re.sub(r"[\s/]+", "_", card)
    return "NVIDIA_H200" if "H200" in name.split("_") else name
