"""The batches on which our kernels run beside an engine's own, and how far the two may differ."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Plugin, Unsupported

# Each batch's tokens, and the root mean square that they give the activation's input. At 2 the
# activation is far from linear, so that gate and up differ. At 16 any clamp shows.
BATCHES = ((1, 2.0), (17, 16.0), (300, 2.0))
PADDED_ROWS = 3
# The mean relative error of a token's row. Each side rounds FP8 activations in its own way.
SIXTEEN_BIT_LIMIT, FP8_LIMIT = 0.02, 0.12
WORST_ROW_FACTOR = 3
ROUTING_LIMIT = 1e-3
# Logits this far apart never tie among a token's best, even in bf16.
LOGIT_STEP = 1 / 8
# How many experts' weights are read to estimate the layer's gain.
SAMPLED_EXPERTS = 4


class Batch(NamedTuple):
    """Tokens, their router logits, and a mask of the rows that only pad the batch."""

    x: Tensor
    logits: Tensor
    padding: Tensor


class Errors(NamedTuple):
    """The relative errors of our output's rows: their mean, and the largest."""

    mean: float
    worst: float
    limit: float

    @property
    def are_small(self) -> bool:
        return self.mean <= self.limit and self.worst <= WORST_ROW_FACTOR * self.limit

    def __str__(self) -> str:
        return (
            f"mean error {self.mean:.2%} (limit {self.limit:.0%}), "
            f"worst row {self.worst:.2%} (limit {WORST_ROW_FACTOR * self.limit:.0%})"
        )


class Outcome(NamedTuple):
    """What the self-check of `layer` found beside the engine's `stock` kernels.

    `routing_gap` is None where the engine routes. The seconds are the whole check's, the
    engine's part of those, and our warm-up's.
    """

    layer: str
    stock: str
    errors: Errors | None
    routing_gap: float | None
    seconds: tuple[float, float, float]

    def conclude(self, plugin: Plugin) -> None:
        """Logs the outcome, and raises Unsupported unless the two sides agree."""
        if self.errors is None:
            reason = f"{self.stock} gives only zeros, NaN or inf"
            raise Unsupported(f"the self-check cannot tell, as {reason}")
        found, gap = str(self.errors), self.routing_gap
        if gap is not None:
            found += (
                f", routing weights within {gap:.1e}"
                if gap < math.inf
                else ", other experts chosen"
            )
        agrees = self.errors.are_small and (gap is None or gap <= ROUTING_LIMIT)
        whole_s, stock_s, warm_up_s = self.seconds
        plugin.log.info(
            "%s",
            f"moetune: self-check of {self.layer} beside {self.stock} "
            f"{'passed' if agrees else 'failed'}: {found}; took {whole_s:.1f} s "
            f"({plugin.title}'s side {stock_s:.1f} s), and our warm-up {warm_up_s:.1f} s",
        )
        if not agrees:
            raise Unsupported(f"the self-check disagrees with {self.stock}: {found}")


def gain_of(factors: Sequence[Tensor], width: int) -> float:
    """About how much a GEMM enlarges rows of `width` values. `factors` multiply to its weights."""
    gain = math.sqrt(width * math.prod(each.float().square().mean().item() for each in factors))
    if not 0 < gain < math.inf:
        raise Unsupported("the self-check cannot tell, as the weights are zeros, NaN or inf")
    return gain


def batches(
    plugin_layer: PluginLayer, width: int, gain: float, expert_map: Tensor | None
) -> list[Batch]:
    """Seeded fp32 batches on the CPU, for a layer whose gate multiplies a token's size by `gain`.

    Columns from `width` on are padding. Each token's best expert is one that this rank holds.
    """
    chance, made = torch.Generator().manual_seed(0), []
    experts = torch.arange(plugin_layer.global_experts, device="cpu")
    own = experts if expert_map is None else experts[expert_map.cpu() >= 0]
    for wanted, size in BATCHES:
        rows = torch.arange(min(wanted, plugin_layer.most_tokens), device="cpu")
        x = rows.new_empty((len(rows), plugin_layer.spec.model_dim), dtype=torch.float32)
        x.normal_(std=size / gain, generator=chance)[:, width:] = 0
        order = x.new_empty((len(rows), len(experts))).uniform_(generator=chance)
        order[rows, own[rows % len(own)]] = -1
        sharpness = 2 ** (rows[:, None] % 3)
        logits = (len(experts).bit_length() - order.argsort().argsort()) * sharpness
        padding = rows >= max(len(rows) - PADDED_ROWS, 1)
        made.append(Batch(x, logits.float() * LOGIT_STEP, padding))
    return made


def errors_of(
    plugin_layer: PluginLayer, ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> Errors | None:
    """Compares each batch's outputs. None if the engine's are all zero or not finite."""
    errors = []
    for our_rows, their_rows in zip(ours, theirs, strict=True):
        sizes = their_rows.double().norm(dim=1)
        telling = sizes.isfinite()
        if sizes[telling].any():
            # A row that happens to be small has the rounding errors of the others.
            sizes = sizes[telling].clamp(min=sizes[telling].mean())
            gaps = (our_rows.double() - their_rows.double())[telling].norm(dim=1)
            errors.append(gaps / sizes)
    if not errors:
        return None
    rows = torch.cat(errors)
    limit = FP8_LIMIT if plugin_layer.spec.format.quantises_activations else SIXTEEN_BIT_LIMIT
    return Errors(rows.mean().item(), rows.max().item(), limit)
