"""Compiles, checks and times plans on one layer's weights, for `shipped_rows` and `shortlists`."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from moetune.kernels.backends.triton.runner import compiled_kernels
from moetune.kernels.harness.accuracy import check_output
from moetune.kernels.harness.problems import MoeProblem, as_checkpointed, copied
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.layouts import prepared_operand
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.reference import Numerics, moe_reference
from moetune.kernels.runtime.tensors import chip_of
from tests.bench.ladder_cases import drawn_inputs, our_numerics
from tests.bench.shipped_candidates import machine_code

SEED = 1
# The share of a bucket that each routing fills, since few batches are a power of two.
FILLS = {"uniform": 1, "zipf": 0.75}
# From this many slots, a call's time hardly varies with its routing, so two calls make a timing.
MANY_SLOTS = 8192


class Compilers(ProcessPoolExecutor):
    """Fills Triton's cache ahead of the timing process, which needs a core of its own."""

    def __init__(self, chip):
        workers = max(len(os.sched_getaffinity(0)) - 1, 1)
        super().__init__(workers, multiprocessing.get_context("spawn"))
        self._chip = chip

    def start(self, layer, plans, buckets):
        """The futures that build each of the plans' kernels once."""
        # A long batch has a sort of its own.
        jobs = {"sort": (layer.with_token(max(buckets)), plans[-1].candidate(), 1)}
        for plan in plans:
            for tile in (plan.gate_up, plan.down):
                key = machine_code(tile), plan.non_temporal, plan.ksplit * (tile.stage == 1)
                jobs.setdefault(key, (layer.with_token(1), plan.candidate(), tile.stage))
        return [self.submit(_build, self._chip, *job) for job in jobs.values()]


def _build(*arguments):
    compiled_kernels(*arguments)


class LayerTimer:
    """Times plans on one layer. All buckets take tokens of the same calls, and one reference."""

    def __init__(self, layer, most_tokens, device, clock):
        problem, self._clock = MoeProblem(layer, device), clock
        self._spec, self._chip = LayerSpec.of(layer), chip_of(torch.device(device))
        plain = as_checkpointed(problem.weights(), layer)
        pairs = (plain.w1, plain.w1_scale), (plain.w2, plain.w2_scale)
        weights = [prepared_operand(*pair, layer.quant, self._chip) for pair in pairs]
        # Weights that fit in the cache are copied, so that a cycle's calls do not warm it.
        copies = min(math.ceil(3 * clock.cache_bytes / problem.weight_bytes()), clock.cycle)
        self._weights = [weights, *([*map(copied, weights)] for _ in range(copies - 1))]
        self._cycles = {
            routing: drawn_inputs(
                layer.with_token(most_tokens), routing, clock.cycle, device, SEED
            )
            for routing in FILLS
        }
        self._numerics = our_numerics(layer)
        self._reference = partial(
            moe_reference,
            plain,
            activation=layer.act,
            doweight_stage1=bool(layer.doweight_stage1),
            block=layer.quant_block,
        )
        self._expected = {
            routing: self._reference(cycle[-1], numerics=self._numerics)
            for routing, cycle in self._cycles.items()
        }
        self.errors = {}

    def stopwatch(self, plan, bucket, routing):
        """A plan's stopwatch. Raises WrongResult if the timed graph gives a wrong output."""
        launches = self._launches(plan, bucket, routing)
        judge = partial(self._judge, plan, bucket, routing)
        return self._clock.stopwatch([partial(_run, launch) for launch in launches], judge)

    def first_stage_stopwatch(self, plan, bucket):
        launches = self._launches(plan, bucket, "uniform")
        return self._clock.stopwatch([partial(_first_stage, launch) for launch in launches])

    def _launches(self, plan, bucket, routing):
        cycle = self._cycles[routing]
        if bucket * self._spec.topk >= MANY_SLOTS:
            cycle = cycle[-2:]
        return [
            partial(
                MoeLaunch,
                self._spec,
                plan,
                self._chip,
                *self._weights[nth % len(self._weights)],
                _first_tokens(inputs, math.ceil(FILLS[routing] * bucket)),
            )
            for nth, inputs in enumerate(cycle)
        ]

    def _judge(self, plan, bucket, routing, out):
        inputs, quantise = (
            _first_tokens(self._cycles[routing][-1], len(out)),
            self._numerics.quantise,
        )

        def unrounded():
            return self._reference(inputs._replace(x=quantise(inputs.x)), numerics=Numerics())

        expected = self._expected[routing][: len(out)]
        self.errors[plan, bucket, routing] = check_output(
            out, expected, unrounded=quantise and unrounded
        )
        # Graphs share their memory, and the next must not pass on this one's output.
        out.fill_(torch.nan)


def _first_tokens(inputs, count):
    x, weights, ids, expert_map = inputs
    return inputs._make([x[:count], weights[:count], ids[:count], expert_map])


def _run(launch):
    return launch().run()


def _first_stage(launch):
    return launch().first_stage()
