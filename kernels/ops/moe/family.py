"""The record behind which a kernel family keeps its rules, variants, starts and launch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tiling import tile_features
from moetune.kernels.ops.moe.variants import GemmVariant, Stages

# The group of the kernels that read and write the same sorted rows, so that any two pair up.
SORTED = "sorted"
# Pairs of kernel names, best first, by the largest block_m that they serve. `{}` is the block_m.
StartTable = Mapping[int, tuple[tuple[str, str], ...]]


@dataclass(frozen=True)
class Workload:
    """A batch of tokens for a layer on a chip. The weights are `prepacked`, or else plain."""

    layer: LayerSpec
    chip: Chip
    prepacked: bool
    tokens: int
    global_experts: int

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.layer.topk / self.global_experts

    @property
    def is_measured(self) -> bool:
        """Whether the starts and the cost model were measured on this chip and weight layout."""
        return self.chip.hopper and self.prepacked == self.layer.format.four_bit

    @property
    def has_eight_row_mma(self) -> bool:
        """Whether to offer the kernels that multiply prepacked weights by 8 rows of input.

        Before 3.8, Triton shuffles such a product's weights between lanes, at 50% more work.
        """
        if not (self.prepacked and self.chip.has_wgmma):
            return False
        import triton

        return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)


@dataclass(frozen=True)
class Family:
    """A family of GEMM kernels. Each refusal gives its reason, or None if all is well."""

    # What its kernel names call it.
    names: tuple[str, ...]
    # Its variants, for a workload, a stage and a block_m, by their group in the search space.
    # Stages pair only within a group.
    variants: Mapping[str, Callable[[Workload, int, int], tuple[GemmVariant, ...]]]
    # Why a variant would be wrong on a GEMM and a chip, or would read out of bounds.
    refusal: Callable[[GemmVariant, GemmSpec, Chip], str | None]
    # The pairs that a search begins with, for a workload and a block_m.
    starts: Callable[[Workload, int], list[Stages]]
    # The module with `gate_up(call) -> Rows` and `down(call, hidden)`. It may import Triton.
    launch_module: str
    # Why a stage 1 and a stage 2, of which one or both are this family's, cannot run together.
    pair_refusal: Callable[[GemmVariant, GemmVariant], str | None] = lambda gate_up, down: None
    # Whether its starts come before other families', for a workload and a block_m.
    leads: Callable[[Workload, int], bool] = lambda workload, block_m: False
    # The numbers by which the search judges how alike two variants are.
    features: Callable[[GemmVariant, GemmSpec, Chip], dict[str, float]] = tile_features
    # A variant without its run-time arguments. Equal ones share machine code.
    compiled: Callable[[GemmVariant], GemmVariant] = GemmVariant.compiled
    takes_ksplit: bool = False
    # Whether a variant loads weights through a software pipeline.
    is_pipelined: Callable[[GemmVariant], bool] = lambda tile: True
    # The family that runs its tiles in a fixed order, if it can only sum atomically itself.
    fixed_order_twin: str | None = None


def starts_in(table: StartTable, block_m: int) -> list[Stages]:
    """A table's pairs for one block_m."""
    return [
        Stages(
            GemmVariant.parse(f"moetune_moe1_{gate_up.format(block_m)}"),
            GemmVariant.parse(f"moetune_moe2_{down.format(block_m)}_reduce"),
        )
        for gate_up, down in table[min(size for size in table if size >= block_m)]
    ]
