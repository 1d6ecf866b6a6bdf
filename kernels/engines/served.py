"""A MoE layer as a server holds it: checked once, and compiled before the first request."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from triton.runtime import JITFunction

from moetune.kernels.buckets import LARGEST_BUCKET, round_up
from moetune.kernels.moe.layer import ROUTED_TILES, MoeLaunch
from moetune.kernels.moe.layouts import Operand
from moetune.kernels.moe.specs import LayerSpec
from moetune.kernels.moe.variants import MoePlan
from moetune.kernels.reference import MoeInputs
from moetune.kernels.router.selection import Scores
from moetune.kernels.runtime import tensors
from moetune.kernels.runtime.dispatch import MoeKey, plan_for
from moetune.kernels.runtime.tables import SHIPPED, find_row
from moetune.kernels.shapes import MoeShape

MOST_COMPILER_THREADS = 16


@dataclass(frozen=True)
class ServedLayer:
    """What an engine fixes about a layer as it loads. Equal ones run the same kernels.

    `renormalise` is as in Scores, and None where the engine routes the tokens itself.
    """

    spec: LayerSpec
    global_experts: int
    most_tokens: int
    renormalise: bool | None
    table: str
    deterministic: bool
    zero_points: bool = False

    def shape(self, token: int) -> MoeShape:
        """What a sweep should tune for calls with so many tokens."""
        shape = self.spec.shape(token, self.global_experts)
        return replace(shape, zero_points=int(self.zero_points))

    def run(
        self, w1: Operand, w2: Operand, inputs: MoeInputs, out: Tensor, scores: Scores | None
    ) -> None:
        """Fills `out`. Unlike `fused_moe`, it trusts its arguments and prepared weights."""
        device, chip = out.device, tensors.chip_of(out.device)
        key = MoeKey(
            *(self.table, device, True, self.deterministic, round_up(out.shape[0])),
            *(self.spec, self.global_experts, w1.arranged),
        )
        plan = plan_for(key)
        assert isinstance(plan, MoePlan)  # only a CPU's rows name other kernels
        MoeLaunch(self.spec, plan, chip, w1, w2, inputs, out, scores).run()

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

    def warm_up(self, w1: Operand, w2: Operand, expert_map: Tensor | None) -> None:
        """Compiles and loads every kernel that a call can launch."""
        with _compiling_side_by_side():
            self._run_every_kind_of_call(w1, w2, expert_map)
        self._run_every_kind_of_call(w1, w2, expert_map)

    def _run_every_kind_of_call(self, w1: Operand, w2: Operand, expert_map: Tensor | None) -> None:
        dtype, buckets = torch.float16 if self.spec.fp16 else torch.bfloat16, self.buckets()
        # Both ends of each bucket, since the sort changes kernels inside some of them.
        firsts = [bucket + 1 for bucket in buckets[:-1]]
        for tokens in sorted({min(count, self.most_tokens) for count in (*firsts, *buckets)}):
            x = w1.data.new_zeros((tokens, self.spec.model_dim), dtype=dtype)
            weights = x.new_zeros((tokens, self.spec.topk), dtype=torch.float32)
            ids = torch.full_like(weights, -1, dtype=torch.int32)
            inputs, out = MoeInputs(x, weights, ids, expert_map), torch.empty_like(x)
            for scores in (None, *self._kinds_of_scores(x)):
                self.run(w1, w2, inputs, out, scores)

    def _kinds_of_scores(self, x: Tensor) -> Iterator[Scores]:
        # All larger calls share one routing kernel.
        if self.renormalise is not None and len(x) <= 2 * ROUTED_TILES[-1]:
            paddings = None, x.new_ones(len(x), dtype=torch.bool)
            for dtype, padding in product((x.dtype, torch.float32), paddings):
                logits = x.new_zeros((len(x), self.global_experts), dtype=dtype)
                yield Scores(logits, padding, self.renormalise)


@contextmanager
def _compiling_side_by_side() -> Iterator[None]:
    """Inside, this thread's Triton launches only compile, on a pool of threads."""
    run, thread = JITFunction.run, threading.get_ident()

    def compile_instead(kernel: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return run(kernel, *args, warmup=warmup or threading.get_ident() == thread, **kwargs)

    threads = min(len(os.sched_getaffinity(0)), MOST_COMPILER_THREADS)
    with (
        ThreadPoolExecutor(threads) as pool,
        triton.AsyncCompileMode(pool),
        patch.object(JITFunction, "run", compile_instead),
    ):
        yield
