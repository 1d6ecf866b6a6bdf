"""The gain that is shown everywhere: a winner's over what the server would otherwise run."""

from collections.abc import Iterable
from enum import Enum
from statistics import geometric_mean
from typing import NamedTuple

from moetune.db.records import Winner
from moetune.kernels.results import MOST_NOISE
from moetune.kernels.shapes import RouterShape, Shape


class Reference(str, Enum):
    """What the server would run without the winner, in order of precedence."""

    TABLE = "table"  # the row of the table that was given as the baseline
    PEER = "peer"  # the serving engine's own kernels, where they are not the backend's
    SHIPPED = "shipped"
    DEFAULT = "default"


class Gain(NamedTuple):
    """Two times that were taken in turns, and the relative gap that chance could open."""

    over: Reference
    before_us: float
    us: float
    noise: float | None

    @property
    def is_loss(self) -> bool:
        """Whether the winner is slower by more than the noise."""
        return self.us > self.before_us * (1 + (self.noise or 0))

    @property
    def is_within_noise(self) -> bool:
        noise = self.noise or 0
        is_proven = noise <= MOST_NOISE and self.before_us > self.us * (1 + noise)
        return not (is_proven or self.is_loss)

    @property
    def ratio(self) -> float:
        """How many times as fast the winner is. It is 1 where chance could explain the gap."""
        return 1.0 if self.is_within_noise else self.before_us / self.us


def gain_of(winner: Winner) -> Gain | None:
    """None for an imported row, or where nothing was timed beside the winner."""
    return _gain(winner, winner.peer_us)


def gain_over_baseline(winner: Winner) -> Gain | None:
    """What the search added to the backend's own best row, whatever the engine would run."""
    return _gain(winner, None)


def gain_over_peer(winner: Winner) -> Gain | None:
    return gain_from(winner.us, winner.noise, None, None, winner.peer_us, None)


def _gain(winner: Winner, peer_us: float | None) -> Gain | None:
    baseline = winner.baseline
    kind, baseline_us = (baseline.kind.value, baseline.us) if baseline else (None, None)
    return gain_from(winner.us, winner.noise, kind, baseline_us, peer_us, winner.default_us)


def gain_from(
    us: float | None,
    noise: float | None,
    baseline_kind: str | None,
    baseline_us: float | None,
    peer_us: float | None,
    default_us: float | None,
) -> Gain | None:
    """`gain_of` on a winner's columns, for lists that cannot afford to read whole winners."""
    if not us:
        return None
    if peer_us and baseline_kind != Reference.TABLE:
        return Gain(Reference.PEER, peer_us, us, noise)
    if baseline_us:
        return Gain(Reference(baseline_kind), baseline_us, us, noise)
    # The first release stored no baseline, only the default's time.
    return Gain(Reference.DEFAULT, default_us, us, noise) if default_us else None


def counts_in_mean(shape: Shape) -> bool:
    """A gate takes so few microseconds that its ratio would overstate a sweep's gain."""
    return not (isinstance(shape, RouterShape) and shape.is_gate)


def mean_gain(gains: Iterable[Gain | None]) -> float | None:
    """The geometric mean, in which a gain inside the noise counts as none."""
    ratios = [gain.ratio for gain in gains if gain]
    return geometric_mean(ratios) if ratios else None
