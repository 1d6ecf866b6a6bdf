"""Tunes one layer: first guesses, then waves of compiles and trials, then the finals."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product, zip_longest
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Outcome
from moetune.tuner.search.catalog import Catalog, Point
from moetune.tuner.search.finals import Finals, incumbents
from moetune.tuner.search.protocol import DEFAULT_BUDGET, Lab, Proposal, ShapeTask
from moetune.tuner.search.sampler import LayerStudy

# A compile costs about ten timings, so a layer's token counts share their compiles: it gets
# this many keys a stage for each trial that one shape gets.
KEYS_PER_BUDGET = 5
WAVES = 6  # rounds of compiling after the first guesses, which set the wall time
WAVE_KEYS = 16  # keys that compile side by side on a typical GPU host
GUESS_SHARE = 0.4  # of the budget, at most, for starts and hints
HINTS_PER_SHAPE = 2
CLEAR_LOSS = 1.1  # a trial this much slower than its shape's best needs no more timings
EXHAUSTIVE_BATCH = 128


class Attempt(NamedTuple):
    """A candidate on one of the layer's shapes. It has no point if it lies in no group."""

    task: int
    candidate: Candidate
    point: Point | None


class LayerSearch:
    def __init__(self, tasks: Sequence[ShapeTask], lab: Lab, seed: int) -> None:
        self._tasks, self._lab = tasks, lab
        self._catalog = Catalog(tasks)
        self._study = LayerStudy(self._catalog, seed)
        self._trials: list[dict[Candidate, Outcome]] = [{} for _ in tasks]
        self._patched: list[set[Candidate]] = [set() for _ in tasks]
        self._best_stock_us = [inf] * len(tasks)
        self._spent = sum(len(task.spent) for task in tasks)
        self._keys: set[str] = set()
        stored_keys: set[str] = set()
        for index, task in enumerate(tasks):
            for candidate, outcome in {**task.reused, **task.spent}.items():
                attempt = self._attempt(index, candidate)
                self._study.enqueue([attempt.point] if attempt.point else [])
                self._record(attempt, outcome)
                keys = self._keys if candidate in task.spent else stored_keys
                keys.update(self._proposal(attempt).compile_keys)
        self._free_keys = len(stored_keys - self._keys)
        self._keys |= stored_keys

    def run(self, budget: int | None) -> None:
        sizes = (len(task.space) + len(incumbents(task)) for task in self._tasks)
        if budget is None or budget * len(self._tasks) >= sum(sizes):
            # Searching first means that a time limit still ends with a good winner.
            self._explore(min(budget or DEFAULT_BUDGET, DEFAULT_BUDGET))
            self._exhaust()
        else:
            self._explore(budget)
        self._decide()

    def _explore(self, budget: int) -> None:
        trials = budget * len(self._tasks)
        guesses = self._first_guesses(trials)
        self._study.enqueue([attempt.point for attempt in guesses if attempt.point])
        self._launch(guesses)
        keys = self._key_allowance(trials) + self._free_keys
        for waves_left in range(WAVES, 0, -1):
            if self._lab.out_of_time():
                break
            # The last share of the trials is kept for what the last wave teaches.
            share = (trials - self._spent) / (waves_left + 0.5)
            new_keys = ceil((keys - len(self._keys)) / waves_left)
            wave = self._ask(ceil(share * 2 / 3), new_keys)
            self._run(guesses + wave)
            guesses = []
            self._run(self._ask(min(round(share) - len(wave), trials - self._spent), 0))
        self._run(guesses)
        for rounds_left in (3, 2, 1):
            self._run(self._ask(ceil((trials - self._spent) / rounds_left), 0))
        while batch := self._ask(trials - self._spent, max(keys - len(self._keys), 0)):
            self._run(batch)

    def _exhaust(self) -> None:
        """Try all that is left, compiling each batch while the one before it is timed."""
        untried = self._untried()
        batch: list[Attempt] = []
        while not self._lab.out_of_time():
            following = list(islice(untried, EXHAUSTIVE_BATCH))
            if not batch and not following:
                return
            self._launch(following)
            self._run(batch, tell=False)
            batch = following

    def _decide(self) -> None:
        for task, trials, patched in zip(self._tasks, self._trials, self._patched, strict=True):
            finals = Finals(task, trials, self._lab)
            if stock := finals.decide(barred=patched):
                self._lab.decide(stock)
            if all(group.stock for group in task.space.groups):
                continue
            if overall := finals.decide(holder=stock.candidate if stock else None):
                self._lab.decide(replace(overall, patched=True))

    def _first_guesses(self, trials: int) -> list[Attempt]:
        """The incumbents, then as many starts and hints as the budget can spare."""
        chosen = dict.fromkeys(
            self._attempt(index, candidate)
            for index, task in enumerate(self._tasks)
            for candidate in incumbents(task)
            if candidate not in self._trials[index]
        )
        if self._lab.out_of_time():
            return list(chosen)
        limit = len(chosen) + min(int(GUESS_SHARE * trials), trials - self._spent - len(chosen))
        for attempt in _in_turn(self._guesses(index) for index in range(len(self._tasks))):
            if len(chosen) < limit and attempt.candidate not in self._trials[attempt.task]:
                chosen[attempt] = None
        return list(chosen)

    def _guesses(self, index: int) -> Iterator[Attempt]:
        task = self._tasks[index]
        hints = (self._attempt(index, hint) for hint in dict.fromkeys(task.hints))
        legal_hints = islice((hint for hint in hints if hint.point), HINTS_PER_SHAPE)
        return _in_turn([legal_hints, (self._attempt(index, c) for c in task.space.starts)])

    def _key_allowance(self, trials: int) -> int:
        """The keys that `trials` may compile: fewer, the more shapes each key serves."""
        catalog = self._catalog
        if not len(catalog):
            return 0
        sharing = len(np.unique(catalog.key * len(self._tasks) + catalog.task)) / catalog.key_count
        stages = max(len(block.stages) for block in catalog.blocks)
        return round(stages * trials * min(1.0, KEYS_PER_BUDGET / sharing))

    def _untried(self) -> Iterator[Attempt]:
        """Each remaining candidate. Shapes take turns, so they share compiles and the time."""
        catalog = self._catalog

        def of_task(index: int) -> Iterator[Attempt]:
            seen = set(self._trials[index])
            own = [block for block in catalog.blocks if block.task == index]
            for block in sorted(own, key=lambda block: not block.group.stock):
                for point in map(block.point, product(*block.stages)):
                    if (candidate := catalog.candidate(point)) not in seen:
                        seen.add(candidate)
                        yield Attempt(index, candidate, point)

        return _in_turn(of_task(index) for index in range(len(self._tasks)))

    def _attempt(self, task: int, candidate: Candidate) -> Attempt:
        return Attempt(task, candidate, self._catalog.locate(task, candidate))

    def _ask(self, count: int, new_keys: int) -> list[Attempt]:
        if self._lab.out_of_time() or not len(self._catalog):
            return []
        catalog = self._catalog
        points = self._study.ask(count, max(new_keys, 0))
        attempts = [Attempt(catalog.task_of(p), catalog.candidate(p), p) for p in points]
        self._launch(attempts)
        return attempts

    def _launch(self, attempts: Sequence[Attempt]) -> None:
        """Charge attempts to the budget, and start their compiles."""
        proposals = [self._proposal(attempt) for attempt in attempts]
        self._spent += len(attempts)
        self._keys.update(key for proposal in proposals for key in proposal.compile_keys)
        if proposals:
            self._lab.compile_ahead(proposals)

    def _run(self, attempts: Sequence[Attempt], tell: bool = True) -> None:
        if attempts:
            outcomes = self._lab.try_out([self._proposal(attempt) for attempt in attempts])
            for attempt, outcome in zip(attempts, outcomes, strict=True):
                self._record(attempt, outcome, tell)

    def _record(self, attempt: Attempt, outcome: Outcome, tell: bool = True) -> None:
        task, candidate, point = attempt
        self._trials[task][candidate] = outcome
        if point and tell:
            self._study.tell(point, outcome)
        if point and not self._catalog.stock[max(point)]:
            self._patched[task].add(candidate)
        elif outcome.ok and outcome.us:
            self._best_stock_us[task] = min(self._best_stock_us[task], outcome.us)

    def _proposal(self, attempt: Attempt) -> Proposal:
        task, candidate, point = attempt
        best = self._best_stock_us[task]
        keys = self._catalog.compile_keys(point) if point else ()
        limit = None if best == inf else best * CLEAR_LOSS
        return Proposal(self._tasks[task].shape, candidate, keys, limit)


def _in_turn(queues: Iterable[Iterable[Attempt]]) -> Iterator[Attempt]:
    """The first of each queue, then the second of each, and so on."""
    return (attempt for rank in zip_longest(*queues) for attempt in rank if attempt is not None)
