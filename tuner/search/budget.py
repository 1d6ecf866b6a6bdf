"""Spreads a layer's trials and compiles over waves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, sqrt
from typing import NamedTuple

from moetune.tuner.search.encoding import Encoding
from moetune.tuner.search.protocol import DEFAULT_BUDGET

# A compile costs about ten timings, so a layer's token counts share their compiles: it gets
# this many keys a stage for each trial that one shape gets.
KEYS_PER_BUDGET = 5
WAVE_KEYS = 16  # keys that compile side by side on a typical GPU host
FEWEST_WAVES, MOST_WAVES = 2, 6  # after the warm starts; each waits for its slowest compile
WARM_START_SHARE = 0.5  # of the trials, at most, for starts and hints
BLIND_SHARE = 0.4  # of the trials, up to which a small first wave is filled by the sampler
COMPILING_SHARE = 2 / 3  # of a wave's trials; the others follow up on what those teach
CLOSING_ROUNDS = 3
# From this many shapes on, at the default budget or more, a batch is chosen while the one before
# it runs, which keeps GPUs and compilers busy. In a smaller search, each batch holds too much of
# what the next one needs to know.
OVERLAPPING_SHAPES = 10


class BatchLimits(NamedTuple):
    """The size of one batch: its trials, and the keys that it may compile.

    No trial is sure to follow a batch that is `last`. It is chosen while the `overlap` batches
    before it may still be running. A wave of compiles counts itself among the `waves_left`.
    """

    trials: int
    new_keys: int = 0
    last: bool = False
    overlap: int = 0
    waves_left: int = 0


@dataclass
class Spending:
    """What a layer has used of its budget. `stored_keys` are earlier sweeps', and free."""

    trials: int = 0
    keys: set[str] = field(default_factory=set)
    stored_keys: set[str] = field(default_factory=set)


class Budget:
    """A layer's limits on trials and compiles, and the sizes of the batches that spend them.

    It reads `spending` anew for each batch, so what one leaves unused goes to the next.
    """

    def __init__(self, encoding: Encoding, budget: int, spending: Spending) -> None:
        self._spending = spending
        self._trials = budget * len(encoding.tasks)
        self._stages = max((len(block.stages) for block in encoding.blocks), default=1)
        # Small budgets keep more of their keys: too few cannot span a layer's token counts.
        keys = KEYS_PER_BUDGET * max(budget, sqrt(budget * DEFAULT_BUDGET))
        # An option that compiles anew for some token counts or settings needs more of them.
        keys *= sqrt(max(encoding.key_count / max(encoding.variant_count, 1), 1))
        self._keys = self._stages * min(int(keys), self._trials)
        # Token counts that are new to a stored layer get their share, whatever the others used.
        new = sum(not (task.spent or task.reused) for task in encoding.tasks)
        share = self._keys * new // len(encoding.tasks)
        self._keys = max(self._keys, len(spending.keys - spending.stored_keys) + share)
        self._overlap = int(len(encoding.tasks) >= OVERLAPPING_SHAPES and budget >= DEFAULT_BUDGET)
        self._compiles_matter = encoding.key_count > WAVE_KEYS
        # One trial for each decision is kept back, to pair the best stages up.
        decisions = len(encoding.tasks) * (1 if encoding.stock.all() else 2)
        self._reserve = min(decisions * (self._stages - 1), self._trials // 4)

    def warm_starts(self) -> int:
        """How many starts and hints can be afforded."""
        return min(int(WARM_START_SHARE * self._trials), self._trials_left)

    def first_wave(self) -> BatchLimits:
        """The limits of the trials that join the warm starts, to compile on idle cores."""
        keys = min(WAVE_KEYS - len(self._spending.keys), self._keys_left) * self._compiles_matter
        room = int(BLIND_SHARE * self._trials) - self._spending.trials
        return BatchLimits(min(keys // self._stages, room), keys, waves_left=self._waves() + 1)

    def batches(self) -> Iterator[BatchLimits]:
        """The limits of each batch after the first wave."""
        for waves_left in range(self._waves(), 0, -1):
            left, keys = self._trials_to_explore, ceil(self._keys_left / waves_left)
            # Half a wave's trials are kept for what the last wave teaches.
            share = round(left / (waves_left + 0.5))
            wanted = max(share * COMPILING_SHARE, keys / self._stages)
            compiling = ceil(min(wanted, left / waves_left))
            # A wave compiles while the last one, and the trials that follow it up, are timed.
            yield BatchLimits(compiling, keys, overlap=2 * self._overlap, waves_left=waves_left)
            yield BatchLimits(share - compiling, overlap=self._overlap)
        for rounds_left in range(CLOSING_ROUNDS, 0, -1):
            trials = ceil(self._trials_to_explore / rounds_left)
            yield BatchLimits(trials, overlap=self._overlap * (rounds_left > 1))
        # First without compiling, then with, for as long as the sampler finds anything.
        yield BatchLimits(self._trials_left, last=True)
        while left := self._trials_left:
            yield BatchLimits(left, self._keys_left, last=True)
            if self._trials_left == left:
                return

    def _waves(self) -> int:
        if not self._compiles_matter:
            return MOST_WAVES
        keys = min(self._keys_left, self._stages * self._trials_to_explore)
        return min(max(round(keys / WAVE_KEYS), FEWEST_WAVES), MOST_WAVES)

    @property
    def _trials_left(self) -> int:
        return max(self._trials - self._spending.trials, 0)

    @property
    def _trials_to_explore(self) -> int:
        return max(self._trials_left - self._reserve, 0)

    @property
    def _keys_left(self) -> int:
        return max(self._keys - len(self._spending.keys - self._spending.stored_keys), 0)
