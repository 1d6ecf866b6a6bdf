"""The weight formats, which users name with `quant`. kernels/quant packs and unpacks them."""

from dataclasses import dataclass
from typing import Literal

# The type of one value. "half" is the layer's own dtype, bf16 or fp16.
Element = Literal["half", "fp8", "int8", "fp4", "int4"]
# The weights that share a scale: an expert's whole matrix, one row of it, a group of `block`
# values along a row, or a tile of `block` rows by `block` columns.
Scaling = Literal["tensor", "row", "group", "tile"]


@dataclass(frozen=True)
class WeightFormat:
    """How a layer's weights are stored, and what each GEMM's input rows are quantised to.

    `blocks` are the numbers of values along K that may share a scale, the usual one first;
    0 stands for a whole row. A shape's own is `shape.quant_block`. Quantised activations have the
    weights' scaling, except that they have groups where the weights have tiles.
    `extras` are the fields of `quant.Scales` that the format has beside the scales themselves.
    """

    name: str
    weights: Element | None
    activations: Element = "half"
    scaling: Scaling | None = None
    blocks: tuple[int, ...] = (0,)
    scale_dtype: Literal["fp32", "e8m0", "e4m3"] = "fp32"
    extras: tuple[Literal["zero_points", "global_scale", "input_scale"], ...] = ()

    @property
    def usual_block(self) -> int:
        return self.blocks[0]

    @property
    def bits(self) -> int:
        """The width of one weight."""
        return 4 if self.four_bit else 8 if self.weights in ("fp8", "int8") else 16

    @property
    def unquantised(self) -> bool:
        """Whether the weights are bf16 or fp16, with no scales."""
        return self.weights == "half"

    @property
    def four_bit(self) -> bool:
        """Whether two weights share a byte: MXFP4, NVFP4 and INT4."""
        return self.weights in ("fp4", "int4")

    @property
    def microscaled(self) -> bool:
        """Whether the weights are MX: each 32 values share a power of two as their scale."""
        return self.scale_dtype == "e8m0"

    @property
    def mxfp4(self) -> bool:
        """Whether the weights are MXFP4. Such formats differ only in their activations."""
        return self.microscaled and self.weights == "fp4"

    @property
    def fp8(self) -> bool:
        """Whether weights and activations are FP8 with fp32 scales, which MXFP8 is not."""
        return self.weights == "fp8" and not self.microscaled

    @property
    def fp8_scaling(self) -> Scaling | None:
        """The `scaling` of an `fp8` format: "tensor", "row" or "tile". None for any other."""
        return self.scaling if self.fp8 else None

    @property
    def integer_weights_only(self) -> bool:
        """Whether INT4 or INT8 weights multiply 16-bit activations, as in GPTQ and AWQ."""
        return self.weights in ("int4", "int8") and not self.quantises_activations

    @property
    def quantises_activations(self) -> bool:
        return self.activations != "half"

    @property
    def mx_activations(self) -> bool:
        """Whether the activations are MX too. `activations` says whether FP4 or FP8."""
        return self.microscaled and self.quantises_activations


_FORMATS = (
    WeightFormat("bf16", "half"),
    WeightFormat("fp16", "half"),
    WeightFormat("fp8_block", "fp8", "fp8", "tile", (128, 64, 32)),
    WeightFormat("fp8_token", "fp8", "fp8", "row"),
    WeightFormat("fp8_tensor", "fp8", "fp8", "tensor", extras=("input_scale",)),
    WeightFormat("int8_token", "int8", "int8", "row"),
    WeightFormat("int8_tensor", "int8", "int8", "tensor"),
    WeightFormat("mxfp4", "fp4", "fp4", "group", (32,), "e8m0"),
    WeightFormat("mxfp4_a8", "fp4", "fp8", "group", (32,), "e8m0"),
    WeightFormat("mxfp4_w", "fp4", "half", "group", (32,), "e8m0"),
    WeightFormat("mxfp8", "fp8", "fp8", "group", (32,), "e8m0"),
    WeightFormat("nvfp4_w", "fp4", "half", "group", (16,), "e4m3", extras=("global_scale",)),
    WeightFormat("int4_w", "int4", "half", "group", (32, 64, 128, 0), extras=("zero_points",)),
    WeightFormat("int8_w", "int8", "half", "group", (0, 32, 64, 128)),
)
# Every format that a shape may name.
FORMATS = {each.name: each for each in _FORMATS}
# The formats that moetune's Triton kernels and `fused_moe` read.
KERNEL_FORMATS = {f.name: f for f in _FORMATS if f.unquantised or f.fp8 or f.four_bit}
# The format of a shape whose columns, as AITER's may, spell none of FORMATS. Every test is false.
UNNAMED_FORMAT = WeightFormat("", None)
