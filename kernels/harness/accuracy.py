"""The accuracy rules, and the poison that keeps a stale buffer from passing them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from moetune.kernels.errors import WrongResult
from moetune.kernels.reference import route_reference, router_scores

ERROR_LIMIT = 0.01
QUANTISED_ERROR_LIMIT = 0.05
ROW_LIMIT_FACTOR = 3
# How far an fp32 score may be off, in roundings of its terms' size. TF32 is off by thousands.
SCORE_ROUNDINGS = 128


def check_output(out: Tensor, expected: Tensor, *, quantised: bool) -> float:
    """The relative L2 error of a layer's output. Raises WrongResult where it is too large."""
    if out.shape != expected.shape:
        raise WrongResult(f"the output is {list(out.shape)}, not {list(expected.shape)}")
    limit = QUANTISED_ERROR_LIMIT if quantised else ERROR_LIMIT
    misses, sizes = (out.float() - expected).norm(dim=1), expected.norm(dim=1)
    if not misses.isfinite().all():
        raise WrongResult("the output holds NaN or infinity")
    # Under expert parallelism a row may rightly be all zeros.
    tiny = torch.finfo(torch.float32).tiny
    error = (misses.norm() / sizes.norm().clamp(min=tiny)).item()
    if error > limit:
        raise WrongResult(f"the relative error is {error:.1%}, above {limit:.0%}")
    worst, token = (misses / sizes.clamp(min=tiny)).max(dim=0)
    if worst > ROW_LIMIT_FACTOR * limit:
        raise WrongResult(f"token {token.item()} is off by {worst.item():.1%}")
    return error


def check_routes(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    hidden: Tensor | None = None,
    expert_ground: Tensor | None = None,
    alpha: float = 1.0,
) -> float:
    """The relative error of a router's weights. Other picks pass only where scores tie."""
    scores = router_scores(logits, hidden, expert_ground, alpha)
    ids = ids.long()
    if ((ids < 0) | (ids >= scores.size(1))).any() or (ids.sort().values.diff() == 0).any():
        raise WrongResult("an expert is out of range, or chosen twice")
    size = scores.nan_to_num(neginf=0).abs().amax(1, keepdim=True)
    if hidden is not None and expert_ground is not None:
        terms = hidden.double().square() @ expert_ground.double().square().T
        size = size + abs(alpha) * terms.sqrt().amax(1, keepdim=True)
    slack = SCORE_ROUNDINGS * torch.finfo(torch.float32).eps / 2 * size
    expected, best = route_reference(scores, ids.size(1))
    chosen, wanted = scores.gather(1, ids), scores.gather(1, best.long())
    if ((chosen - wanted).abs() > slack).any():
        raise WrongResult("an expert is chosen over a clearly better one")
    miss = weights.double() - expected
    if not (miss.abs() <= slack + 1e-6).all():
        raise WrongResult(f"a weight is off by {miss.abs().max().item():.1e}")
    return (miss.norm() / expected.norm()).item()


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Uninitialised tensors come filled with ones: NaN in every float format, else -1."""

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
            return tensor

        return poisoned

    with ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (Tensor, "new_empty")):
            stack.enter_context(patch.object(owner, name, poisoning(getattr(owner, name))))
        yield
