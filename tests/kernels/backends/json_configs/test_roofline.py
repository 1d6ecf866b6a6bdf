from dataclasses import replace
from statistics import median

import pytest

from moetune.kernels.backends.json_configs.roofline import with_estimates
from moetune.kernels.backends.replay.runner import config_of
from moetune.kernels.candidates import Group, Option
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape
from tests.tuner.search.recorded import LANDSCAPES, Recorded

AXES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
LAYER = MoeShape(1, 4096, 1024, 64, 4)
SMALL, LARGE, SPILLING = (16, 64, 128, 4, 4), (128, 128, 64, 8, 3), (256, 256, 64, 4, 3)


def estimate(shape, config):
    option = Option("kernel", dict(zip(AXES, config, strict=True)), "key")
    (group,) = with_estimates(shape, [Group("vllm", config[0], ((option,),))])
    return group.stages[0][0].features["estimate_us"]


def test_small_tiles_suit_decode_and_large_ones_prefill_unless_they_spill():
    prefill = LAYER.with_token(8192)
    assert estimate(LAYER, SMALL) < estimate(LAYER, LARGE)
    assert estimate(prefill, LARGE) < estimate(prefill, SMALL) < estimate(prefill, SPILLING)


@pytest.mark.parametrize("path", LANDSCAPES, ids=lambda path: path.name)
def test_on_a_recorded_h100_the_lowest_estimates_are_near_the_fastest_config(path):
    recorded = Recorded(path)
    runner = recorded.runner()
    ratios = [
        min(recorded.ratio(shape, config_of(start)) for start in runner.space(shape).starts)
        for shape in recorded.shapes
    ]
    assert median(ratios) < 1.1
    assert max(ratios) < 1.4


@pytest.mark.parametrize("change", [{"token": LARGEST_SIZE}, {"expert": 4}, {"ep": 64}])
def test_extreme_shapes_get_a_finite_estimate(change):
    assert 0 < estimate(replace(LAYER, **change), (16, 32, 64, 1, 1)) < 1e15
