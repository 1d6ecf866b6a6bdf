"""The search of one layer: warm starts, then waves of compiles and trials."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product, zip_longest
from math import inf
from typing import NamedTuple

from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Outcome
from moetune.kernels.shapes import Shape
from moetune.tuner.search.budget import BatchLimits, Budget, Spending
from moetune.tuner.search.encoding import Encoding, Point
from moetune.tuner.search.protocol import DEFAULT_BUDGET, Proposal, ShapeTask
from moetune.tuner.search.study import LayerStudy

HINTS_PER_SHAPE = 2
CLEAR_LOSS = 1.1  # a trial this much slower than its shape's best needs no more timings
EXHAUSTIVE_BATCH = 128

# An empty batch means that the search has to be told more before it can go on.
Batches = Iterator[list[Proposal]]


class Attempt(NamedTuple):
    """A candidate on one of the layer's shapes. It has no point if it lies in no group."""

    task: int
    candidate: Candidate
    point: Point | None


class LayerSearch:
    """Proposes trials for all of a layer's shapes with `ask`, and learns from them with `tell`.

    `budget` is trials per shape, averaged over the layer; None tries everything. Incumbents
    count against it, and are proposed whatever is left.

    A batch may be asked for while the one before it runs. Each batch depends on a fixed set of
    earlier ones, whichever others have been told, so the proposals do not depend on the number
    of GPUs or on the order of their answers.
    """

    def __init__(
        self, tasks: Sequence[ShapeTask], *, budget: int | None, seed: int, sampler: str = "gp"
    ) -> None:
        self._tasks, self._sampler, self._seed = tasks, sampler, seed
        self._index = {task.shape: index for index, task in enumerate(tasks)}
        self._encoding = Encoding(tasks)
        self._proposed: list[set[Candidate]] = [set() for _ in tasks]
        self._best_stock_us = [inf] * len(tasks)
        self._running: deque[list[Attempt]] = deque()
        self._told: dict[tuple[int, Candidate], Outcome] = {}
        self._stored: list[tuple[Point, Outcome]] = []
        self._hints: Mapping[Shape, Sequence[Candidate]] = {}
        self._spending = spending = Spending(sum(len(task.spent) for task in tasks))
        for index, task in enumerate(tasks):
            for candidate, outcome in {**task.reused, **task.spent}.items():
                attempt = self._attempt(index, candidate)
                self._proposed[index].add(candidate)
                self._note_time(attempt, outcome)
                if attempt.point:
                    self._stored.append((attempt.point, outcome))
                keys = spending.keys if candidate in task.spent else spending.stored_keys
                keys.update(self._proposal(attempt).compile_keys)
        self._batches = self._all_batches(budget)
        self.finished = False

    def ask(self) -> list[Proposal]:
        """The next batch. It is empty if the search is `finished`, or must first be told more."""
        batch = next(self._batches, None)
        self.finished = batch is None
        return batch or []

    def tell(self, proposal: Proposal, outcome: Outcome) -> None:
        self._told[self._index[proposal.shape], proposal.candidate] = outcome

    def update_hints(self, hints: Mapping[Shape, Sequence[Candidate]]) -> None:
        """Newer hints than the tasks had. The last wave tries each shape's nearest one."""
        self._hints = hints

    def proposal_for(self, shape: Shape, candidate: Candidate) -> Proposal:
        """Any candidate with its compile keys, so that it is not compiled again."""
        return self._proposal(self._attempt(self._index[shape], candidate))

    def is_listed(self, shape: Shape, candidate: Candidate) -> bool:
        """Whether a candidate lies in one of a shape's groups."""
        return self._attempt(self._index[shape], candidate).point is not None

    def is_stock(self, shape: Shape, candidate: Candidate) -> bool:
        """Whether a candidate lies outside every group of the patched tier."""
        return self._is_stock(self._attempt(self._index[shape], candidate))

    def _all_batches(self, budget: int | None) -> Batches:
        sizes = (len(task.space) + len(task.incumbents) for task in self._tasks)
        if budget is not None and budget * len(self._tasks) < sum(sizes):
            yield from self._search(budget)
        else:
            # Searching first means that a time limit still ends with a good winner.
            searched = sum(map(len, self._proposed)) >= DEFAULT_BUDGET * len(self._tasks)
            yield from self._search(0 if searched else min(budget or inf, DEFAULT_BUDGET))
            yield from self._learn(but_for=0)
            remaining = self._remaining()
            while attempts := list(islice(remaining, EXHAUSTIVE_BATCH)):
                yield self._start(attempts)
                yield from self._learn(but_for=1, model=False)
        yield from self._learn(but_for=0, model=False)

    def _search(self, trials_per_shape: float) -> Batches:
        budget = Budget(self._encoding, int(trials_per_shape), self._spending)
        numbers = range(len(self._tasks))
        incumbents = (self._attempt(i, c) for i in numbers for c in self._tasks[i].incumbents)
        first = self._enqueue(incumbents)
        first += self._enqueue(_in_turn(map(self._warm_starts, numbers)), budget.warm_starts())
        limits = budget.first_wave()
        if first := first + self._sample(limits):
            yield self._start(first, limits.waves_left)
        for limits in budget.batches():
            yield from self._learn(but_for=limits.overlap)
            hinted = self._enqueue(
                self._newer_hints(), limits.trials // 2 * (limits.waves_left == 1)
            )
            rest = limits._replace(trials=limits.trials - len(hinted))
            if attempts := hinted + self._sample(rest):
                yield self._start(attempts, limits.waves_left)

    def _learn(self, *, but_for: int, model: bool = True) -> Batches:
        """Wait for all running batches `but_for` the newest few, and take their outcomes in."""
        while len(self._running) > but_for:
            while any(attempt[:2] not in self._told for attempt in self._running[0]):
                yield []
            for attempt in self._running.popleft():
                outcome = self._told.pop(attempt[:2])
                self._note_time(attempt, outcome)
                if attempt.point and model:
                    self._study.tell(attempt.point, outcome)

    @cached_property
    def _study(self) -> LayerStudy:
        """The study, made on first use, since a repeated sweep may not need it."""
        study = LayerStudy(self._encoding, self._sampler, self._seed)
        for point, outcome in self._stored:
            study.enqueue([point])
            study.tell(point, outcome)
        return study

    def _warm_starts(self, index: int) -> Iterator[Attempt]:
        task = self._tasks[index]
        hints = islice(self._in_space(index, task.hints), HINTS_PER_SHAPE)
        return _in_turn([hints, (self._attempt(index, c) for c in task.space.starts)])

    def _newer_hints(self) -> Iterator[Attempt]:
        for shape, hints in self._hints.items():
            yield from islice(self._in_space(self._index[shape], hints), 1)

    def _in_space(self, index: int, candidates: Iterable[Candidate]) -> Iterator[Attempt]:
        attempts = (self._attempt(index, candidate) for candidate in dict.fromkeys(candidates))
        return (attempt for attempt in attempts if attempt.point)

    def _remaining(self) -> Iterator[Attempt]:
        """Each untried candidate. Shapes take turns, so they share compiles and the time."""
        encoding = self._encoding

        def of_task(index: int) -> Iterator[Attempt]:
            own = [block for block in encoding.blocks if block.task == index]
            for block in sorted(own, key=lambda block: not block.group.stock):
                for point in map(block.point, product(*block.stages)):
                    yield Attempt(index, encoding.candidate(point), point)

        return filter(self._charge, _in_turn(map(of_task, range(len(self._tasks)))))

    def _enqueue(self, attempts: Iterable[Attempt], most: int | None = None) -> list[Attempt]:
        """Up to `most` of the attempts that are new, which the sampler did not choose."""
        new = list(islice(filter(self._charge, attempts), most))
        if points := [attempt.point for attempt in new if attempt.point]:
            self._study.enqueue(points)
        return new

    def _sample(self, limits: BatchLimits) -> list[Attempt]:
        encoding = self._encoding
        if limits.trials <= 0 or not len(encoding):
            return []
        points = self._study.ask(limits)
        attempts = (Attempt(encoding.task_of(p), encoding.candidate(p), p) for p in points)
        return list(filter(self._charge, attempts))

    def _charge(self, attempt: Attempt) -> bool:
        """Charge an attempt to the budget. False if it has been proposed before."""
        if attempt.candidate in self._proposed[attempt.task]:
            return False
        self._proposed[attempt.task].add(attempt.candidate)
        self._spending.trials += 1
        self._spending.keys.update(self._proposal(attempt).compile_keys)
        return True

    def _start(self, attempts: list[Attempt], waves_left: int = 0) -> list[Proposal]:
        self._running.append(attempts)
        return [self._proposal(attempt, waves_left) for attempt in attempts]

    def _attempt(self, task: int, candidate: Candidate) -> Attempt:
        return Attempt(task, candidate, self._encoding.locate(task, candidate))

    def _is_stock(self, attempt: Attempt) -> bool:
        return not attempt.point or bool(self._encoding.stock[max(attempt.point)])

    def _note_time(self, attempt: Attempt, outcome: Outcome) -> None:
        if outcome.ok and outcome.us and self._is_stock(attempt):
            self._best_stock_us[attempt.task] = min(self._best_stock_us[attempt.task], outcome.us)

    def _proposal(self, attempt: Attempt, waves_left: int = 0) -> Proposal:
        task, candidate, point = attempt
        best = self._best_stock_us[task]
        keys = self._encoding.compile_keys(point) if point else ()
        limit = None if best == inf else best * CLEAR_LOSS
        return Proposal(self._tasks[task].shape, candidate, keys, limit, waves_left)


def _in_turn(queues: Iterable[Iterable[Attempt]]) -> Iterator[Attempt]:
    """The first of each queue, then the second of each, and so on."""
    return (attempt for rank in zip_longest(*queues) for attempt in rank if attempt is not None)
