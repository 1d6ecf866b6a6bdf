"""Device code: the kernel that routes from stored logits, and its loads and stores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.ops.launch import await_previous_kernel, kernel, padded_size
from moetune.kernels.ops.router.scoring import choose
from moetune.kernels.ops.router.variants import RouterPlan
from moetune.kernels.reference import RouterTerms
from moetune.kernels.specs import Routing


class Choices(NamedTuple):
    """The outputs, `[tokens, topk]` each, whose rows lie `stride` apart."""

    weights: Tensor
    ids: Tensor
    stride: int


class Gate(NamedTuple):
    """An engine's gate, whose logits are `x @ weight.T + bias`, and the plan that runs it."""

    weight: Tensor
    bias: Tensor | None
    plan: RouterPlan


class Scores(NamedTuple):
    """A serving engine's router logits, `[tokens, experts]` and contiguous.

    Tokens that `padding` marks get the id -1. `terms` and `token_ids` are what `routing` reads.
    With a `gate`, the call computes the logits itself, and writes them to `logits`.
    """

    logits: Tensor
    padding: Tensor | None = None
    routing: Routing = Routing()
    terms: RouterTerms | None = None
    token_ids: Tensor | None = None
    gate: Gate | None = None


@triton.jit
def load_token_ids(TOKEN_IDS: tl.tensor, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The ids of `tokens`, for a router that reads them."""
    return 0 if TOKEN_IDS is None else tl.load(TOKEN_IDS + tokens, live, -1)


@triton.jit
def without_padding(
    ids: tl.tensor, PADDING: tl.tensor, tokens: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if PADDING is not None:
        ids = tl.where(tl.load(PADDING + tokens, live, 0) != 0, -1, ids)
    return ids


@triton.jit
def store_choices(
    OUT: Choices,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    TOPK: tl.constexpr,
) -> None:
    """Stores what `choose` gave. `tokens` and `live` are `[tokens, 1]`."""
    places = tl.arange(0, ids.shape[1])[None, :]
    offsets, mask = tokens * OUT.stride + places, live & (places < TOPK)
    tl.store(OUT.weights + offsets, weights, mask)
    tl.store(OUT.ids + offsets, ids, mask)


@triton.jit
def sum_partials(
    PARTIALS: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    token_count: tl.tensor,
    splits: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Sums a tile of PARTIALS, `[splits, tokens, experts]`, reading PARTS splits at a time."""
    total = tl.zeros((PARTS, offsets.shape[0], offsets.shape[1]), tl.float32)
    for first in range(0, splits, PARTS):
        parts = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None, None]
        pointers = PARTIALS + parts * token_count * EXPERTS + offsets[None, :, :]
        total += tl.load(pointers, (parts < splits) & mask[None, :, :], 0.0)
    return tl.sum(total, 0)


@kernel(
    do_not_specialize=["token_count", "splits"],
    do_not_specialize_on_alignment=["PADDING", "TOKEN_IDS"],
)
def select_kernel(
    LOGITS: tl.tensor,
    PADDING: tl.tensor,
    TERMS: RouterTerms,
    TOKEN_IDS: tl.tensor,
    PARTIALS: tl.tensor,
    OUT: Choices,
    alpha: tl.tensor,
    token_count: tl.tensor,
    splits: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    ROUTING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PARTS: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Routes by LOGITS, plus `alpha` times the sum of PARTIALS if there are any."""
    await_previous_kernel(CHIP)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    experts = tl.arange(0, padded_size(EXPERTS))[None, :]
    live = tokens < token_count
    offsets, mask = tokens * EXPERTS + experts, live & (experts < EXPERTS)
    scores = tl.load(LOGITS + offsets, mask, 0.0)
    if PARTIALS is not None:
        sums = sum_partials(PARTIALS, offsets, mask, token_count, splits, EXPERTS, PARTS)
        scores = scores.to(tl.float32) + alpha * sums
    token_ids = load_token_ids(TOKEN_IDS, tokens, live)
    weights, ids = choose(scores, TERMS, token_ids, EXPERTS, TOPK, ROUTING)
    store_choices(OUT, weights, without_padding(ids, PADDING, tokens, live), tokens, live, TOPK)
