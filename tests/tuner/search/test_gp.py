"""The Gaussian process agrees with its own definitions."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from moetune.tuner.search.encoding import ESTIMATE, Encoding, as_array
from moetune.tuner.search.gp import BatchPosterior, Posterior, Prior
from moetune.tuner.search.protocol import ShapeTask
from tests.tuner.search.synthetic import SyntheticRunner, layer


@pytest.fixture(scope="module")
def data():
    """A prior, and made-up values for whole trials, pairs and lone stages."""
    random = np.random.default_rng(0)

    def estimated(options):
        return tuple(
            replace(option, features={**option.features, ESTIMATE: random.uniform(1, 2)})
            for option in options
        )

    runner = SyntheticRunner(names=(24, 24))
    groups = tuple(replace(g, stages=tuple(map(estimated, g.stages))) for g in runner.groups)
    tasks = [ShapeTask(s, replace(runner.space(s), groups=groups)) for s in layer(1, 16, 512)]
    encoding = Encoding(tasks)
    trials = [b.point([random.choice(stage) for stage in b.stages]) for b in encoding.blocks]
    points = as_array([*trials[::2], *(point.parts[0] for point in trials[1::4])])
    with threadpool_limits(1):  # as in a sweep
        yield Prior(encoding), points, random.uniform(0, 2, len(points))


def test_the_gradient_matches_finite_differences(data):
    prior, points, values = data

    def negative_log_likelihood(theta):
        return Prior(prior.encoding, theta).negative_log_likelihood(points, values)[0]

    steps = 1e-3 * np.eye(len(prior.theta))
    slopes = [
        (negative_log_likelihood(prior.theta + h) - negative_log_likelihood(prior.theta - h))
        / 2e-3
        for h in steps
    ]
    assert prior.negative_log_likelihood(points, values)[1] == pytest.approx(
        slopes, rel=0.01, abs=0.02
    )


def test_the_fast_prediction_matches_the_joint_one(data):
    prior, points, values = data
    posterior = Posterior(prior, points, values)
    entries = np.arange(0, len(prior.encoding), 7)
    lone = np.full((len(entries), 3), -1)
    lone[np.arange(len(entries)), prior.encoding.role[entries]] = entries
    belief = BatchPosterior(posterior, lone)
    mean, variance = posterior.of_entries(entries)
    assert mean == pytest.approx(belief.mean, abs=1e-3)
    assert variance == pytest.approx(belief.variance, abs=1e-3)


def test_an_expected_result_removes_as_much_doubt_as_a_real_one(data):
    prior, points, values = data
    belief = BatchPosterior(Posterior(prior, points[3:], values[3:]), points)
    for index in range(3):
        belief.condition_on(index)
    measured = BatchPosterior(Posterior(prior, points, values), points)
    assert belief.variance == pytest.approx(measured.variance, abs=1e-6)
