"""The names of vLLM's config files, and what they say about a layer. Imports no torch."""

import re
from dataclasses import dataclass

from moetune.kernels.shapes import MoeShape

# The quantisations that read a file, by the `dtype` in its name, the likeliest first.
QUANTS_OF_DTYPE = {
    None: ("bf16", "fp16", "int8_token", "int8_tensor"),
    "fp8_w8a8": ("fp8_tensor", "fp8_token"),
    "int4_w4a16": ("int4_w",),
    "int8_w8a16": ("int8_w",),
}
_NAME = re.compile(
    r"E=(?P<expert>\d{1,9}),N=(?P<inter_dim>\d{1,9}),device_name=(?P<device>.+?)"
    r"(?:,dtype=(?P<dtype>[^,]+?))?"
    r"(?:,block_shape=\[(?P<rows>\d{1,9}), ?(?P<columns>\d{1,9})\])?"
    r"(?P<rest>(?:,[a-z_]+=[^,]+?)*)(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class FileName:
    """A file's name in parts. `rest` is whatever vLLM's Triton loader never puts there."""

    expert: int
    inter_dim: int
    device: str
    dtype: str | None = None
    block: tuple[int, int] | None = None
    rest: str = ""
    is_down: bool = False

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        """Reads SGLang's spelling too. Such a name differs from `str` of the result."""
        parts = _NAME.fullmatch(name)
        if parts is None:
            return None
        block = (int(parts["rows"]), int(parts["columns"])) if parts["rows"] else None
        sizes = int(parts["expert"]), int(parts["inter_dim"])
        rest, is_down = parts["rest"], bool(parts["down"])
        return cls(*sizes, parts["device"], parts["dtype"], block, rest, is_down)

    @classmethod
    def of(cls, shape: MoeShape, card: str) -> "FileName":
        """The file that vLLM asks for to run `shape` on the card of that name."""
        block = (shape.quant_block, shape.quant_block) if shape.quant == "fp8_block" else None
        return cls(shape.expert, shape.inter_dim, device_name(card), dtype_name(shape), block)

    @property
    def quants(self) -> tuple[str, ...]:
        """The quantisations that read this file, the likeliest first."""
        if self.block is None:
            return QUANTS_OF_DTYPE.get(self.dtype, ())
        return ("fp8_block",) if self.dtype == "fp8_w8a8" else ()

    def __str__(self) -> str:
        dtype = f",dtype={self.dtype}" if self.dtype else ""
        block = f",block_shape=[{self.block[0]},{self.block[1]}]" if self.block else ""
        ending = f"{dtype}{block}{self.rest}{'_down' * self.is_down}"
        return f"E={self.expert},N={self.inter_dim},device_name={self.device}{ending}.json"


def dtype_name(shape: MoeShape) -> str | None:
    if shape.quant == "fp8_block":
        return "fp8_w8a8"
    return next((name for name, quants in QUANTS_OF_DTYPE.items() if shape.quant in quants), None)


def device_name(card: str) -> str:
    """A card's name as vLLM spells it. Every kind of H200 shares one."""
    name = re.sub(r"[\s/]+", "_", card)
    return "NVIDIA_H200" if "H200" in name.split("_") else name
