"""A Gaussian process over a catalog's entries, observed through sums of them.

A point's value is the sum of its entries' values, so one model learns from a stage's own
time and from a whole layer's. Entries in different roles are independent.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize
from scipy.special import ndtr

from moetune.tuner.search.catalog import ABSENT, ROLES, Catalog, Floats, Ints

# A stage is taken to be half of the layer.
ROLE_SHARE = np.array([1.0, 0.5, 0.5])
# An untried entry is expected to be nearly twice as slow as the best, which keeps the search
# near what is good. One with an estimate is expected to lose a tenth, and most of its handicap.
PRIOR_MEAN = 2.0
ESTIMATED_MEAN, HANDICAP_TRUST = 0.7, 0.8
OVERCONFIDENCE = 2.0  # kernels have cliffs, so errors have longer tails than a normal's
FIT_STEPS = 15
CHUNK = 512  # entries predicted at a time, so that the temporaries stay in cache


class Scales(NamedTuple):
    """The kernel's variances, and how many doublings of the token count a lesson carries."""

    shared: float = 0.3  # smooth in the features, and alike at every token count
    local: float = 0.7  # smooth in the features, and drifting with the token count
    quirk: float = 0.02  # one variant's own, which its features do not explain
    level: float = 0.1  # common to all of a shape's entries
    trust: float = 0.1  # the doubt in HANDICAP_TRUST
    noise: float = 0.01
    token_reach: float = 4.0


FEATURE_REACH = 2.5
SCALE_SPREAD = 0.7
REACH_SPREAD = 0.6


class Kernel:
    """The prior. `theta` holds the logs of `Scales` and of each feature's reach."""

    def __init__(self, catalog: Catalog, theta: Floats | None = None) -> None:
        self.catalog = catalog
        self.theta = _prior(catalog)[0] if theta is None else theta
        values = np.exp(self.theta)
        self.scales = Scales(*values[: len(Scales._fields)].tolist())
        self._reach = values[len(Scales._fields) :].astype(np.float32)
        gaps = np.abs(catalog.log_tokens[:, None] - catalog.log_tokens)
        self._token_gap = gaps / self.scales.token_reach
        self._drift = np.exp(-self._token_gap)

    def entry_mean(self, entries: Ints) -> Floats:
        catalog = self.catalog
        foretold = ESTIMATED_MEAN + HANDICAP_TRUST * catalog.handicap[entries]
        share = ROLE_SHARE[catalog.role[entries]]
        return share * np.where(catalog.estimated[entries], foretold, PRIOR_MEAN)

    def entry_variance(self, entries: Ints) -> Floats:
        catalog, scales = self.catalog, self.scales
        variance = scales.shared + scales.local + scales.quirk + scales.level
        share = ROLE_SHARE[catalog.role[entries]]
        return share**2 * (variance + scales.trust * catalog.handicap[entries] ** 2)

    def between_entries(self, left: Ints, right: Ints, dtype: type = np.float64) -> Floats:
        """The covariance of entries that all have one role."""
        catalog, scales = self.catalog, self.scales
        tasks, right_tasks = catalog.task[left], catalog.task[right]
        drift = self._drift[:, right_tasks].astype(dtype)
        covariance = _matern(self._distances(left, right, dtype))
        covariance *= (scales.shared + scales.local * drift)[tasks]
        rows, columns = np.nonzero(catalog.variant[left, None] == catalog.variant[right])
        covariance[rows, columns] += scales.quirk * drift[tasks[rows], columns]
        covariance += (scales.level * np.eye(len(drift), dtype=dtype)[:, right_tasks])[tasks]
        doubt: Floats = (scales.trust * catalog.handicap[left]).astype(dtype)
        covariance += np.outer(doubt, catalog.handicap[right].astype(dtype))
        covariance *= float(ROLE_SHARE[catalog.role[left[0]]] ** 2)
        return covariance

    def between(self, left: Ints, right: Ints) -> Floats:
        """The covariance of two arrays of points."""
        covariance = np.zeros((len(left), len(right)))
        for role, rows in _roles(left):
            columns = np.flatnonzero(right[:, role] != ABSENT)
            if len(columns):
                block = self.between_entries(left[rows, role], right[columns, role])
                covariance[np.ix_(rows, columns)] += block
        return covariance

    def mean(self, points: Ints) -> Floats:
        return self.entry_mean(points).sum(1, where=points != ABSENT)

    def variance(self, points: Ints) -> Floats:
        return self.entry_variance(points).sum(1, where=points != ABSENT)

    def fitted(self, points: Ints, values: Floats) -> "Kernel":
        """The kernel that is most probable given the data, searched for from this one."""
        centre, spread = _prior(self.catalog)
        residuals = values - self.mean(points)

        def loss(theta: Floats) -> tuple[float, Floats]:
            misfit, gradient = Kernel(self.catalog, theta).misfit(points, residuals)
            stray = (theta - centre) / spread
            return misfit + float(stray @ stray) / 2, gradient + stray / spread

        bounds = list(zip(centre - 4 * spread, centre + 4 * spread, strict=True))
        options = {"maxfun": FIT_STEPS, "ftol": 1e-3}
        best = minimize(loss, self.theta, jac=True, bounds=bounds, options=options)
        return Kernel(self.catalog, best.x)

    def misfit(self, points: Ints, residuals: Floats) -> tuple[float, Floats]:
        """The negative log marginal likelihood, and its gradient in `theta`."""
        catalog, scales = self.catalog, self.scales
        factor = _factor(self, points)
        weights = cho_solve((factor, True), residuals, check_finite=False)
        slope = (_inverse(factor) - np.outer(weights, weights)) / 2
        gradient = np.zeros_like(self.theta)
        for role, rows in _roles(points):
            entries = points[rows, role]
            pairs = np.ix_(catalog.task[entries], catalog.task[entries])
            part = slope[np.ix_(rows, rows)] * ROLE_SHARE[role] ** 2
            distances, drift = self._distances(entries, entries, np.float64), self._drift[pairs]
            smooth = part * _matern(distances)
            local = scales.local * smooth * drift
            same = catalog.variant[entries, None] == catalog.variant[entries]
            quirk = scales.quirk * part * same * drift
            gradient[: len(scales)] += Scales(
                shared=scales.shared * smooth.sum(),
                local=local.sum(),
                quirk=quirk.sum(),
                level=scales.level * part[pairs[0] == pairs[1]].sum(),
                trust=scales.trust * catalog.handicap[entries] @ part @ catalog.handicap[entries],
                noise=0.0,
                token_reach=((local + quirk) * self._token_gap[pairs]).sum(),
            )
            pull = part * (scales.shared + scales.local * drift) * np.exp(-distances)
            x = self._positions(entries, np.float64)
            gradient[len(scales) :] += 2 * (pull.sum(1) @ x**2 - ((pull @ x) * x).sum(0))
        gradient[Scales._fields.index("noise")] = np.diag(slope) @ self.noise(points)
        return float(residuals @ weights / 2 + np.log(np.diag(factor)).sum()), gradient

    def noise(self, points: Ints) -> Floats:
        return self.scales.noise * ((points != ABSENT) @ ROLE_SHARE)

    def _positions(self, entries: Ints, dtype: type) -> Floats:
        return (self.catalog.features[entries]).astype(dtype) * (3**0.5 / self._reach)

    def _distances(self, left: Ints, right: Ints, dtype: type) -> Floats:
        a, b = self._positions(left, dtype), self._positions(right, dtype)
        squares = (-2 * a) @ b.T
        squares += (a * a).sum(1)[:, None]
        squares += (b * b).sum(1)
        return np.sqrt(np.abs(squares, out=squares), out=squares)


class Posterior:
    """What the observed points say of all the others."""

    def __init__(self, kernel: Kernel, points: Ints, values: Floats) -> None:
        self.kernel, self.points = kernel, points
        factor = _factor(kernel, points)
        self._weights = cho_solve((factor, True), values - kernel.mean(points))
        self.precision = _inverse(factor)

    def of_entries(self, entries: Ints) -> tuple[Floats, Floats]:
        """Means and variances in single precision: good for a shortlist, and fast."""
        roles = self.kernel.catalog.role[entries]
        mean, variance = self.kernel.entry_mean(entries), self.kernel.entry_variance(entries)
        for role, rows in _roles(self.points):
            weights = self._weights[rows].astype(np.float32)
            precision = self.precision[np.ix_(rows, rows)]
            root = cholesky(precision, lower=True, check_finite=False).astype(np.float32)
            places = np.flatnonzero(roles == role)
            for start in range(0, len(places), CHUNK):
                chunk = places[start : start + CHUNK]
                seen = self.points[rows, role]
                cross = self.kernel.between_entries(entries[chunk], seen, np.float32)
                explained = cross @ root
                mean[chunk] += cross @ weights
                variance[chunk] -= np.einsum("ij,ij->i", explained, explained)
        return mean, np.maximum(variance, 1e-6)

    def mean(self, points: Ints, cross: Floats) -> Floats:
        """`cross` is the covariance of `points` with the observed ones."""
        return self.kernel.mean(points) + cross @ self._weights


class Belief:
    """The joint posterior of some points, which narrows as trials are picked for a batch."""

    def __init__(self, posterior: Posterior, points: Ints) -> None:
        self._posterior, self._kernel, self._points = posterior, posterior.kernel, points
        self._cross = self._kernel.between(points, posterior.points)
        self.mean = posterior.mean(points, self._cross)
        explained = ((self._cross @ posterior.precision) * self._cross).sum(1)
        self.variance = np.maximum(self._kernel.variance(points) - explained, 1e-9)
        self._lessons = np.empty((0, len(points)))

    def expect_result(self, index: int) -> None:
        """Take away the doubt that measuring one of the points will remove."""
        point = self._points[index : index + 1]
        covariance = self._kernel.between(self._points, point)[:, 0]
        covariance -= self._cross @ (self._posterior.precision @ self._cross[index])
        covariance -= self._lessons[:, index] @ self._lessons
        lesson = covariance / np.sqrt(self.variance[index] + self._kernel.noise(point)[0])
        self._lessons = np.vstack([self._lessons, lesson])
        self.variance = np.maximum(self.variance - lesson**2, 1e-9)


def improvement(margin: Floats, variance: Floats) -> Floats:
    """The expected gain, where it is as likely as not that the model is too sure of itself."""
    return _positive_part(margin, variance) + _positive_part(margin, OVERCONFIDENCE**2 * variance)


def _positive_part(margin: Floats, variance: Floats) -> Floats:
    """The expected positive part of a normal variable."""
    spread = np.sqrt(variance)
    z = margin / spread
    return np.maximum(spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)), 0.0)


def _prior(catalog: Catalog) -> tuple[Floats, Floats]:
    """The centre and spread of the normal prior on `theta`."""
    features = catalog.features.shape[1]
    centre = np.log([*Scales(), *[FEATURE_REACH] * features])
    return centre, np.array([SCALE_SPREAD] * len(Scales._fields) + [REACH_SPREAD] * features)


def _roles(points: Ints) -> Iterator[tuple[int, Ints]]:
    """Each role that occurs, with the rows that fill it."""
    for role in ROLES:
        rows = np.flatnonzero(points[:, role] != ABSENT)
        if len(rows):
            yield role, rows


def _matern(distances: Floats) -> Floats:
    """Matérn 3/2, at distances that are already multiplied by the root of 3."""
    return (1 + distances) * np.exp(-distances)


def _factor(kernel: Kernel, points: Ints) -> Floats:
    covariance = kernel.between(points, points) + np.diag(kernel.noise(points))
    return cholesky(covariance, lower=True, check_finite=False)


def _inverse(factor: Floats) -> Floats:
    if not len(factor):  # LAPACK would complain on stdout
        return factor
    lower, _ = lapack.dpotri(factor, lower=True)
    return lower + np.tril(lower, -1).T
