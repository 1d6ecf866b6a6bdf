"""The compile-time constants of a layer and of its GEMMs. Token counts are not among them."""

from dataclasses import dataclass

from moetune.kernels.ops.chips import Chip
from moetune.kernels.shapes import (
    BF16,
    FOUR_BIT_QUANTS,
    FP16,
    MoeShape,
    quant_columns,
    usual_block,
)
from moetune.kernels.specs import FORMATS, KERNEL_ACTIVATIONS

# The columns that arranged weights keep together, with their scales.
CHUNK = 128
# The zeroed counters that the sort leaves for the queue of each persistent stage.
QUEUE_COUNTERS = 512
# The quantisations of MXFP4 weights whose activations are MX too: FP4, or FP8.
MX_ACTIVATIONS = ("mxfp4", "mxfp4_a8")
FP8_QUANTS = ("fp8_block", "fp8_token", "fp8_tensor")
ACT_TYPES = {name: each.act_type for name, each in KERNEL_ACTIVATIONS.items()}


def arranges(quant: str, chip: Chip) -> bool:
    """Whether prepared weights take the arranged layout."""
    return quant in FOUR_BIT_QUANTS and chip.has_packed_bf16


@dataclass(frozen=True)
class LayerSpec:
    """What a layer's kernels are compiled for. With a token bucket, it is a table's key.

    `block` is how many weights along K share a scale. Left out, it is the quantisation's usual.
    """

    model_dim: int
    inter_dim: int
    experts: int
    topk: int
    quant: str
    activation: str = "silu"
    gated: bool = True
    doweight_stage1: bool = False
    fp16: bool = False
    block: int = 0

    def __post_init__(self) -> None:
        if not self.block and self.quant in FORMATS:
            object.__setattr__(self, "block", usual_block(self.quant))

    @classmethod
    def of(cls, shape: MoeShape) -> "LayerSpec":
        sizes = shape.model_dim, shape.inter_dim, shape.expert, shape.topk
        flags = bool(shape.use_g1u1), bool(shape.doweight_stage1), shape.dtype == FP16
        return cls(*sizes, str(shape.quant), shape.activation, *flags, shape.quant_block)

    def shape(self, token: int, global_experts: int) -> MoeShape:
        """The shape of a call with so many tokens, which choose among so many experts."""
        dtype = FP16 if self.fp16 else BF16
        return MoeShape(
            *(token, self.model_dim, self.inter_dim, self.experts, self.topk),
            act_type=ACT_TYPES[self.activation],
            use_g1u1=int(self.gated),
            doweight_stage1=int(self.doweight_stage1),
            # With no expert map, a rank may still hold fewer experts than a token chooses.
            ep=-(-max(global_experts, self.topk) // self.experts),
            **quant_columns(self.quant, dtype, self.block),  # type: ignore[arg-type]
        )

    @property
    def quantises_activations(self) -> bool:
        return self.quant in (*MX_ACTIVATIONS, *FP8_QUANTS)

    @property
    def mx_activations(self) -> bool:
        return self.quant in MX_ACTIVATIONS

    @property
    def most_scale_words(self) -> int:
        """A bound on `GemmSpec.scale_words`, since a row serves INT4 with zero points too."""
        if self.quant not in FOUR_BIT_QUANTS:
            return 1
        return CHUNK // self.block // (1 if self.quant == "int4_w" else 4)

    def arranges(self, chip: Chip) -> bool:
        return arranges(self.quant, chip)

    def gemm(
        self, stage: int, arranged: bool = False, non_temporal: bool = False, scale_words: int = 1
    ) -> "GemmSpec":
        if stage == 1:
            sizes = self.inter_dim, self.model_dim, self.gated
        else:
            sizes = self.model_dim, self.inter_dim, False
        return GemmSpec(*sizes, self.quant, self.block, arranged, non_temporal, scale_words)


@dataclass(frozen=True)
class GemmSpec:
    """One GEMM: `[tokens, k]` times an expert's `[rows, k]`, transposed, giving `n` columns."""

    n: int
    k: int
    gated: bool
    quant: str
    block: int
    arranged: bool = False
    non_temporal: bool = False
    # The 32-bit words that hold the scales of one chunk of a row of arranged weights.
    scale_words: int = 1

    @property
    def halves(self) -> int:
        return 1 + self.gated

    @property
    def rows(self) -> int:
        return self.halves * self.n

    @property
    def four_bit(self) -> bool:
        return self.quant in FOUR_BIT_QUANTS

    @property
    def mx_activations(self) -> bool:
        return self.quant in MX_ACTIVATIONS

    @property
    def weight_bytes(self) -> float:
        return 0.5 if self.four_bit else self.activation_bytes

    @property
    def weights_per_load(self) -> int:
        return int(16 / self.weight_bytes)

    @property
    def activation_bytes(self) -> int:
        return 1 if self.quant in FP8_QUANTS else 2

    @property
    def chunk(self) -> int:
        """The columns that one dot spans whatever the tile's depth, if its scales fix them."""
        return CHUNK if self.arranged else self.block if self.quant == "fp8_block" else 0

    @property
    def narrow_blocks(self) -> bool:
        """Block FP8 in blocks below 128, which a tile's columns may span several of."""
        return self.quant == "fp8_block" and self.block < CHUNK
