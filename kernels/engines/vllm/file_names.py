"""The names of vLLM's config files, and what they say about a layer. Imports no torch."""

import re
from dataclasses import dataclass, replace

from moetune.kernels.shapes import PER_1X128, PER_32X32, PER_64X64, MoeShape

# The quantisations that read a file, by the `dtype` in its name, the likeliest first.
QUANTS_OF_DTYPE = {
    None: ("bf16", "fp16", "int8_token", "int8_tensor"),
    "fp8_w8a8": ("fp8_tensor", "fp8_token"),
    "int4_w4a16": ("int4_w",),
    "int8_w8a16": ("int8_w",),
}
FLYDSL = ",backend=flydsl"
# vLLM asks for these too, but no backend tunes their kernels.
_OTHER_DTYPES = ("fp8_w8a16", "float32")
_FP8_BLOCKS = {(128, 128): PER_1X128, (64, 64): PER_64X64, (32, 32): PER_32X32}
# By a word of the card's name.
_ARCHITECTURES = {
    "sm_80": r"A100|A800|A30",
    "sm_89": r"L4|L20|L40S?|4090",
    "sm_90": r"G?H100|G?H200|H800|H20",
    "sm_100": r"G?B200",
    "sm_103": r"G?B300",
    "gfx942": r"MI3[02]\d[AX]?",
    "gfx950": r"MI35\dX?",
}
_NAME = re.compile(
    r"E=(?P<expert>\d{1,9}),N=(?P<inter_dim>\d{1,9}),device_name=(?P<device>.{1,200}?)"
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
        return ("fp8_block",) if self.dtype == "fp8_w8a8" and self.block in _FP8_BLOCKS else ()

    @property
    def drives_both_gemms(self) -> bool:
        """A `_down` file is for the second GEMM alone, and Intel's cards have other settings."""
        return not self.is_down and not self.device.startswith("Intel")

    def layer(self) -> MoeShape:
        """The likeliest layer of a name that has `quants`, with 1 for the sizes that it lacks."""
        layer = MoeShape(1, 1, self.inter_dim, self.expert, 1).with_quant(self.quants[0])
        return replace(layer, q_type=_FP8_BLOCKS[self.block]) if self.block else layer

    def why_unasked(self, written: str | None = None) -> str | None:
        """Why vLLM's loader never asks for this name, as it is `written`, if it never does."""
        never = "vLLM never asks for"
        if "per_channel_quant" in self.rest or re.search(r"\[\d+, \d", written or ""):
            return f"{never} this name, which is spelled as SGLang's files are"
        if self.rest == FLYDSL:
            return "only vLLM's FlyDSL kernel reads this file, which no backend tunes"
        if self.rest:
            return f"{never} a name with {self.rest[1:]!r:.60}"
        if self.dtype not in (*QUANTS_OF_DTYPE, *_OTHER_DTYPES):
            known = ", ".join(filter(None, (*QUANTS_OF_DTYPE, *_OTHER_DTYPES)))
            return (
                f"{never} dtype={self.dtype:.40}: it writes one of {known}, "
                "and no dtype for bf16, fp16 and int8 W8A8"
            )
        if self.block and (0 in self.block or not (self.dtype or "").startswith("fp8")):
            return f"{never} this block_shape: only the names of block FP8 have one"
        if self.is_down and (self.dtype, self.block) != ("fp8_w8a8", (128, 128)):
            return f"{never} a _down file, except for FP8 in blocks of 128"
        if not (self.expert and self.inter_dim):
            return f"{never} a size of 0"
        if (spelled := str(replace(self, device=device_name(self.device)))) != (
            written or str(self)
        ):
            return f"{never} this name; it would spell it {spelled}"
        return None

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


def arch_of(device: str) -> str:
    """The architecture of a card as a file names it, or "" if it is not known."""
    words = re.split(r"[_-]", device)
    found = (
        arch
        for arch, names in _ARCHITECTURES.items()
        if any(re.fullmatch(names, word) for word in words)
    )
    return next(found, "")
