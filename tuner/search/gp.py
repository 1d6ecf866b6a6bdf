"""A Gaussian process over an encoding's entries, observed through sums of them.

A point's value is the sum of its entries' values, so one model learns from a stage's own
time and from a whole layer's. Entries in different roles are independent.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize
from scipy.special import ndtr

from moetune.tuner.search.encoding import ABSENT, ROLES, Encoding, Floats, Ints

# A stage is taken to be half of the layer.
ROLE_SHARE = np.array([1.0, 0.5, 0.5])
# Prior means, in warped units. Without an estimate it is a loss of nearly 2x, which keeps the
# search near what is good. With one it is a loss of 10%, plus 0.8 times the estimated loss.
PRIOR_MEAN = 2.0
ESTIMATED_MEAN, PRIOR_LOSS_WEIGHT = 0.7, 0.8
TAIL_INFLATION = 2.0  # kernels have cliffs, so errors have longer tails than a normal's
FIT_STEPS = 15
CHUNK = 512  # entries predicted at a time, so that the temporaries stay in cache


class Scales(NamedTuple):
    """The prior's variances, and the length scale along the token count."""

    shared: float = 0.3  # smooth in the features, and alike at every token count
    local: float = 0.7  # smooth in the features, and drifting with the token count
    variant: float = 0.02  # one variant's own, which its features do not explain
    level: float = 0.1  # common to all of a shape's entries
    slope: float = 0.1  # the uncertainty of PRIOR_LOSS_WEIGHT
    noise: float = 0.01
    token_length: float = 4.0  # in doublings


FEATURE_LENGTH = 2.5
SCALE_SPREAD = 0.7
LENGTH_SPREAD = 0.6


class Prior:
    """The mean and covariance. `theta` holds the logs of `Scales` and of each length scale."""

    def __init__(self, encoding: Encoding, theta: Floats | None = None) -> None:
        self.encoding = encoding
        self.theta = _hyperprior(encoding)[0] if theta is None else theta
        values = np.exp(self.theta)
        self.scales = Scales(*values[: len(Scales._fields)].tolist())
        self._lengths = values[len(Scales._fields) :].astype(np.float32)
        gaps = np.abs(encoding.log_tokens[:, None] - encoding.log_tokens)
        self._token_gap = gaps / self.scales.token_length
        self._drift = np.exp(-self._token_gap)

    def entry_mean(self, entries: Ints) -> Floats:
        encoding = self.encoding
        predicted = ESTIMATED_MEAN + PRIOR_LOSS_WEIGHT * encoding.prior_loss[entries]
        share = ROLE_SHARE[encoding.role[entries]]
        return share * np.where(encoding.estimated[entries], predicted, PRIOR_MEAN)

    def entry_variance(self, entries: Ints) -> Floats:
        encoding, scales = self.encoding, self.scales
        variance = scales.shared + scales.local + scales.variant + scales.level
        share = ROLE_SHARE[encoding.role[entries]]
        return share**2 * (variance + scales.slope * encoding.prior_loss[entries] ** 2)

    def between_entries(self, left: Ints, right: Ints, dtype: type = np.float64) -> Floats:
        """The covariance of entries that all have one role."""
        encoding, scales = self.encoding, self.scales
        tasks, right_tasks = encoding.task[left], encoding.task[right]
        drift = self._drift[:, right_tasks].astype(dtype)
        covariance = _matern(self._distances(left, right, dtype))
        covariance *= (scales.shared + scales.local * drift)[tasks]
        rows, columns = np.nonzero(encoding.variant[left, None] == encoding.variant[right])
        covariance[rows, columns] += scales.variant * drift[tasks[rows], columns]
        covariance += (scales.level * np.eye(len(drift), dtype=dtype)[:, right_tasks])[tasks]
        spread: Floats = (scales.slope * encoding.prior_loss[left]).astype(dtype)
        covariance += np.outer(spread, encoding.prior_loss[right].astype(dtype))
        covariance *= float(ROLE_SHARE[encoding.role[left[0]]] ** 2)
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

    def fitted(self, points: Ints, values: Floats) -> "Prior":
        """The maximum a posteriori hyperparameters, by L-BFGS from the present ones."""
        centre, spread = _hyperprior(self.encoding)
        residuals = values - self.mean(points)

        def loss(theta: Floats) -> tuple[float, Floats]:
            prior = Prior(self.encoding, theta)
            value, gradient = prior.negative_log_likelihood(points, residuals)
            stray = (theta - centre) / spread
            return value + float(stray @ stray) / 2, gradient + stray / spread

        bounds = list(zip(centre - 4 * spread, centre + 4 * spread, strict=True))
        options = {"maxfun": FIT_STEPS, "ftol": 1e-3}
        best = minimize(loss, self.theta, jac=True, bounds=bounds, options=options)
        return Prior(self.encoding, best.x)

    def negative_log_likelihood(self, points: Ints, residuals: Floats) -> tuple[float, Floats]:
        """The negative log marginal likelihood, and its gradient in `theta`."""
        encoding, scales = self.encoding, self.scales
        factor = _factor(self, points)
        weights = cho_solve((factor, True), residuals, check_finite=False)
        sensitivity = (_inverse(factor) - np.outer(weights, weights)) / 2
        gradient = np.zeros_like(self.theta)
        for role, rows in _roles(points):
            entries = points[rows, role]
            pairs = np.ix_(encoding.task[entries], encoding.task[entries])
            part = sensitivity[np.ix_(rows, rows)] * ROLE_SHARE[role] ** 2
            distances, drift = self._distances(entries, entries, np.float64), self._drift[pairs]
            smooth = part * _matern(distances)
            local = scales.local * smooth * drift
            same = encoding.variant[entries, None] == encoding.variant[entries]
            variant = scales.variant * part * same * drift
            prior_loss = encoding.prior_loss[entries]
            gradient[: len(scales)] += Scales(
                shared=scales.shared * smooth.sum(),
                local=local.sum(),
                variant=variant.sum(),
                level=scales.level * part[pairs[0] == pairs[1]].sum(),
                slope=scales.slope * prior_loss @ part @ prior_loss,
                noise=0.0,
                token_length=((local + variant) * self._token_gap[pairs]).sum(),
            )
            pull = part * (scales.shared + scales.local * drift) * np.exp(-distances)
            x = self._positions(entries, np.float64)
            gradient[len(scales) :] += 2 * (pull.sum(1) @ x**2 - ((pull @ x) * x).sum(0))
        gradient[Scales._fields.index("noise")] = np.diag(sensitivity) @ self.noise(points)
        return float(residuals @ weights / 2 + np.log(np.diag(factor)).sum()), gradient

    def noise(self, points: Ints) -> Floats:
        return self.scales.noise * ((points != ABSENT) @ ROLE_SHARE)

    def _positions(self, entries: Ints, dtype: type) -> Floats:
        return (self.encoding.features[entries]).astype(dtype) * (3**0.5 / self._lengths)

    def _distances(self, left: Ints, right: Ints, dtype: type) -> Floats:
        a, b = self._positions(left, dtype), self._positions(right, dtype)
        squares = (-2 * a) @ b.T
        squares += (a * a).sum(1)[:, None]
        squares += (b * b).sum(1)
        return np.sqrt(np.abs(squares, out=squares), out=squares)


class Posterior:
    """The posterior mean and variance, given the observed points."""

    def __init__(self, prior: Prior, points: Ints, values: Floats) -> None:
        self.prior, self.points = prior, points
        factor = _factor(prior, points)
        self.weights = cho_solve((factor, True), values - prior.mean(points))
        self.precision = _inverse(factor)

    def of_entries(self, entries: Ints) -> tuple[Floats, Floats]:
        """Means and variances in single precision: good for a shortlist, and fast."""
        roles = self.prior.encoding.role[entries]
        mean, variance = self.prior.entry_mean(entries), self.prior.entry_variance(entries)
        for role, rows in _roles(self.points):
            weights = self.weights[rows].astype(np.float32)
            precision = self.precision[np.ix_(rows, rows)]
            root = cholesky(precision, lower=True, check_finite=False).astype(np.float32)
            places = np.flatnonzero(roles == role)
            for start in range(0, len(places), CHUNK):
                chunk = places[start : start + CHUNK]
                seen = self.points[rows, role]
                cross = self.prior.between_entries(entries[chunk], seen, np.float32)
                explained = cross @ root
                mean[chunk] += cross @ weights
                variance[chunk] -= np.einsum("ij,ij->i", explained, explained)
        return mean, np.maximum(variance, 1e-6)


class BatchPosterior:
    """The joint posterior of some points, which narrows as trials are picked for a batch."""

    def __init__(self, posterior: Posterior, points: Ints) -> None:
        self._posterior, self._prior, self._points = posterior, posterior.prior, points
        self._cross = self._prior.between(points, posterior.points)
        self.mean = self._prior.mean(points) + self._cross @ posterior.weights
        explained = ((self._cross @ posterior.precision) * self._cross).sum(1)
        self.variance = np.maximum(self._prior.variance(points) - explained, 1e-9)
        self._updates = np.empty((0, len(points)))

    def condition_on(self, index: int) -> None:
        """The rank-1 update of the variance that measuring one of the points will make."""
        point = self._points[index : index + 1]
        covariance = self._prior.between(self._points, point)[:, 0]
        covariance -= self._cross @ (self._posterior.precision @ self._cross[index])
        covariance -= self._updates[:, index] @ self._updates
        update = covariance / np.sqrt(self.variance[index] + self._prior.noise(point)[0])
        self._updates = np.vstack([self._updates, update])
        self.variance = np.maximum(self.variance - update**2, 1e-9)


def expected_improvement(margin: Floats, variance: Floats) -> Floats:
    """Expected improvement under an equal mixture of the posterior and a wider normal."""
    return _positive_part(margin, variance) + _positive_part(margin, TAIL_INFLATION**2 * variance)


def _positive_part(margin: Floats, variance: Floats) -> Floats:
    """The expected positive part of a normal variable."""
    spread = np.sqrt(variance)
    z = margin / spread
    return np.maximum(spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)), 0.0)


def _hyperprior(encoding: Encoding) -> tuple[Floats, Floats]:
    """The centre and spread of the normal prior on `theta`."""
    features = encoding.features.shape[1]
    centre = np.log([*Scales(), *[FEATURE_LENGTH] * features])
    return centre, np.array([SCALE_SPREAD] * len(Scales._fields) + [LENGTH_SPREAD] * features)


def _roles(points: Ints) -> Iterator[tuple[int, Ints]]:
    """Each role that occurs, with the rows that fill it."""
    for role in ROLES:
        rows = np.flatnonzero(points[:, role] != ABSENT)
        if len(rows):
            yield role, rows


def _matern(distances: Floats) -> Floats:
    """Matérn 3/2, at distances that are already multiplied by the root of 3."""
    return (1 + distances) * np.exp(-distances)


def _factor(prior: Prior, points: Ints) -> Floats:
    covariance = prior.between(points, points) + np.diag(prior.noise(points))
    return cholesky(covariance, lower=True, check_finite=False)


def _inverse(factor: Floats) -> Floats:
    if not len(factor):  # LAPACK would complain on stdout
        return factor
    lower, _ = lapack.dpotri(factor, lower=True)
    return lower + np.tril(lower, -1).T
