"""The names of JSON config files, and what they say about a layer. Imports no torch."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

from moetune.kernels.backends.logs import MissingFile
from moetune.kernels.shapes import PER_1X128, PER_32X32, PER_64X64, MoeShape
from moetune.kernels.specs import FORMATS

# The quantisations that read a file, by the `dtype` in its name, the likeliest first.
QUANTS_OF_DTYPE = {
    None: ("bf16", "fp16", "int8_token", "int8_tensor"),
    "fp8_w8a8": ("fp8_tensor", "fp8_token"),
    "int4_w4a16": ("int4_w",),
    "int8_w8a16": ("int8_w",),
}
# These run on emulated kernels, which ask for a 16-bit layer's file.
_EMULATED = tuple(f.name for f in FORMATS.values() if f.microscaled or f.weights == "fp4")
FP8_BLOCKS = {(128, 128): PER_1X128, (64, 64): PER_64X64, (32, 32): PER_32X32}
# The words of a card's name that tell its architecture.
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
    """A file's name in parts. `rest` holds any further `,key=value` pairs."""

    expert: int
    inter_dim: int
    device: str
    dtype: str | None = None
    block: tuple[int, int] | None = None
    rest: str = ""
    is_down: bool = False

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        """The parts of a name in any engine's spelling, or None if it is no such name."""
        parts = _NAME.fullmatch(name)
        if parts is None:
            return None
        block = (int(parts["rows"]), int(parts["columns"])) if parts["rows"] else None
        sizes = int(parts["expert"]), int(parts["inter_dim"])
        rest, is_down = parts["rest"], bool(parts["down"])
        return cls(*sizes, parts["device"], parts["dtype"], block, rest, is_down)

    @property
    def width(self) -> int:
        """The experts' width, which `inter_dim` need not count in values."""
        return self.inter_dim

    @property
    def quants(self) -> tuple[str, ...]:
        """The quantisations that read this file, the likeliest first."""
        if self.block is None:
            return QUANTS_OF_DTYPE.get(self.dtype, ())
        return ("fp8_block",) if self.dtype == "fp8_w8a8" and self.block in FP8_BLOCKS else ()

    @property
    def drives_both_gemms(self) -> bool:
        """False for a `_down` file, and for Intel's cards, whose kernel has other settings."""
        return not self.is_down and not self.device.startswith("Intel")

    def layer(self) -> MoeShape:
        """The likeliest layer of a name that has `quants`, with 1 for the sizes that it lacks."""
        layer = MoeShape(1, 1, self.width, self.expert, 1).with_quant(self.quants[0])
        return replace(layer, q_type=FP8_BLOCKS[self.block]) if self.block else layer

    def distance(self, other: "FileName") -> float:
        """How unlike two files' layers are in size."""
        ratios = self.expert / other.expert, self.inter_dim / other.inter_dim
        return sum(abs(math.log(ratio)) for ratio in ratios)

    @cached_property
    def is_nvidia(self) -> bool:
        brands = ("NVIDIA", "Tesla", "Quadro", "GeForce", "GRID")
        return self.device.startswith(brands) or self.arch.startswith("sm_")

    @cached_property
    def arch(self) -> str:
        """The card's architecture, or "" if it is not known."""
        words = re.split(r"[_-]", self.device)
        for arch, names in _ARCHITECTURES.items():
            if any(re.fullmatch(names, word) for word in words):
                return arch
        return ""


@dataclass(frozen=True)
class Naming:
    """How one engine names its config files, and logs that it found one."""

    title: str
    backend: str  # the one that tunes files of this kind
    hit_line: bytes  # the words before the path of a file that was found
    # What only this engine has in a file's name or path.
    own_spelling: re.Pattern[str] | None = None
    name_type: type[FileName] = FileName

    def spells(self, path: str) -> bool:
        return bool(self.own_spelling and self.own_spelling.search(path))

    def missing_file(self, name: FileName) -> MissingFile:
        """What is known of the layer for which the engine sought this file."""
        block = name.block[1] if name.block else 0
        return MissingFile(
            engine=self.title,
            expert=name.expert,
            inter_dim=name.width,
            quants=name.quants if name.dtype else name.quants + _EMULATED,
            quant_words=(name.dtype or "no dtype") + (f" in blocks of {block}" if block else ""),
            block=block,
            backend=self.backend,
        )
