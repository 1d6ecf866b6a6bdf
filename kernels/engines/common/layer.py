"""A MoE layer as a server holds it: checked once, and compiled before the first request."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from moetune.kernels.backends.triton.logs import summary_line, table_note
from moetune.kernels.buckets import LARGEST_BUCKET, round_up
from moetune.kernels.engines.common.plugin import Untuned
from moetune.kernels.ops.launch import compiling_only
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.recording import replay_or_record
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.reference import MoeInputs, RouterTerms
from moetune.kernels.runtime import tensors
from moetune.kernels.runtime.dispatch import MoeKey, plan_for
from moetune.kernels.runtime.tables import SHIPPED, find_row
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import Routing
from moetune.kernels.specs.routing import MOST_SCORED_TOKENS


@dataclass(frozen=True)
class PluginLayer:
    """A layer that a plug-in serves, as fixed at load time. Equal ones run the same kernels.

    `routing` is None where the engine routes the tokens itself. `scale` multiplies the output.
    Fused `shared_experts` are ordinary experts to the kernels, but not to a sweep.
    """

    spec: LayerSpec
    global_experts: int
    most_tokens: int
    routing: Routing | None
    table: str
    deterministic: bool
    zero_points: bool = False
    shared_experts: int = 0
    scale: float = 1.0

    def shape(self, token: int) -> MoeShape:
        """The shape that a sweep should tune for calls of `token` tokens."""
        shape, shared = self.spec.shape(token, self.global_experts), self.shared_experts
        if shared:
            ep = (self.global_experts - shared) // (self.spec.experts - shared)
            shape = replace(shape, shared_experts=shared, ep=ep)
        return replace(shape, zero_points=int(self.zero_points))

    def run(
        self, w1: Operand, w2: Operand, inputs: MoeInputs, out: Tensor, scores: Scores | None
    ) -> None:
        """Fills `out`. Unlike `fused_moe`, it trusts its arguments and prepared weights."""
        given = [out, *inputs, *w1, *w2]
        settings: list[object] = [self]
        if scores is not None:
            given += [scores.logits, scores.padding, scores.token_ids, *(scores.terms or ())]
            settings.append(scores.routing)
        if scores is not None and (gate := scores.gate):
            given += [gate.weight, gate.bias]
            settings.append(gate.plan)
        launch = partial(self._launch, w1, w2, inputs, out, scores)
        replay_or_record(tuple(settings), given, launch)

    def _launch(
        self, w1: Operand, w2: Operand, inputs: MoeInputs, out: Tensor, scores: Scores | None
    ) -> bool:
        """Runs the call, and tells whether our kernels did all of it."""
        device, chip = out.device, tensors.chip_of(out.device)
        key = MoeKey(
            table=self.table,
            device=device,
            triton=True,
            deterministic=self.deterministic,
            bucket=round_up(out.shape[0]),
            layer=self.spec,
            global_experts=self.global_experts,
            prepacked=w1.prepacked,
        )
        plan = plan_for(key)
        assert isinstance(plan, MoePlan)  # only a CPU's rows name other kernels
        MoeLaunch(self.spec, plan, chip, w1, w2, inputs, out, scores, self.scale).run()
        # Around an atomic sum, torch may clear the output or copy the tokens.
        return not plan.down.atomic

    def buckets(self) -> list[int]:
        """The token counts whose rows a call of this layer can reach."""
        powers = range(LARGEST_BUCKET.bit_length())
        return sorted({round_up(min(2**power, self.most_tokens)) for power in powers})

    def row_sources(self, device: torch.device) -> dict[str, list[int]]:
        """The buckets, by where their kernels come from."""
        sources: dict[str, list[int]] = {"tuned": [], "shipped": [], "untuned": []}
        for bucket in self.buckets():
            shape = self.shape(bucket)
            row, path = find_row(self.table, tensors.chip_of(device), shape)
            source = "shipped" if path == os.fspath(SHIPPED[shape.kind]) else "tuned"
            sources[source if row else "untuned"].append(bucket)
        return sources

    def require_rows(self, engine: str, device: torch.device, arch: str) -> None:
        """Refuses a layer that would run the default off Hopper, or a table that is unreadable."""
        untuned = self.row_sources(device)["untuned"]
        if untuned and arch != "sm_90":
            raise Untuned.of(engine, untuned)

    def warm_up(
        self, w1: Operand, w2: Operand, expert_map: Tensor | None, terms: RouterTerms | None = None
    ) -> None:
        """Compiles and loads every kernel that a call can launch."""
        with compiling_only():
            self._run_every_kind_of_call(w1, w2, expert_map, terms)
        self._run_every_kind_of_call(w1, w2, expert_map, terms)

    def _run_every_kind_of_call(
        self, w1: Operand, w2: Operand, expert_map: Tensor | None, terms: RouterTerms | None
    ) -> None:
        dtype, buckets = torch.float16 if self.spec.fp16 else torch.bfloat16, self.buckets()
        # Both ends of each bucket, since the sort changes kernels inside some of them.
        firsts = [bucket + 1 for bucket in buckets[:-1]]
        for tokens in sorted({min(count, self.most_tokens) for count in (*firsts, *buckets)}):
            x = w1.data.new_zeros((tokens, self.spec.model_dim), dtype=dtype)
            weights = x.new_zeros((tokens, self.spec.topk), dtype=torch.float32)
            ids = torch.full_like(weights, -1, dtype=torch.int32)
            inputs, out = MoeInputs(x, weights, ids, expert_map), torch.empty_like(x)
            for scores in (None, *self.kinds_of_scores(x, terms)):
                self.run(w1, w2, inputs, out, scores)

    def kinds_of_scores(self, x: Tensor, terms: RouterTerms | None) -> Iterator[Scores]:
        """Blank scores for the tokens `x`, of each kind that has kernels of its own."""
        # Any larger call that we route runs the kernels that these do.
        if self.routing is None or len(x) > MOST_SCORED_TOKENS:
            return
        paddings = None, x.new_ones(len(x), dtype=torch.bool)
        zeros = [x.new_zeros(len(x), dtype=dtype) for dtype in tensors.INTEGERS]
        token_ids = zeros if self.routing.reads_token_ids else [None]
        for dtype, padding, ids in product((x.dtype, torch.float32), paddings, token_ids):
            logits = x.new_zeros((len(x), self.global_experts), dtype=dtype)
            yield Scores(logits, padding, self.routing, terms, ids)


def summary_lines(
    engine: str, layers: Sequence[PluginLayer | None], device: torch.device
) -> Iterator[str]:
    """The start-up log: a line for each set of equal layers. None is a layer the engine runs."""
    counts = Counter(filter(None, layers))
    if not counts:
        yield f"moetune: serving none of the {len(layers)} MoE layers"
    for layer, count in counts.items():
        notes = ["routed by " + (engine if layer.routing is None else "moetune")]
        if not layer.deterministic:
            notes.append("sums in any order")
        notes.append(table_note(layer.table))
        yield summary_line(layer.shape(1), count, len(layers), layer.row_sources(device), notes)
