"""The MoE layer and its router in plain torch: the slow reference that checks every kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.quant import Scales, dequantize_weight, round_activations
from moetune.kernels.specs import ACTIVATIONS, FORMATS, Activation, Routing


def _swish(gate: Tensor, activation: Activation) -> Tensor:
    alpha = activation.alpha
    return F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)


def _capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * torch.tanh(values / cap)


# The torch twin of each kind of activation: its function of the gate.
_GATES: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "silu": _swish,
    "gelu": lambda gate, _: F.gelu(gate),
    "gelu_tanh": lambda gate, _: F.gelu(gate, approximate="tanh"),
    "swiglu": _swish,
    "swiglustep": _swish,
    "relu2": lambda gate, _: gate.relu().square(),
    "situv2": lambda gate, activation: _capped(gate, activation.gate_cap) * gate.sigmoid(),
}


_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


class MoeWeights(NamedTuple):
    """Plain weights: w1 `[E, 2N, K]` with the gate rows first, or `[E, N, K]`; w2 `[E, K, N]`."""

    quant: str
    w1: Tensor
    w2: Tensor
    w1_scale: Tensor | Scales | None = None
    w2_scale: Tensor | Scales | None = None
    w1_bias: Tensor | None = None
    w2_bias: Tensor | None = None


class MoeInputs(NamedTuple):
    """One call. `expert_map` gives each global expert's local index, or -1."""

    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None = None


class RouterTerms(NamedTuple):
    """The learnt tensors that a `Routing` reads: `[experts]`, or the table `[token ids, topk]`."""

    bias: Tensor | None = None
    expert_scales: Tensor | None = None
    expert_table: Tensor | None = None
    image_bias: Tensor | None = None


@dataclass(frozen=True)
class Numerics:
    """The rounding that belongs to a quantisation, and that is therefore not an error.

    `quantise` is applied to the input of each GEMM. `intermediate` is the dtype that the
    activation's output passes through first. `activate` replaces the named activation.
    `sum_error` is the relative error that the kernel's sums in 16 bits may add. With
    `own_input_rounding`, the kernel may quantise the layer's input by another rule, or not at all.
    """

    quantise: Callable[[Tensor], Tensor] | None = None
    intermediate: torch.dtype = torch.float32
    activate: Callable[[Tensor], Tensor] | None = None
    sum_error: float = 0.0
    own_input_rounding: bool = False

    @classmethod
    def of(
        cls,
        quant: str,
        intermediate: torch.dtype = torch.float32,
        fp8: torch.dtype = torch.float8_e4m3fn,
        block: int | None = None,
        input_scale: float | None = None,
    ) -> "Numerics":
        quantise = partial(
            round_activations, quant=quant, fp8=fp8, block=block, input_scale=input_scale
        )
        return cls(quantise if FORMATS[quant].quantises_activations else None, intermediate)


def activate(projected: Tensor, activation: Activation, gated: bool) -> Tensor:
    """The activation on stage 1's output. Ungated, the gate's function is applied alone."""
    limit = torch.inf if activation.limit is None else activation.limit
    gate, up = projected.chunk(2, dim=-1) if gated else (projected, None)
    function = _GATES[activation.kind]
    if activation.clamps_last:
        gate = function(gate, activation).clamp(max=limit)
    else:
        gate = function(gate.clamp(max=limit), activation)
    if up is None:
        return gate
    return gate * (_capped(up.clamp(-limit, limit), activation.up_cap) + activation.up_offset)


def moe_reference(
    weights: MoeWeights,
    inputs: MoeInputs,
    *,
    activation: Activation = ACTIVATIONS["silu"],
    doweight_stage1: bool = False,
    numerics: Numerics | None = None,
    block: int | None = None,
) -> Tensor:
    """The layer in fp32, one expert at a time. `block` replaces the weights' usual one."""
    numerics = numerics or Numerics.of(weights.quant, block=block)
    quantise = numerics.quantise or Tensor.float
    x, ids = quantise(inputs.x), inputs.topk_ids.long().flatten()
    ids = ids if inputs.expert_map is None else inputs.expert_map[ids].long()
    # The slots are sorted by expert once, since a mask for each expert would sync the GPU.
    slots = ids.argsort(stable=True)[int((ids < 0).sum()) :]
    experts, counts = (each.tolist() for each in ids[slots].unique_consecutive(return_counts=True))
    routing = inputs.topk_weights.float().reshape(-1, 1)[slots]
    out = torch.zeros_like(x, dtype=torch.float32)
    if not experts:
        return out

    def project(rows: Tensor, w: Tensor, scale: Tensor | Scales | None, expert: int) -> Tensor:
        scale = None if scale is None else Scales.of(scale).of_expert(expert)
        return rows @ dequantize_weight(w[expert], scale, weights.quant, block).T

    inter_dim = weights.w2.size(2) * x.size(1) // weights.w1.size(2)
    gated = weights.w1.size(1) != inter_dim
    finish = numerics.activate or partial(activate, activation=activation, gated=gated)
    tokens = (slots // inputs.topk_ids.size(1)).split(counts)
    pairs = zip(experts, tokens, strict=True)
    projected = torch.cat([project(x[own], weights.w1, weights.w1_scale, e) for e, own in pairs])
    projected = projected * routing if doweight_stage1 else projected
    projected = projected if weights.w1_bias is None else projected + weights.w1_bias[ids[slots]]
    # All rows are quantised together, since a per-tensor scale spans the experts.
    hidden = quantise(finish(projected).to(numerics.intermediate)).split(counts)
    for expert, own, rows, share in zip(
        experts, tokens, hidden, routing.split(counts), strict=True
    ):
        down = project(rows, weights.w2, weights.w2_scale, expert)
        down = down if weights.w2_bias is None else down + weights.w2_bias[expert]
        out.index_add_(0, own, down if doweight_stage1 else down * share)
    return out


def router_scores(
    logits: Tensor, hidden: Tensor | None, expert_ground: Tensor | None, alpha: float
) -> Tensor:
    """`logits + alpha * hidden @ expert_ground.T` in float64."""
    if hidden is None or expert_ground is None:
        return logits.double()
    return logits.double() + alpha * (hidden.double() @ expert_ground.double().T)


def route_reference(scores: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """The softmax over the best scores, and their experts. The lower index wins a tie."""
    best, ids = scores.sort(dim=-1, descending=True, stable=True)
    return shares(best[:, :topk]), ids[:, :topk].int()


def routing_reference(
    logits: Tensor,
    topk: int,
    routing: Routing,
    terms: RouterTerms | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The torch twin of `Routing`, in float64: the weights and the ids."""
    bias, expert_scales, expert_table, image_bias = terms or RouterTerms()
    scores = _SCORINGS[routing.scoring](logits.double())
    merits = logits.double() if bias is None else scores + bias
    is_image = logits.new_zeros((len(logits), 1), dtype=torch.bool)
    if routing.image_ids is not None:
        assert token_ids is not None
        assert image_bias is not None
        is_image = (token_ids.clamp(*routing.image_ids) == token_ids)[:, None]
        merits = torch.where(is_image, scores + image_bias, merits)
    if routing.is_grouped:
        by_group = merits.unflatten(1, (routing.groups, -1))
        worth = by_group.topk(2 if routing.biased else 1).values.sum(2)
        dropped = _best_first(worth)[:, routing.topk_groups :, None]
        merits = by_group.scatter(1, dropped.expand(-1, -1, by_group.size(2)), -torch.inf).flatten(
            1
        )
    ids = _best_first(merits)[:, :topk]
    if expert_table is not None:
        ids = torch.where(is_image, ids, expert_table[token_ids])
    weights = scores.gather(1, ids)
    if routing.renormalise:
        weights = F.normalize(weights, p=1, eps=torch.finfo(weights.dtype).tiny)
    if expert_scales is not None:
        weights = weights * expert_scales[ids]
    return weights * routing.scale, ids.int()


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def shares(best: Tensor) -> Tensor:
    """The softmax of descending scores. Equal infinities share equally, and give no NaN."""
    return (best - best[:, :1]).masked_fill(best == best[:, :1], 0).softmax(-1)
