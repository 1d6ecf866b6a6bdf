"""The router on a CPU, a block of tokens at a time."""

import torch
from torch import Tensor

from moetune.kernels.candidates import Candidate
from moetune.kernels.ops.cpu.moe import split_k_product
from moetune.kernels.ops.cpu.variants import parse_router
from moetune.kernels.reference import shares


def route(
    logits: Tensor,
    topk: int,
    candidate: Candidate,
    hidden: Tensor | None = None,
    expert_ground: Tensor | None = None,
    alpha: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The softmax over each token's best scores, and their experts, best first."""
    select = {"argmax": _by_argmax, "sort": _by_sort}[parse_router(candidate)]
    ground = None if expert_ground is None else expert_ground.float()
    weights = logits.new_empty(len(logits), topk, dtype=torch.float32)
    ids = logits.new_empty(len(logits), topk, dtype=torch.int32)
    for start in range(0, len(logits), candidate.block_m):
        block = slice(start, start + candidate.block_m)
        scores = logits[block].float()
        if hidden is not None and ground is not None:
            grounding = split_k_product(hidden[block].float(), ground, candidate.ksplit)
            scores = scores.add(grounding, alpha=alpha)
        chosen = select(scores, topk)
        ids[block], weights[block] = chosen, shares(scores.gather(1, chosen))
    return weights, ids


# Neither uses torch.topk, which does not promise that the lower index wins a tie.
def _by_sort(scores: Tensor, topk: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :topk]


def _by_argmax(scores: Tensor, topk: int) -> Tensor:
    left = scores.nan_to_num()  # Now -inf marks only the experts that are taken.
    chosen = []
    for _ in range(topk):
        chosen.append(left.argmax(1, keepdim=True))
        left.scatter_(1, chosen[-1], -torch.inf)
    return torch.cat(chosen, dim=1)
