"""How SGLang spells the names of its config files, and where it seeks them. Imports no torch."""

import math
import re
from dataclasses import dataclass, replace

from moetune.kernels.backends.json_configs.configs import block_shape
from moetune.kernels.backends.json_configs.naming import FP8_BLOCKS, FileName, Naming
from moetune.kernels.shapes import MoeShape

PER_CHANNEL = ",per_channel_quant=True"
# The quantisations that read a file, by the `dtype` in its name and what follows its block.
_QUANTS = {
    (None, ""): ("bf16", "fp16"),
    ("fp8_w8a8", ""): ("fp8_tensor",),
    ("fp8_w8a8", PER_CHANNEL): ("fp8_token",),
    ("int8_w8a8", PER_CHANNEL): ("int8_token",),
    ("int4_w4a16", ""): ("int4_w",),
    ("int8_w8a16", ""): ("int8_w",),
}
LEAST_BLOCK = 32  # the depth of an FP8 matrix instruction
# Files lie in `configs/triton_3_8_0/`, after the Triton that they were tuned for.
CONFIGS = "configs"
VERSION_FOLDER = re.compile(r"triton_(\d{1,9}(?:_\d{1,9})*)")


@dataclass(frozen=True)
class SglangName(FileName):
    @property
    def width(self) -> int:
        """The name counts int4's width in bytes."""
        return self.inter_dim * (2 if self.dtype == "int4_w4a16" else 1)

    @property
    def quants(self) -> tuple[str, ...]:
        if self.block is None:
            return _QUANTS.get((self.dtype, self.rest), ())
        rows, columns = self.block
        is_fp8 = (self.dtype, self.rest) == ("fp8_w8a8", "") and (columns, columns) in FP8_BLOCKS
        fits = LEAST_BLOCK <= rows == math.gcd(columns, self.inter_dim)
        return ("fp8_block",) if is_fp8 and fits else ()

    @property
    def drives_both_gemms(self) -> bool:
        """A `_down` file's entries have the form of any other's."""
        return True

    def layer(self) -> MoeShape:
        square = self.block and (self.block[1], self.block[1])
        layer = MoeShape(1, 1, self.width, self.expert, 1).with_quant(self.quants[0])
        return replace(layer, q_type=FP8_BLOCKS[square]) if square else layer


NAMING = Naming(
    title="SGLang",
    backend="sglang",
    hit_line=b"Using MoE kernel config from",
    own_spelling=re.compile(
        r"/triton_\d+_\d+_\d+[^/]*/E=|block_shape=\[\d+, \d|per_channel_quant"
    ),
    name_type=SglangName,
)


def file_name(shape: MoeShape, card: str) -> SglangName:
    """The file that SGLang asks for to run `shape`'s first GEMM on the card of that name."""
    is_block = shape.quant == "fp8_block"
    quant = "fp8_tensor" if is_block else shape.quant
    dtype, rest = next((key for key, quants in _QUANTS.items() if quant in quants), (None, ""))
    block = (finer_block(shape), shape.quant_block) if is_block else None
    width = shape.inter_dim // (2 if shape.format.four_bit else 1)
    return SglangName(shape.expert, width, card.replace(" ", "_"), dtype, block, rest)


def spelled(name: FileName) -> str:
    dtype = f",dtype={name.dtype}" if name.dtype else ""
    block = f",block_shape={list(name.block)}" if name.block else ""
    ending = dtype + block + name.rest + ("_down" if name.is_down else "")
    return f"E={name.expert},N={name.inter_dim},device_name={name.device}{ending}.json"


def down_file(up_file: str) -> str:
    return f"{up_file.removesuffix('.json')}_down.json"


def version_of(folder: str) -> tuple[int, ...]:
    """The Triton version in a folder's name, or () if it has none that SGLang can read."""
    match = VERSION_FOLDER.fullmatch(folder)
    return tuple(map(int, match[1].split("_"))) if match else ()


def finer_block(shape: MoeShape) -> int:
    """The block along the experts' width. SGLang splits blocks in which a rank's share ends."""
    is_split = shape.quant == "fp8_block"
    return math.gcd(shape.quant_block, shape.inter_dim) if is_split else shape.quant_block


def block_shapes(shape: MoeShape) -> tuple[list[int] | None, list[int] | None]:
    """The rows and columns that share a scale, in w1 and in w2."""
    block, finer = block_shape(shape), finer_block(shape)
    if finer == shape.quant_block:
        return block, block
    return [finer, shape.quant_block], [shape.quant_block, finer]
