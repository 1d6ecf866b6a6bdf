"""A layer's spaces as arrays: one entry for each shape, group, stage and option."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moetune.kernels.candidates import Candidate, Group, Option
from moetune.tuner.search.protocol import ShapeTask

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Mask = NDArray[np.bool_]

# The part of the layer that an entry runs. A one-stage group's options run all of it.
WHOLE, FIRST, SECOND = ROLES = (0, 1, 2)
ABSENT = -1

# A feature with a wider range is squeezed into this one, so that none drowns the others.
WIDEST_OCTAVES = 4.0
# The feature in which a backend may guess a stage's time. Only its ratios are used.
ESTIMATE = "estimate_us"
PRIOR_LOSS_OCTAVES = 2.0  # how far apart a step of 1 in the predicted loss sets two entries
# Losses count in full up to about this fraction, and by their logarithm beyond it: the model
# has to tell 1% from 2%, and need not tell twice as slow from three times.
KNEE = 0.1


class Point(NamedTuple):
    """A candidate on one shape, as the entry that fills each role."""

    whole: int = ABSENT
    first: int = ABSENT
    second: int = ABSENT

    @property
    def entries(self) -> list[int]:
        return [entry for entry in self if entry != ABSENT]

    @property
    def parts(self) -> list["Point"]:
        """Each stage as a point of its own."""
        if self.first == ABSENT or self.second == ABSENT:
            return [self]
        return [Point(first=self.first), Point(second=self.second)]


class Block(NamedTuple):
    """One group of one shape, and the entries of each of its stages."""

    task: int
    group: Group
    stages: tuple[range, ...]

    def point(self, entries: Sequence[int]) -> Point:
        return Point(entries[0]) if len(self.stages) == 1 else Point(ABSENT, *entries)

    def point_with(self, stage: int, entry: int) -> Point:
        """A point that has this entry in one stage, and the first entry in any other."""
        return self.point([entry if i == stage else s.start for i, s in enumerate(self.stages)])


class Encoding:
    """The feature matrix of a layer's spaces, and the way from its rows back to candidates.

    Pairs are never listed, so its size is the sum of the stages' lengths. Each array has one
    row an entry. Entries with equal `variant` are the same option at one block_m, whatever
    the token count and other settings; those with equal `key` share code.
    """

    def __init__(self, tasks: Sequence[ShapeTask]) -> None:
        self.tasks = tasks
        self.blocks: list[Block] = []
        self._options: list[Option] = []
        self._wholes: dict[int, dict[Hashable, int]] = {}
        self._by_settings: dict[Hashable, list[int]] = defaultdict(list)
        rows: list[tuple[int, int, int, int, int]] = []
        variants: dict[Hashable, int] = {}
        keys: dict[str, int] = {}
        for index, task in enumerate(tasks):
            for group in filter(len, task.space.groups):
                roles = (WHOLE,) if len(group.stages) == 1 else (FIRST, SECOND)
                stages = []
                for role, options in zip(roles, group.stages, strict=True):
                    stages.append(range(len(rows), len(rows) + len(options)))
                    self._options += options
                    for option in options:
                        identity = (group.block_m, role, option.name, option.params)
                        variant = variants.setdefault(identity, len(variants))
                        key = keys.setdefault(option.compile_key, len(keys))
                        rows.append((index, len(self.blocks), role, variant, key))
                self._by_settings[index, _settings(group)].append(len(self.blocks))
                self.blocks.append(Block(index, group, tuple(stages)))
        table = np.array(rows, dtype=np.int64).reshape(-1, 5)
        self.task, self.block, self.role, self.variant, self.key = table.T.copy()
        self.key_count, self.variant_count = len(keys), len(variants)
        self.stock = np.array([block.group.stock for block in self.blocks], bool)[self.block]
        self.log_tokens = np.log2([float(task.shape.token) for task in tasks])
        self.estimated, self.prior_loss = self._prior_losses()
        self.features = self._feature_matrix()

    def __len__(self) -> int:
        return len(self._options)

    def task_of(self, point: Point) -> int:
        return int(self.task[max(point)])

    def candidate(self, point: Point) -> Candidate:
        group = self.blocks[self.block[max(point)]].group
        return group.candidate(*(self._options[entry] for entry in point.entries))

    def compile_keys(self, point: Point) -> tuple[str, ...]:
        return tuple(self._options[entry].compile_key for entry in point.entries)

    def covering_points(self) -> Iterator[Point]:
        """A few points that, between them, hold every option and every group's settings."""
        entries = {*np.unique(self.variant, return_index=True)[1].tolist()}
        entries |= {block.stages[0].start for block in self.blocks}
        for entry in entries:
            stage = int(self.role[entry] == SECOND)
            yield self.blocks[self.block[entry]].point_with(stage, entry)

    def locate(self, task: int, candidate: Candidate) -> Point | None:
        """Where a candidate lies in a shape's space, if it does."""
        for index in self._by_settings.get((task, _settings(candidate)), []):
            block = self.blocks[index]
            for point in map(block.point, product(*self._matches(index, candidate))):
                if self.candidate(point) == candidate:
                    return point
        return None

    def _matches(self, index: int, candidate: Candidate) -> list[list[int]]:
        """For each stage of a block, the entries that a candidate could be made of."""
        block, options = self.blocks[index], self._options
        if len(block.stages) == 1:  # its options may all have one name, and differ in params
            if index not in self._wholes:
                self._wholes[index] = {
                    _identity(block.group, options[e]): e for e in block.stages[0]
                }
            entry = self._wholes[index].get((candidate.kernel_name1, frozenset(candidate.params)))
            return [[] if entry is None else [entry]]
        names, params = (candidate.kernel_name1, candidate.kernel_name2), set(candidate.params)
        return [
            [
                e
                for e in entries
                if options[e].name == name and params.issuperset(options[e].params)
            ]
            for entries, name in zip(block.stages, names, strict=True)
        ]

    def _prior_losses(self) -> tuple[Mask, Floats]:
        """Which entries have an estimate, and the loss that it predicts for them."""
        us = np.array([option.features.get(ESTIMATE, np.nan) for option in self._options], float)
        estimated = np.isfinite(us) & (us > 0)
        rivals = (self.task * len(ROLES) + self.role)[estimated]
        least = np.full(len(self.tasks) * len(ROLES), np.inf)
        np.minimum.at(least, rivals, us[estimated])
        prior_loss = np.zeros(len(self))
        prior_loss[estimated] = warp(us[estimated] / least[rivals] - 1)
        return estimated, prior_loss

    def _feature_matrix(self) -> Floats:
        columns: dict[str, Floats] = defaultdict(lambda: np.full(len(self), np.nan))
        for block in self.blocks:
            for name, value in _group_features(block.group).items():
                columns[name][block.stages[0].start : block.stages[-1].stop] = value
        for entry, option in enumerate(self._options):
            for name, value in option.features.items():
                columns[name][entry] = value
        scaled = [_in_octaves(name, columns[name]) for name in sorted(columns.keys() - {ESTIMATE})]
        scaled.append(PRIOR_LOSS_OCTAVES * self.prior_loss)
        distinct = {column.tobytes(): column for column in scaled if _varies(column)}
        return np.array(list(distinct.values()), np.float32).reshape(len(distinct), len(self)).T


def warp(loss: ArrayLike) -> Floats:
    """A relative loss in the model's warped units: linear up to KNEE, logarithmic beyond."""
    return np.log1p(np.log1p(loss) / KNEE)


def as_array(points: Iterable[Point]) -> Ints:
    return np.fromiter(chain.from_iterable(points), np.int64).reshape(-1, len(ROLES))


def _identity(group: Group, option: Option) -> Hashable:
    """A key for a one-stage group's candidate, far cheaper to build than the candidate."""
    return option.name, frozenset(dict(group.params + option.params).items())


def _settings(of: Group | Candidate) -> tuple[int, int, bool]:
    return of.block_m, of.ksplit, of.use_non_temporal_load


def _group_features(group: Group) -> dict[str, float]:
    """A group's settings as numbers. A word becomes a flag that is named `setting=word`."""
    features = {
        f"family={group.family}": 1.0,
        "group.block_m": float(group.block_m),
        "group.ksplit": float(max(group.ksplit, 1)),
        "group.non_temporal": float(group.use_non_temporal_load),
    }
    features.update({f"{name}={value}": 1.0 for name, value in group.params})
    return features


def _varies(column: Floats) -> bool:
    return len(column) > 0 and bool(np.ptp(column) > 1e-6)


def _in_octaves(name: str, values: Floats) -> Floats:
    """A column in which a step of 1 is a doubling, or a flag's flip."""
    if "=" in name:
        return np.nan_to_num(values)
    known = np.isfinite(values)
    if not known.any():
        return np.zeros_like(values)
    if values[known].min() > 0:
        octaves = np.log2(values)
    else:
        octaves = np.sign(values) * np.log2(1 + np.abs(values))
    # An option that lacks a feature sits in the middle of it; its family sets it apart.
    octaves = np.where(known, octaves - octaves[known].mean(), 0.0)
    return octaves / max(1.0, float(np.ptp(octaves)) / WIDEST_OCTAVES)
