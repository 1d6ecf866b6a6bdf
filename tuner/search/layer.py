"""Tunes one layer: first guesses, then waves of compiles and trials, then the finals."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product, zip_longest
from math import inf
from typing import NamedTuple

from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Outcome
from moetune.tuner.search.catalog import Catalog, Point
from moetune.tuner.search.finals import Finals, incumbents
from moetune.tuner.search.pacing import Order, Pacing, Spending
from moetune.tuner.search.protocol import DEFAULT_BUDGET, Lab, Proposal, ShapeTask
from moetune.tuner.search.sampler import LayerStudy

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
        self._spending = spending = Spending(sum(len(task.spent) for task in tasks))
        for index, task in enumerate(tasks):
            for candidate, outcome in {**task.reused, **task.spent}.items():
                attempt = self._attempt(index, candidate)
                self._record(attempt, outcome)
                if attempt.point:
                    self._study.recall(attempt.point, outcome)
                keys = spending.keys if candidate in task.spent else spending.stored_keys
                keys.update(self._proposal(attempt).compile_keys)

    def run(self, budget: int | None) -> None:
        sizes = (len(task.space) + len(incumbents(task)) for task in self._tasks)
        if budget is None or budget * len(self._tasks) >= sum(sizes):
            # Searching first means that a time limit still ends with a good winner.
            if sum(map(len, self._trials)) < DEFAULT_BUDGET * len(self._tasks):
                self._explore(min(budget or DEFAULT_BUDGET, DEFAULT_BUDGET))
            self._exhaust()
        else:
            self._explore(budget)
        self._decide()

    def _explore(self, budget: int) -> None:
        pacing = Pacing(self._catalog, budget, self._spending)
        first = self._enqueue(self._incumbents())
        if not self._lab.out_of_time():
            guesses = _in_turn(map(self._guesses, range(len(self._tasks))))
            known = set(first)
            new = (g for g in dict.fromkeys(guesses) if g not in known and self._is_untried(g))
            first += self._enqueue(list(islice(new, pacing.guesses())))
        self._run(first + self._ask(pacing.first_wave()))
        for order in pacing.orders():
            self._run(self._ask(order))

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

    def _incumbents(self) -> list[Attempt]:
        attempts = (
            self._attempt(index, candidate)
            for index, task in enumerate(self._tasks)
            for candidate in incumbents(task)
        )
        return list(filter(self._is_untried, attempts))

    def _guesses(self, index: int) -> Iterator[Attempt]:
        task = self._tasks[index]
        hints = (self._attempt(index, hint) for hint in dict.fromkeys(task.hints))
        legal_hints = islice((hint for hint in hints if hint.point), HINTS_PER_SHAPE)
        return _in_turn([legal_hints, (self._attempt(index, c) for c in task.space.starts)])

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

    def _is_untried(self, attempt: Attempt) -> bool:
        return attempt.candidate not in self._trials[attempt.task]

    def _enqueue(self, attempts: list[Attempt]) -> list[Attempt]:
        self._study.enqueue([attempt.point for attempt in attempts if attempt.point])
        self._launch(attempts)
        return attempts

    def _ask(self, order: Order) -> list[Attempt]:
        catalog = self._catalog
        if order.trials <= 0 or not len(catalog) or self._lab.out_of_time():
            return []
        points = self._study.ask(order)
        attempts = [Attempt(catalog.task_of(p), catalog.candidate(p), p) for p in points]
        self._launch(attempts)
        return attempts

    def _launch(self, attempts: Sequence[Attempt]) -> None:
        """Charge attempts to the budget, and start their compiles."""
        proposals = [self._proposal(attempt) for attempt in attempts]
        self._spending.trials += len(attempts)
        self._spending.keys.update(key for each in proposals for key in each.compile_keys)
        if proposals:
            self._lab.compile_ahead(proposals)

    def _run(self, attempts: Sequence[Attempt], tell: bool = True) -> None:
        if attempts:
            outcomes = self._lab.try_out([self._proposal(attempt) for attempt in attempts])
            for attempt, outcome in zip(attempts, outcomes, strict=True):
                self._record(attempt, outcome)
                if attempt.point and tell:
                    self._study.tell(attempt.point, outcome)

    def _record(self, attempt: Attempt, outcome: Outcome) -> None:
        task, candidate, point = attempt
        self._trials[task][candidate] = outcome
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
