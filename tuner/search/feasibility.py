"""The probability that an untried option runs, from the trials that are most like it.

Failures stay out of the model of times: the fastest tile is often the largest that fits,
right beside one that does not.
"""

from collections import defaultdict

import numpy as np
from scipy.spatial.distance import cdist

from moetune.tuner.search.encoding import Encoding, Floats, Ints
from moetune.tuner.search.observations import Times

# A tried entry counts for 1 if it has the same features, and for less the further away it is.
SAME_VARIANT_WEIGHT = 20.0
PRIOR_SUCCESSES = 0.1


def probability_to_run(encoding: Encoding, readings: Times, entries: Ints) -> Floats:
    worked = sorted({entry for point, seen in readings.items() if seen for entry in point.entries})
    shares = _failure_shares(encoding, readings, worked)
    if not shares:
        return np.ones(len(entries))
    tried = np.array([*shares, *worked])
    failure = np.minimum([*shares.values(), *[0.0] * len(worked)], 1.0)
    by_neighbours = _from_neighbours(encoding, entries, tried, failure)
    return by_neighbours * _from_feature_values(encoding, entries, tried, failure)


def _failure_shares(encoding: Encoding, readings: Times, worked: list[int]) -> dict[int, float]:
    """Each failure, shared among its stages. Code that ran on any shape is suspected last."""
    cleared, cleared_keys = set(worked), set(encoding.key[worked].tolist())
    shares: dict[int, float] = defaultdict(float)
    for point in (point for point, seen in readings.items() if seen is None):
        suspects = [entry for entry in point.entries if entry not in cleared]
        suspects = [e for e in suspects if encoding.key[e] not in cleared_keys] or suspects
        for entry in suspects:
            shares[entry] += 1 / len(suspects)
    return shares


def _from_neighbours(encoding: Encoding, entries: Ints, tried: Ints, failure: Floats) -> Floats:
    _, first, inverse = np.unique(
        encoding.variant[entries], return_index=True, return_inverse=True
    )
    _, some, same = np.unique(encoding.variant[tried], return_index=True, return_inverse=True)
    asked, known = entries[first], tried[some]
    weight = np.exp(-2 * cdist(encoding.features[asked], encoding.features[known], "sqeuclidean"))
    weight *= encoding.role[asked, None] == encoding.role[known]
    weight[encoding.variant[asked, None] == encoding.variant[known]] = SAME_VARIANT_WEIGHT
    failures = weight @ np.bincount(same, failure)
    successes = weight @ np.bincount(same, 1 - failure) + PRIOR_SUCCESSES
    return (successes / (successes + failures))[inverse]


def _from_feature_values(
    encoding: Encoding, entries: Ints, tried: Ints, failure: Floats
) -> Floats:
    """A penalty for a family, a setting or a knob's value that has only ever failed."""
    counts = np.zeros(len(entries))
    for column in encoding.features.T:
        seen = column[tried]
        for value in np.setdiff1d(seen, seen[failure == 0]):
            np.maximum(
                counts, failure[seen == value].sum() * (column[entries] == value), out=counts
            )
    return np.exp(-(counts**2) / 2)
