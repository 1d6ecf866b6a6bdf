import random

import pytest

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router.enumeration import all_plans
from moetune.kernels.ops.router.heuristics import default_plan, shortlist
from moetune.kernels.shapes import BF16, FP16, FP32, RouterShape
from tests.bench.router_sizes import HELD_OUT
from tests.bench.router_trials import H100, batches


@pytest.mark.parametrize("seed", range(40))
def test_any_size_has_a_shortlist_inside_its_space(seed):
    chance = random.Random(seed)
    experts = chance.choice([2, 8, 9, 60, 257, 1024])
    shape = RouterShape(
        token=2 ** chance.randrange(18),
        model_dim=chance.choice([1, 100, 2880, 16384]),
        expert=experts,
        topk=chance.randint(1, min(experts, 16)),
        dtype=chance.choice([FP32, BF16, FP16]),
        grounded=int(seed % 5 > 0),
    )
    assert default_plan(shape, H100) in shortlist(shape, H100)
    assert set(shortlist(shape, H100)) <= set(all_plans(shape, H100))


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "sm_120", "gfx942"])
def test_other_chips_do_not_get_hoppers_deep_pipelines(arch):
    assert default_plan(RouterShape(4096, 2048, 128), Chip(arch, 132)).variant.num_stages <= 2


def test_the_survey_never_sees_a_held_out_router():
    surveyed = {(t.shape.model_dim, t.shape.expert) for batch in batches() for t in batch}
    assert not surveyed & {(shape.model_dim, shape.expert) for shape in HELD_OUT}
