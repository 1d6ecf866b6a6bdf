"""Host code: launches a router plan's kernels, with no host synchronisation."""

import torch
from torch import Tensor

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import cdiv, launch_options, next_power_of_2
from moetune.kernels.ops.router.grounding import grounding_kernel
from moetune.kernels.ops.router.selection import Choices, Scores, select_kernel
from moetune.kernels.ops.router.variants import LIBRARY, SELECT, SPLIT, RouterPlan, RouterVariant
from moetune.kernels.specs import Routing

# The partial scores that a selecting program loads at once.
SELECT_VALUES = 4096
# A warp takes a token, so it needs no barrier.
ONE_WARP = RouterVariant(SELECT, 1, warps=1)


def new_choices(logits: Tensor, topk: int) -> Choices:
    size = len(logits), topk
    weights = logits.new_empty(size, dtype=torch.float32)
    return Choices(weights, logits.new_empty(size, dtype=torch.int32), topk)


def run_router(
    plan: RouterPlan,
    chip: Chip,
    logits: Tensor,
    hidden: Tensor | None,
    ground: Tensor | None,
    alpha: float,
    out: Choices,
) -> None:
    """Fills `out`. The arguments are valid and contiguous, and hold at least one token."""
    tile, (tokens, experts), scores = plan.variant, logits.shape, Scores(logits)
    if hidden is None or ground is None:
        return select(chip, scores, out, tile, None, alpha)
    if tile.family == LIBRARY:
        return select(chip, scores, out, tile, (hidden.detach() @ ground.detach().T)[None], alpha)
    partials = new_partials(plan, logits) if tile.family == SPLIT else None
    multiply(plan, chip, hidden, ground, partials, logits, out, alpha)
    if partials is not None:
        select(chip, scores, out, selection_for(tokens, experts, plan.splits), partials, alpha)


def new_partials(plan: RouterPlan, logits: Tensor) -> Tensor:
    return logits.new_empty((plan.splits, *logits.shape), dtype=torch.float32)


def multiply(
    plan: RouterPlan,
    chip: Chip,
    hidden: Tensor,
    ground: Tensor,
    partials: Tensor | None,
    logits: Tensor | None = None,
    out: Choices | None = None,
    alpha: float = 1.0,
) -> None:
    """Fills `partials`. Without them, it adds the product to `logits` and fills `out`."""
    tile, tokens, experts = plan.variant, len(hidden), len(ground)
    grounding_kernel[(tile.tiles(tokens, experts), plan.splits)](
        HIDDEN=hidden,
        GROUND=ground,
        LOGITS=logits,
        PARTIALS=partials,
        OUT=out,
        alpha=alpha,
        token_count=tokens,
        WIDTH=hidden.size(1),
        EXPERTS=experts,
        TOPK=0 if out is None else out.ids.size(1),
        NON_TEMPORAL=plan.non_temporal,
        **launch_options(chip, tile.warps, tile.num_stages, ROUTING=Routing(), TILE=tile),
    )


def library_gemm_is_exact() -> bool:
    """Whether this process has left TF32 and autocast off for torch's fp32 products."""
    if torch.is_autocast_enabled():
        return False
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return matmul.fp32_precision != "tf32"
    return not matmul.allow_tf32


def selection_for(tokens: int, experts: int, splits: int) -> RouterVariant:
    """The selecting kernel that follows a split GEMM: as few rows as fill its threads."""
    width = next_power_of_2(experts) * next_power_of_2(splits)
    values = SELECT_VALUES if tokens * width > 256 * SELECT_VALUES else SELECT_VALUES // 8
    return RouterVariant(SELECT, max(values // width, 1))


def splits_at_once(values: int, tokens: int, experts: int, splits: int) -> int:
    """How many splits of a tile's partial sums to load together, within so many `values`."""
    affordable = values // (tokens * next_power_of_2(experts))
    return max(min(affordable, next_power_of_2(splits)), 1)


def select(
    chip: Chip,
    scores: Scores,
    out: Choices,
    tile: RouterVariant = ONE_WARP,
    partials: Tensor | None = None,
    alpha: float = 1.0,
) -> None:
    """Fills `out` from the logits, plus `alpha` times the sum of any `partials`."""
    (tokens, experts), splits = scores.logits.shape, 0 if partials is None else len(partials)
    select_kernel[(cdiv(tokens, tile.block_m),)](
        LOGITS=scores.logits,
        PADDING=scores.padding,
        TERMS=scores.terms,
        TOKEN_IDS=scores.token_ids,
        PARTIALS=partials,
        OUT=out,
        alpha=alpha,
        token_count=tokens,
        splits=splits,
        EXPERTS=experts,
        TOPK=out.ids.size(1),
        BLOCK_M=tile.block_m,
        PARTS=splits_at_once(SELECT_VALUES, tile.block_m, experts, splits),
        **launch_options(chip, tile.warps, ROUTING=scores.routing),
    )
