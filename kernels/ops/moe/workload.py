"""One call's work, for which the tuning code chooses kernels."""

from dataclasses import dataclass

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import LayerSpec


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
