"""The winners of similar shapes, from which a search starts."""

import heapq
import threading
from collections.abc import Iterable, Sequence
from math import log2

from moetune.db import Winner
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Device
from moetune.kernels.shapes import Shape

NEAREST_LAYERS = 4
# Distances count doublings of a size; these are what other differences count as.
OTHER_COLUMN = 2.0
OTHER_DEVICE = 1.0


class Hints:
    """One backend's winners on one architecture, by layer. Threads may share it."""

    def __init__(self, device: Device, winners: Iterable[Winner]) -> None:
        """`winners` come in order of precedence."""
        self._device = device
        self._state = threading.Lock()
        self._layers: dict[tuple[Shape, Device], dict[int, Candidate]] = {}
        for winner in winners:
            by_token = self._layers.setdefault((winner.shape.layer(), winner.target.device), {})
            by_token.setdefault(winner.shape.token, winner.candidate)

    def add(self, shape: Shape, candidate: Candidate) -> None:
        with self._state:
            self._layers.setdefault((shape.layer(), self._device), {})[shape.token] = candidate

    def near(self, shapes: Sequence[Shape]) -> dict[Shape, tuple[Candidate, ...]]:
        """For each shape of one layer, a winner of each nearby layer, nearest first."""
        layer = shapes[0].layer()
        with self._state:
            distances = (
                (_distance(layer, other) + OTHER_DEVICE * (device != self._device), by_token)
                for (other, device), by_token in self._layers.items()
                if other.kind == layer.kind
            )
            nearest = heapq.nsmallest(NEAREST_LAYERS, distances, key=lambda pair: pair[0])
            return {shape: _winners_near(shape.token, nearest) for shape in shapes}


def _winners_near(
    token: int, layers: Sequence[tuple[float, dict[int, Candidate]]]
) -> tuple[Candidate, ...]:
    ranked = []
    for distance, by_token in layers:
        gap, tuned = min((abs(log2(tuned / token)), tuned) for tuned in by_token)
        ranked.append((distance + gap, by_token[tuned]))
    ranked.sort(key=lambda pair: pair[0])
    return tuple(dict.fromkeys(candidate for _, candidate in ranked))


def _distance(layer: Shape, other: Shape) -> float:
    theirs, sizes = other.columns(), layer.sizes()
    return sum(
        abs(log2(value / theirs[name]))
        if name in sizes
        else OTHER_COLUMN * (value != theirs[name])
        for name, value in layer.columns().items()
    )
