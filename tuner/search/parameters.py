"""Trials as Optuna parameters, under the names that a tuned table gives them."""

from collections.abc import Iterable, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from moetune.kernels.candidates import Candidate

Distributions = dict[str, BaseDistribution]


def parameters_of(token: int, candidate: Candidate) -> dict[str, Any]:
    """The token count, the candidate's columns, and the backend's own parameters beside them."""
    columns = candidate.columns()
    return {**columns.pop("params"), "token": token, **columns}


def distributions_of(trials: Iterable[Mapping[str, Any]]) -> Distributions:
    """One distribution for each parameter that varies. A trial that lacks one has None there."""
    rows = list(trials)
    names = sorted({name for row in rows for name in row})
    seen = {name: {row.get(name) for row in rows} for name in names}
    return {name: _spanning(values) for name, values in seen.items() if len(values) > 1}


def _spanning(values: set[Any]) -> BaseDistribution:
    if all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values), log=min(values) > 0)
    return CategoricalDistribution(sorted(values, key=str))
