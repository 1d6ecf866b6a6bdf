"""The accuracy rules, and NaN-filled allocations, so that a stale buffer cannot pass them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from moetune.kernels.errors import WrongResult
from moetune.kernels.reference import route_reference, router_scores

ERROR_LIMIT = 0.01
QUANTISED_ERROR_LIMIT = 0.05
ROW_LIMIT_FACTOR = 3
# How much noisier than the reference's a kernel's quantisation may be. The fewer the tokens,
# the more two draws of that noise differ: one token is allowed the factor plus the spread.
NOISE_FACTOR = 1.1
NOISE_SPREAD = 0.15
ROW_NOISE_FACTOR = 1.5
# How far an fp32 score may be off, in roundings of its terms' size. TF32 is off by thousands.
SCORE_ROUNDINGS = 128


def check_output(
    out: Tensor,
    expected: Tensor,
    *,
    unrounded: Callable[[], Tensor] | None = None,
    sum_error: float = 0.0,
    padding: int = 0,
) -> float:
    """The relative L2 error of a layer's output. Raises WrongResult where it is too large.

    `expected` rounds as the kernel is believed to. Where activations are quantised, the last bit
    of a sum can flip a code or a block's scale, so a right kernel may be far from `expected`.
    It then passes if it is about as near to `unrounded()`, the result without that quantisation,
    as `expected` is. `sum_error` is what the kernel's sums in 16 bits may add to each limit.
    The last `padding` columns are not judged: kernels may skip them, and engines cut them off.
    """
    if out.shape != expected.shape:
        raise WrongResult(f"the output is {list(out.shape)}, not {list(expected.shape)}")
    width = out.size(1) - padding
    out, expected = out[:, :width], expected[:, :width]
    misses, sizes = (out.float() - expected).norm(dim=1), expected.norm(dim=1)
    if not misses.isfinite().all():
        raise WrongResult("the output holds NaN or infinity")
    limit = ERROR_LIMIT if unrounded is None else QUANTISED_ERROR_LIMIT
    error = _share(misses.norm(), sizes.norm()).item()
    worst, token = _share(misses, sizes).max(dim=0)
    if error > limit + sum_error:
        fault = f"the relative error is {error:.1%}, above {limit + sum_error:.1%}"
    elif worst > ROW_LIMIT_FACTOR * limit + sum_error:
        fault = f"token {token.item()} is off by {worst.item():.1%}"
    else:
        return error
    if unrounded is None or not _is_quantisation_noise(out, expected, unrounded()[:, :width]):
        raise WrongResult(fault)
    return error


def truncation_error(dtype: torch.dtype, sums: int) -> float:
    """The relative error of a value that passes through `sums` truncated sums in `dtype`."""
    # Truncation always errs towards zero, by about a third of a step, so its errors add up.
    return sums * torch.finfo(dtype).eps / 3


def _is_quantisation_noise(out: Tensor, expected: Tensor, unrounded: Tensor) -> bool:
    sizes = unrounded.norm(dim=1)
    misses, noise = ((values.float() - unrounded).norm(dim=1) for values in (out, expected))
    factor = NOISE_FACTOR + NOISE_SPREAD / len(out) ** 0.5
    # A row that happened to round well is allowed the noise of an average one.
    row_noise = noise.maximum(sizes * _share(noise.norm(), sizes.norm()))
    rows_pass = (misses <= ROW_NOISE_FACTOR * row_noise).all()
    return bool(rows_pass and misses.norm() <= factor * noise.norm())


def _share(part: Tensor, whole: Tensor) -> Tensor:
    # Under expert parallelism a row may rightly be all zeros.
    return part / whole.clamp(min=torch.finfo(torch.float32).tiny)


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


class GateOutput(NamedTuple):
    """A gate's logits and routes, and its sort: the slots by expert, and each block of them."""

    logits: Tensor
    weights: Tensor
    ids: Tensor
    order: Tensor
    blocks: Tensor


def check_gate(out: GateOutput, expected: Tensor) -> float:
    """The relative error of a gate's logits. Its routes and its sort must follow from them."""
    error = check_output(out.logits, expected.float())
    check_routes(out.weights, out.ids, out.logits)
    experts, order = out.ids.flatten(), out.order.long()
    if not order.sort().values.equal(torch.arange(len(order), device=order.device)):
        raise WrongResult("the sort loses a slot")
    used = out.blocks[: out.blocks[-1, 0]].tolist()
    listed = [(start + nth, expert) for expert, start, count in used for nth in range(count)]
    if listed != list(enumerate(experts[order].tolist())):
        raise WrongResult("the sort's blocks do not hold their experts' slots")
    return error


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fills uninitialised tensors with 0xFF bytes: NaN in every float format, else -1."""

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
