"""The layers to ship rows for, and the plans among which `shipped_rows` chooses."""

import math
from contextlib import suppress
from dataclasses import replace

from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.moe.families import family_of
from moetune.kernels.ops.moe.families.persistent import FP8
from moetune.kernels.ops.moe.family import SORTED, Workload
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.heuristics import default_plan, group_variants, shortlist
from moetune.kernels.ops.moe.tuning.space import MOST_GEMV_TOKENS
from moetune.kernels.ops.moe.variants import GEMV
from moetune.kernels.shapes import quant_columns
from tests.bench.ladder_cases import gemma4, gpt_oss, layer_shape, qwen3_30b, r1, v4_flash

BUCKETS = [2**power for power in range(15)]
LAYERS = {
    "qwen3-30b-fp8": qwen3_30b("fp8_block"),
    "deepseek-v3-tp8": layer_shape(7168, 256, 256, 8, "fp8_block"),
    # SGLang fuses the shared expert.
    "deepseek-v3-tp8-shared": layer_shape(7168, 256, 257, 9, "fp8_block", shared_experts=1),
    "gpt-oss-20b": gpt_oss(2880, 32),
    "qwen3-30b": qwen3_30b(),
    "mixtral-tp2": layer_shape(4096, 7168, 8, 2),
    "r1-257x256": r1(256, 257),
    "r1-33x512": r1(512, 33),
    "r1-33x2048": r1(2048, 33),
    "r1-257x256-mxfp4": r1(256, 257, quant="mxfp4"),
    "r1-33x512-mxfp4": r1(512, 33, quant="mxfp4"),
    "r1-33x512-mxfp4-a8": r1(512, 33, quant="mxfp4_a8"),
    "r1-33x2048-mxfp4": r1(2048, 33, quant="mxfp4"),
    "qwen3-30b-int4": qwen3_30b("int4_w"),
    "qwen3-30b-nvfp4": qwen3_30b("nvfp4_w"),
    "gpt-oss-120b": gpt_oss(2880, 128),
    "qwen3-235b-tp8": layer_shape(4096, 192, 128, 8),
    "qwen3-235b-fp8-tp4": layer_shape(4096, 384, 128, 8, "fp8_block"),
    "qwen3-235b-fp8-tp8": replace(
        layer_shape(4096, 192, 128, 8), **quant_columns("fp8_block", block=64)
    ),
    "qwen3.5-35b": layer_shape(2048, 512, 256, 8),
    "qwen3.5-397b-fp8-tp8": layer_shape(4096, 128, 512, 10, "fp8_block"),
    "deepseek-v3-ep8": layer_shape(7168, 2048, 32, 8, "fp8_block", ep=8),
    "minimax-m2-tp4": layer_shape(3072, 384, 256, 8, "fp8_block"),
    "kimi-k2-tp8": layer_shape(7168, 256, 384, 8, "int4_w"),
    "glm-4.7-tp8": layer_shape(5120, 192, 160, 8, "fp8_token"),
    "llama-4-scout-tp8": layer_shape(5120, 1024, 16, 1, doweight_stage1=1),
    "mixtral-fp8": layer_shape(4096, 14336, 8, 2, "fp8_tensor"),
    "deepseek-v4-flash-tp4": v4_flash(512, 256),
    "deepseek-v4-flash-tp8": v4_flash(256, 256),
    "gemma-4-26b": gemma4(704),
}


def machine_code(tile):
    """Variants for which this is equal share their compiled kernel."""
    return family_of(tile).compiled(tile)


def _plans_of(spec, rows):
    return {
        row.shape.token: MoePlan.of(row.candidate).in_fixed_order()
        for row in rows
        if LayerSpec.of(row.shape) == spec
    }


class KernelPool:
    """The kernels that are compiled for one layer, which any of its buckets may pair up.

    They are those of the present `rows` in a fixed order, those of the default's shortlists, and
    for each of the former's second stages, so many `neighbours` in the search space.
    Only buckets of up to `most_tokens` are tuned again. A layer that has no rows yet gets them
    all, and starts from those that it would have without its shared experts.
    """

    def __init__(self, layer, chip, rows, neighbours, most_tokens):
        self.layer, self._chip, self._spec = layer, chip, LayerSpec.of(layer)
        shared = layer.shared_experts
        unfused = replace(self._spec, experts=layer.expert - shared, topk=layer.topk - shared)
        own = _plans_of(self._spec, rows)
        self.buckets = (
            [bucket for bucket in sorted(own) if bucket <= most_tokens] if own else BUCKETS
        )
        present = own or _plans_of(unfused, rows)
        self._present = {bucket: present[bucket] for bucket in self.buckets if bucket in present}
        self.plans = [plan for bucket in self.buckets for plan in self.starts(bucket)]
        for plan in dict.fromkeys(self._present.values()):
            self.plans += self._nearest_plans(plan, neighbours)

    def default(self, bucket):
        return default_plan(self._workload(bucket))

    def starts(self, bucket):
        """The default, its shortlist, and the present plans of this bucket and those beside it."""
        workload = self._workload(bucket)
        nearby = [
            plan
            for tokens, plan in self._present.items()
            if bucket / 2 <= tokens <= 2 * bucket
            and (plan.gate_up.block_m > 1 or bucket <= MOST_GEMV_TOKENS)
        ]
        return list(dict.fromkeys([default_plan(workload), *nearby, *shortlist(workload)]))

    def alternatives(self, plan, stage):
        """The plan with each other kernel of the pool at one stage, in each of its schedules."""
        field = "gate_up" if stage == 1 else "down"
        alike = [other for other in self.plans if other.non_temporal == plan.non_temporal]
        compiled = {machine_code(getattr(other, field)) for other in alike}
        plans = []
        for tile in self._variants(plan, stage):
            if machine_code(tile) in compiled and not (stage == 1 and plan.ksplit > 1):
                with suppress(InvalidCandidate):
                    plans.append(MoePlan.of(replace(plan, **{field: tile}).candidate()))
        return plans

    def _nearest_plans(self, plan, count):
        def distance(tile):
            knobs = "block_n", "block_k", "warps", "num_stages", "repeat"
            doublings = (math.log2(getattr(tile, k) / getattr(plan.down, k)) for k in knobs)
            differs = tile.tma != plan.down.tma, tile.family != plan.down.family
            return sum(map(abs, doublings)) + sum(differs)

        if plan.gate_up.block_m == 1:
            return []
        others = {}
        for tile in sorted(self._variants(plan, 2), key=distance):
            if tile.compiled() != plan.down.compiled():
                others.setdefault(tile.compiled(), replace(plan, down=tile))
        return list(others.values())[:count]

    def _variants(self, plan, stage):
        block_m = plan.down.block_m
        group = GEMV if block_m == 1 else FP8 if plan.down.fp8 else SORTED
        variants = group_variants(self._workload(1), group, stage, block_m)
        return [tile for tile in variants if not tile.atomic]

    def _workload(self, bucket):
        spec, chip = self._spec, self._chip
        return Workload(spec, chip, spec.prepacks(chip), bucket, self.layer.global_experts)
