"""The plans by which a plug-in runs an engine's gate, and the check that it does so rightly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moetune.kernels.buckets import round_up
from moetune.kernels.engines.common.keys import gate_of
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.ops.launch import compiling_only
from moetune.kernels.ops.router.selection import Gate, Scores
from moetune.kernels.ops.router.variants import RouterPlan
from moetune.kernels.reference import RouterTerms
from moetune.kernels.runtime.tables import blaming, find_row, table_path
from moetune.kernels.runtime.tensors import chip_of

# Each side rounds its logits to 16 bits at most once. The experts' sums may be in any order.
ERROR_LIMITS = {"logits": 0.01, "routes": 0.02}


def gate_plans(layer: PluginLayer, device: torch.device) -> dict[int, RouterPlan]:
    """The plan of each bucket at which a sweep has found our GEMM faster than torch's."""
    plans, table = {}, table_path("router", None)
    for shape in filter(None, (gate_of(layer.shape(bucket)) for bucket in layer.buckets())):
        row, path = find_row(table, chip_of(device), shape)
        if row is not None:
            with blaming(path, row):
                plans[shape.token] = RouterPlan.of(row.candidate, shape)
    return {bucket: plan for bucket, plan in plans.items() if plan.variant.multiplies}


@dataclass(frozen=True)
class PluginGate:
    """One layer's gate. `linear` is the engine's module, whose logits have the type `dtype`."""

    linear: Any
    plans: Mapping[int, RouterPlan]
    dtype: torch.dtype

    def for_call(self, tokens: int) -> Gate | None:
        """What runs the gate for so many tokens, or None if the engine should."""
        plan = self.plans.get(round_up(tokens))
        # The parameters are read anew, since a reload or an offload may replace them.
        return None if plan is None else Gate(self.linear.weight, self.linear.bias, plan)


def require_agreement(
    gate: PluginGate,
    layer: PluginLayer,
    terms: RouterTerms | None,
    x: Tensor,
    theirs: Tensor,
    experts: Callable[[Tensor, Scores], Tensor],
) -> None:
    """Raises unless we compute the engine's logits, `theirs`, and send tokens where they lead.

    It also compiles every kernel that a call of the gate can launch. `x` fills the last bucket.
    """
    counts = sorted({count for bucket in gate.plans for count in (bucket // 2 + 1, bucket)})
    calls = [
        (x[:count], scores._replace(gate=gate.for_call(count)))
        for count in counts
        for scores in layer.kinds_of_scores(x[:count], terms)
        if scores.logits.dtype == gate.dtype
    ]
    with compiling_only():
        for call in calls:
            experts(*call)
    for tokens, scores in calls:
        out = experts(tokens, scores)
        _require_near("logits", scores.logits, theirs[: len(tokens)])
        _require_near("routes", out, experts(tokens, scores._replace(gate=None)))


def _require_near(subject: str, ours: Tensor, theirs: Tensor) -> None:
    miss, size = (ours.float() - theirs.float()).norm(), theirs.float().norm()
    if not miss <= ERROR_LIMITS[subject] * size:
        raise Unsupported(f"the self-check found other {subject} for a batch of {len(ours)}")
