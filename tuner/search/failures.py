"""How likely an untried option is to run, judged by the trials that are most like it.

Failures stay out of the model of times: the fastest tile is often the largest that fits,
right beside one that does not.
"""

from collections import defaultdict

import numpy as np
from scipy.spatial.distance import cdist

from moetune.tuner.search.catalog import Catalog, Floats, Ints
from moetune.tuner.search.evidence import Readings

# A witness counts for 1 if it has the same features, and for less the further away it is.
SAME_VARIANT_WEIGHT = 20.0
BENEFIT_OF_DOUBT = 0.1


def chance_to_run(catalog: Catalog, readings: Readings, entries: Ints) -> Floats:
    worked = sorted({entry for point, seen in readings.items() if seen for entry in point.entries})
    blame = _blame(catalog, readings, worked)
    if not blame:
        return np.ones(len(entries))
    witnesses = np.array([*blame, *worked])
    guilt = np.minimum([*blame.values(), *[0.0] * len(worked)], 1.0)
    by_neighbours = _judge_by_neighbours(catalog, entries, witnesses, guilt)
    return by_neighbours * _judge_by_traits(catalog, entries, witnesses, guilt)


def _blame(catalog: Catalog, readings: Readings, worked: list[int]) -> dict[int, float]:
    """Each failure, shared among its stages. Code that ran on any shape is suspected last."""
    cleared, cleared_keys = set(worked), set(catalog.key[worked].tolist())
    blame: dict[int, float] = defaultdict(float)
    for point in (point for point, seen in readings.items() if seen is None):
        suspects = [entry for entry in point.entries if entry not in cleared]
        suspects = [e for e in suspects if catalog.key[e] not in cleared_keys] or suspects
        for entry in suspects:
            blame[entry] += 1 / len(suspects)
    return blame


def _judge_by_neighbours(
    catalog: Catalog, entries: Ints, witnesses: Ints, guilt: Floats
) -> Floats:
    _, first, inverse = np.unique(catalog.variant[entries], return_index=True, return_inverse=True)
    _, some, same = np.unique(catalog.variant[witnesses], return_index=True, return_inverse=True)
    asked, heard = entries[first], witnesses[some]
    weight = np.exp(-2 * cdist(catalog.features[asked], catalog.features[heard], "sqeuclidean"))
    weight *= catalog.role[asked, None] == catalog.role[heard]
    weight[catalog.variant[asked, None] == catalog.variant[heard]] = SAME_VARIANT_WEIGHT
    against = weight @ np.bincount(same, guilt)
    in_favour = weight @ np.bincount(same, 1 - guilt) + BENEFIT_OF_DOUBT
    return (in_favour / (in_favour + against))[inverse]


def _judge_by_traits(catalog: Catalog, entries: Ints, witnesses: Ints, guilt: Floats) -> Floats:
    """Shuns a family, a setting or a knob's value that has done nothing but fail."""
    strikes = np.zeros(len(entries))
    for column in catalog.features.T:
        seen = column[witnesses]
        for value in np.setdiff1d(seen, seen[guilt == 0]):
            np.maximum(
                strikes, guilt[seen == value].sum() * (column[entries] == value), out=strikes
            )
    return np.exp(-(strikes**2) / 2)
