"""Warm starts for a search: the winners of similar shapes."""

import heapq
import threading
from bisect import bisect, insort
from collections.abc import Callable, Iterable, Sequence
from math import log2

from moetune.db import Winner
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Device
from moetune.kernels.shapes import Shape

NEAREST_LAYERS = 4
# Only this many layers on each side, in order of size, are compared, which bounds the cost.
WINDOW = 64
# Distances count doublings of a size; these are what other differences count as.
OTHER_COLUMN = 2.0
OTHER_DEVICE = 1.0

_Place = tuple[Shape, Device]


class Hints:
    """One backend's best candidates on one architecture, by layer. Threads may share it."""

    def __init__(
        self,
        device: Device,
        winners: Iterable[Winner],
        as_run: Callable[[Candidate], Candidate] = lambda candidate: candidate,
    ) -> None:
        """`winners` come in order of precedence. Each is hinted at in the form `as_run` gives."""
        self._device, self._as_run = device, as_run
        self._state = threading.Lock()
        self._layers: dict[_Place, dict[int, Candidate]] = {}
        for winner in winners:
            by_token = self._layers.setdefault((winner.shape.layer(), winner.target.device), {})
            by_token.setdefault(winner.shape.token, winner.candidate)
        self._by_size = sorted(self._layers, key=_size)

    def add(self, shape: Shape, candidate: Candidate) -> None:
        place = (shape.layer(), self._device)
        with self._state:
            if place not in self._layers:
                insort(self._by_size, place, key=_size)
            self._layers.setdefault(place, {})[shape.token] = candidate

    def near(
        self, shapes: Sequence[Shape], *, others_only: bool = False
    ) -> dict[Shape, tuple[Candidate, ...]]:
        """For each shape of one layer, a winner of each nearby layer, nearest first."""
        own = (layer := shapes[0].layer(), self._device)
        with self._state:
            middle = bisect(self._by_size, _size(own), key=_size)
            distances = (
                (_distance(own, other), self._layers[other])
                for other in self._by_size[max(middle - WINDOW, 0) : middle + WINDOW]
                if other[0].kind == layer.kind and not (others_only and other == own)
            )
            nearest = heapq.nsmallest(NEAREST_LAYERS, distances, key=lambda pair: pair[0])
            found = {shape: _winners_near(shape.token, nearest) for shape in shapes}
        return {shape: tuple(dict.fromkeys(map(self._as_run, found[shape]))) for shape in shapes}


def _winners_near(
    token: int, layers: Sequence[tuple[float, dict[int, Candidate]]]
) -> list[Candidate]:
    ranked = []
    for distance, by_token in layers:
        gap, tuned = min((abs(log2(tuned / token)), tuned) for tuned in by_token)
        ranked.append((distance + gap, by_token[tuned]))
    ranked.sort(key=lambda pair: pair[0])
    return [candidate for _, candidate in ranked]


def _size(place: _Place) -> tuple[str | int, ...]:
    return place[0].kind, *place[0].sizes().values()


def _distance(place: _Place, other: _Place) -> float:
    theirs, sizes = vars(other[0]), place[0].sizes()
    return (OTHER_DEVICE if place[1] != other[1] else 0) + sum(
        abs(log2(value / theirs[name])) if name in sizes else OTHER_COLUMN
        for name, value in vars(place[0]).items()
        if value != theirs[name]
    )
