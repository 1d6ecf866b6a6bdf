"""The compile-time constants of a layer and of its GEMMs. Token counts are not among them."""

from dataclasses import dataclass, field

from moetune.kernels.ops.chips import Chip
from moetune.kernels.shapes import BF16, FP16, MoeShape, activation_columns, quant_columns
from moetune.kernels.specs import ACTIVATIONS, FORMATS, UNNAMED_FORMAT, Activation, WeightFormat

# The columns that prepacked weights keep together, with their scales.
CHUNK = 128
# The zeroed counters that the sort leaves for the queue of each persistent stage.
QUEUE_COUNTERS = 512


def prepacks(quant: str, chip: Chip) -> bool:
    """Whether `prepare` gives such weights the prepacked layout, which `layouts` draws."""
    return FORMATS.get(quant, UNNAMED_FORMAT).four_bit and chip.has_packed_bf16


@dataclass(frozen=True)
class LayerSpec:
    """What a layer's kernels are compiled for.

    `block` is how many weights along K share a scale. Left out, it is the format's usual.
    `interleaved` is for 16-bit weights whose gate and up rows alternate. It is in no table's key.
    `format` is the record that `quant` names.
    """

    model_dim: int
    inter_dim: int
    experts: int
    topk: int
    quant: str
    act: Activation = field(default=ACTIVATIONS["silu"], hash=False)
    gated: bool = True
    doweight_stage1: bool = False
    fp16: bool = False
    block: int = 0
    interleaved: bool = False
    # As a field it is in the repr, and so in Triton's cache key. Hashing records slows a launch.
    format: WeightFormat = field(init=False, compare=False)

    def __post_init__(self) -> None:
        weights = FORMATS.get(self.quant, UNNAMED_FORMAT)
        if self.interleaved and not (weights.unquantised and self.gated):
            raise ValueError("only gated 16-bit weights may be interleaved")
        vars(self).update(format=weights, block=self.block or weights.usual_block)

    @classmethod
    def of(cls, shape: MoeShape) -> "LayerSpec":
        return cls(
            model_dim=shape.model_dim,
            inter_dim=shape.inter_dim,
            experts=shape.expert,
            topk=shape.topk,
            quant=str(shape.quant),
            act=shape.act,
            gated=bool(shape.use_g1u1),
            doweight_stage1=bool(shape.doweight_stage1),
            fp16=shape.dtype == FP16,
            block=shape.quant_block,
        )

    def shape(self, token: int, global_experts: int) -> MoeShape:
        """The shape of a call with so many tokens, which choose among so many experts."""
        dtype = FP16 if self.fp16 else BF16
        return MoeShape(
            token=token,
            model_dim=self.model_dim,
            inter_dim=self.inter_dim,
            expert=self.experts,
            topk=self.topk,
            use_g1u1=int(self.gated),
            doweight_stage1=int(self.doweight_stage1),
            # With no expert map, a rank may still hold fewer experts than a token chooses.
            ep=-(-max(global_experts, self.topk) // self.experts),
            **activation_columns(self.act),
            **quant_columns(self.quant, dtype, self.block),  # type: ignore[arg-type]
        )

    def prepacks(self, chip: Chip) -> bool:
        return prepacks(self.quant, chip)

    def gemm(
        self,
        stage: int,
        prepacked: bool = False,
        non_temporal: bool = False,
        scale_words: int = 1,
        scale_tile: tuple[int, int] = (0, 0),
    ) -> "GemmSpec":
        if stage == 1:
            sizes = self.inter_dim, self.model_dim, self.gated
        else:
            sizes = self.model_dim, self.inter_dim, False
        layout = scale_words, scale_tile, self.interleaved and stage == 1
        return GemmSpec(*sizes, self.format, self.block, prepacked, non_temporal, *layout)


@dataclass(frozen=True)
class GemmSpec:
    """One GEMM: `[tokens, k]` times an expert's `[rows, k]`, transposed, giving `n` columns."""

    n: int
    k: int
    gated: bool
    format: WeightFormat = field(hash=False)  # Hashing it would slow every launch.
    block: int
    prepacked: bool = False
    non_temporal: bool = False
    # The 32-bit words that hold the scales of one chunk of a row of prepacked weights.
    scale_words: int = 1
    # The rows and columns that share a scale, in FP8 whose scales may be coarser than `block`:
    # one for a whole expert, or blocks that are narrow along one axis only. Otherwise zeros.
    scale_tile: tuple[int, int] = (0, 0)
    interleaved: bool = False

    @property
    def halves(self) -> int:
        return 1 + self.gated

    @property
    def rows(self) -> int:
        return self.halves * self.n

    @property
    def has_one_scale(self) -> bool:
        """Whether `row_scales` has one scale for all of an expert's rows."""
        return self.scale_tile == (self.rows, self.k)

    @property
    def scale_height(self) -> int:
        return self.scale_tile[0] or self.block

    @property
    def scale_width(self) -> int:
        return self.scale_tile[1] or self.block

    @property
    def block_fp8(self) -> bool:
        """Whether each square tile of FP8 weights has a scale, so that each step is scaled."""
        return self.format.fp8_scaling == "tile"

    @property
    def weight_bytes(self) -> float:
        return 0.5 if self.format.four_bit else self.activation_bytes

    @property
    def weights_per_load(self) -> int:
        return int(16 / self.weight_bytes)

    @property
    def activation_bytes(self) -> int:
        return 1 if self.format.fp8 else 2

    @property
    def chunk(self) -> int:
        """The depth of one dot, where the scales fix it. It is 0 where the tile's depth does."""
        return CHUNK if self.prepacked else self.block if self.block_fp8 else 0

    @property
    def chunks(self) -> int:
        """The chunks in a row of prepacked weights."""
        return -(-self.k // CHUNK)

    @property
    def narrow_blocks(self) -> bool:
        """Whether it is block FP8 with blocks below 128, of which a tile may span several."""
        return self.block_fp8 and self.block < CHUNK
