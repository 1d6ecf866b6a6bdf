"""The search on recorded sweeps of vLLM's kernel."""

from dataclasses import replace
from functools import cache
from statistics import geometric_mean

from moetune.kernels.backends.replay.runner import config_of
from moetune.tuner.search.protocol import ShapeTask
from tests.tuner.search.driver import Run, tune
from tests.tuner.search.recorded import LANDSCAPES, Recorded, without_estimates

DEFAULT_LOSS = 1.0025

recorded = cache(Recorded)


def replay(path, runner=None):
    landscape = recorded(path)
    run = tune(runner or landscape.runner(), landscape.shapes)
    return run, [landscape.ratio(d.shape, config_of(d.candidate)) for d in run.decisions]


def test_the_default_budget_comes_within_a_quarter_percent_with_100_configs():
    ratios = []
    for path in LANDSCAPES:
        run, own = replay(path)
        assert len(own) == 13
        assert len(run.proposals) <= 20 * 13
        assert len({proposal.candidate for proposal in run.proposals}) <= 100
        ratios += own
    assert len(ratios) == 52
    assert geometric_mean(ratios) < DEFAULT_LOSS
    assert sum(ratio <= 1.025 for ratio in ratios) >= 0.95 * len(ratios)


def test_without_the_roofline_the_search_still_works_but_misses_that_mark():
    runs = [replay(path, without_estimates(recorded(path).runner())) for path in LANDSCAPES]
    assert DEFAULT_LOSS < geometric_mean(r for _, ratios in runs for r in ratios) < 1.01


def test_trials_overrule_a_misleading_estimate():
    landscape = recorded(LANDSCAPES[-1])
    runner = landscape.runner()
    honest = runner.space
    # Each token count is given the estimates of the one at the other end of the layer.
    opposite = dict(zip(landscape.shapes, reversed(landscape.shapes), strict=True))
    runner.space = lambda shape: replace(honest(shape), groups=honest(opposite[shape]).groups)
    assert geometric_mean(replay(LANDSCAPES[-1], runner)[1]) < 1.015


def test_token_counts_added_to_a_tuned_layer_may_compile_kernels_of_their_own():
    landscape = recorded(LANDSCAPES[0])
    runner, decode = landscape.runner(), landscape.shapes[:5]
    earlier = tune(runner, decode)
    shapes = [*decode, *landscape.shapes[-2:]]
    tasks = [ShapeTask(shape, runner.space(shape), earlier.trials[shape]) for shape in shapes]
    run = Run(runner, tasks)
    assert len(run.proposals) == 40
    assert all(landscape.ratio(d.shape, config_of(d.candidate)) < 1.025 for d in run.decisions)
