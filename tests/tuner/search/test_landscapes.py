"""The search on recorded sweeps of vLLM's kernel."""

from dataclasses import replace
from functools import cache
from statistics import geometric_mean

from moetune.kernels.backends.replay.runner import config_of
from moetune.tuner.search import tune_layer
from moetune.tuner.search.protocol import ShapeTask
from tests.tuner.search.labs import RunnerLab, tune
from tests.tuner.search.recorded import LANDSCAPES, Recorded, without_estimates

recorded = cache(Recorded)


def replay(path, runner=None):
    landscape = recorded(path)
    lab = tune(runner or landscape.runner(), landscape.shapes)
    return lab, [landscape.ratio(d.shape, config_of(d.candidate)) for d in lab.decisions]


def test_the_default_budget_comes_within_half_a_percent_with_100_configs():
    ratios = []
    for path in LANDSCAPES:
        lab, own = replay(path)
        assert len(own) == 13
        assert len(lab.proposals) <= 20 * 13
        assert len({proposal.candidate for proposal in lab.proposals}) <= 100
        ratios += own
    assert len(ratios) == 52
    assert geometric_mean(ratios) < 1.005
    assert sum(ratio <= 1.025 for ratio in ratios) >= 0.95 * len(ratios)


def test_trials_overrule_a_misleading_estimate():
    landscape = recorded(LANDSCAPES[-1])
    runner = landscape.runner()
    honest = runner.space
    # Each token count is given the estimates of the one at the other end of the layer.
    opposite = dict(zip(landscape.shapes, reversed(landscape.shapes), strict=True))
    runner.space = lambda shape: replace(honest(shape), groups=honest(opposite[shape]).groups)
    assert geometric_mean(replay(LANDSCAPES[-1], runner)[1]) < 1.015


def test_the_search_needs_no_estimate():
    runner = without_estimates(recorded(LANDSCAPES[-1]).runner())
    assert geometric_mean(replay(LANDSCAPES[-1], runner)[1]) < 1.01


def test_token_counts_added_to_a_tuned_layer_may_compile_kernels_of_their_own():
    landscape = recorded(LANDSCAPES[0])
    runner, decode = landscape.runner(), landscape.shapes[:5]
    earlier = tune(runner, decode)
    lab = RunnerLab(runner)
    shapes = [*decode, *landscape.shapes[-2:]]
    tasks = [ShapeTask(shape, runner.space(shape), earlier.trials[shape]) for shape in shapes]
    tune_layer(tasks, lab, budget=20, seed=0)
    assert len(lab.proposals) == 40
    assert all(landscape.ratio(d.shape, config_of(d.candidate)) < 1.025 for d in lab.decisions)
