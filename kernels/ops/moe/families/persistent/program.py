"""What a persistent kernel is compiled for, and the sizes that follow from it."""

from dataclasses import dataclass, replace

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tiling import MOST_ACCUMULATORS
from moetune.kernels.ops.moe.variants import GemmVariant

CONSUMERS = 2
SLAB_ROWS = 64
# The widest row that a swizzle of shared memory spans.
PANEL_BYTES = 128
LEAST_STAGING_BYTES, MOST_STAGING_BYTES = 4096, 16384
# For barriers, alignment and the compiler's own use.
SPARE_BYTES = 1024
# Each K split of a tile must take longer than adding up the splits' sums does.
MOST_K_SPLITS, LEAST_K_SPLIT_STEPS = 8, 6
# The most K splits in a launch, for each SM.
K_SPLIT_WAVES = 2


def step_depth(gemm: GemmSpec) -> int:
    return gemm.chunk or PANEL_BYTES // gemm.activation_bytes


@dataclass(frozen=True)
class Program:
    layer: LayerSpec
    gemm: GemmSpec
    tile: GemmVariant
    chip: Chip
    consumer: int = 0

    @property
    def second(self) -> "Program":
        """The program as its second consumer sees it."""
        return replace(self, consumer=1)

    @property
    def heights(self) -> tuple[int, ...]:
        """Zero, and then the heights for which the kernel has code. A block takes the lowest."""
        main = self.tile.main_band
        lower = [main // part for part in (4, 2, 1) if main >= 16 * part]
        return tuple(sorted({0, *lower, self.tile.block_m}))

    @property
    def first_row(self) -> int:
        return self.consumer * self.width // CONSUMERS

    @property
    def width(self) -> int:
        """The weight rows of a tile."""
        return self.gemm.halves * self.tile.block_n

    @property
    def slabs(self) -> int:
        """How many MMAs high a consumer's weights are."""
        return self.width // CONSUMERS // SLAB_ROWS

    @property
    def columns(self) -> int:
        """The output columns of one slab."""
        return SLAB_ROWS // self.gemm.halves

    @property
    def tiles(self) -> int:
        return -(-self.gemm.n // self.tile.block_n)

    @property
    def steps(self) -> int:
        return -(-self.gemm.k // self.tile.block_k)

    @property
    def panel_depth(self) -> int:
        return PANEL_BYTES // self.activation_bytes

    @property
    def activation_bytes(self) -> int:
        return 1 if self.tile.fp8 else self.gemm.activation_bytes

    @property
    def panels(self) -> int:
        return self.tile.block_k // self.panel_depth

    @property
    def staged_tokens(self) -> int:
        """How many tokens a consumer transposes at a time, in what the stages leave free."""
        room = (self.chip.shared_bytes - self.shared_bytes) // CONSUMERS + LEAST_STAGING_BYTES
        staging = min(1 << max(room, LEAST_STAGING_BYTES).bit_length() - 1, MOST_STAGING_BYTES)
        return min(staging // (2 * self.columns), self.tile.main_band)

    @property
    def shared_bytes(self) -> int:
        """The least shared memory that the program needs."""
        tile, gemm = self.tile, self.gemm
        stage = tile.block_k * (
            self.width * gemm.weight_bytes + tile.block_m * self.activation_bytes
        )
        stage += 4 * self.scale_count
        stage += 4 * tile.block_m * self.has_step_scales
        vectors = 1 + self.has_token_scales + self.is_weighted_last
        mailbox = 2 * 4 * vectors * (1 << (tile.block_m - 1).bit_length())
        return (
            int(tile.num_stages * stage) + mailbox + CONSUMERS * LEAST_STAGING_BYTES + SPARE_BYTES
        )

    @property
    def fits(self) -> bool:
        """Whether the chip has the memory and the registers. Block FP8 holds one more slab."""
        sums = (self.slabs + self.has_step_scales) * self.tile.block_m * SLAB_ROWS // 128
        return sums <= MOST_ACCUMULATORS and self.shared_bytes <= self.chip.shared_bytes

    @property
    def most_k_splits(self) -> int:
        if self.tile.repeat > 1:
            return 1
        return min(max(self.steps // LEAST_K_SPLIT_STEPS, 1), MOST_K_SPLITS)

    @property
    def k_split_capacity(self) -> int:
        return K_SPLIT_WAVES * self.chip.cu_num

    @property
    def counter_count(self) -> int:
        """The queue's counters: one for the items, and one a consumer for each split tile."""
        return 1 + CONSUMERS * self.chip.cu_num

    @property
    def keeps_tokens(self) -> bool:
        """Whether the token tiles can stay in shared memory across an item's column tiles."""
        return self.tile.repeat > 1 and self.tile.num_stages % self.steps == 0

    @property
    def is_ping_pong(self) -> bool:
        """Whether the consumers take turns, which pays where the tensor cores bound a step."""
        return self.tile.block_m >= 128 and not (self.has_step_scales or self.tile.fp8)

    @property
    def scale_count(self) -> int:
        """The words of a step's weight scales. Block FP8 has one for each half of the tile."""
        return self.gemm.scale_words * self.width if self.gemm.prepacked else CONSUMERS

    @property
    def has_step_scales(self) -> bool:
        return self.gemm.block_fp8

    @property
    def has_token_scales(self) -> bool:
        """Whether each token's sums are multiplied before the bias is added."""
        is_weighted_early = self.tile.stage == 1 and self.layer.doweight_stage1
        return (
            is_weighted_early or self.tile.fp8 or self.gemm.format.fp8_scaling in ("row", "tensor")
        )

    @property
    def is_weighted_last(self) -> bool:
        """Whether each token's result takes its routing weight, or an atomic sum's scale."""
        return self.tile.stage == 2 and (self.tile.atomic or not self.layer.doweight_stage1)

    @property
    def producer_registers(self) -> int:
        return 56 if self.tile.block_m <= 160 else 72

    @property
    def consumer_registers(self) -> int:
        return (504 - self.producer_registers) // CONSUMERS
