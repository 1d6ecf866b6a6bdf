"""Drives a search and its finals in this process, and remembers all that they asked for."""

from collections import Counter, defaultdict

from moetune.kernels.candidates import Group, Option
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.tuner.measure.compile_pool import outcome_of
from moetune.tuner.search.finals import Confirmation, Finals
from moetune.tuner.search.layer import LayerSearch
from moetune.tuner.search.protocol import ShapeTask

TRIAL_TIMINGS = 3


class Run:
    """One layer, tuned on anything with a runner's `check` and `time`."""

    def __init__(self, runner, tasks, budget=20, seed=0, sampler="gp", min_gain=0.0):
        self.runner, self.trials = runner, defaultdict(dict)
        self.batches, self.heats, self.confirmed, self.decisions = [], [], [], []
        self.search = search = LayerSearch(tasks, budget=budget, seed=seed, sampler=sampler)
        while batch := search.ask():
            self.batches.append(batch)
            for proposal in batch:
                shape, candidate = proposal.shape, proposal.candidate
                assert candidate not in self.trials[shape], f"{candidate} was tried twice"
                self.trials[shape][candidate] = self._measure(shape, candidate, TRIAL_TIMINGS)
                search.tell(proposal, self.trials[shape][candidate])
        assert search.finished
        for task in tasks:
            self.decisions += self._finals(task, min_gain)

    @property
    def proposals(self):
        return [proposal for batch in self.batches for proposal in batch]

    @property
    def keys(self):
        return {key for proposal in self.proposals for key in proposal.compile_keys}

    def new_keys_per_batch(self):
        """The sizes of the compile waves that a live sweep would wait for."""
        seen, waves = set(), []
        for batch in self.batches:
            waves.append({key for proposal in batch for key in proposal.compile_keys} - seen)
            seen |= waves[-1]
        return [len(wave) for wave in waves if wave]

    def _finals(self, task, min_gain):
        shape = task.shape
        known = {**task.reused, **task.spent, **self.trials[shape]}
        steps = Finals(task, known, min_gain).run(lambda c: self.search.is_stock(shape, c))
        outcomes = None
        while True:
            try:
                request = steps.send(outcomes)
            except StopIteration as end:
                return end.value
            if isinstance(request, Confirmation):
                self.confirmed.append(request.candidate)
                found = {request.candidate: self._measure(shape, request.candidate, 0, True)}
            else:
                self.heats.append(request)
                timed = shape.with_token(request.token or shape.token)
                found = {c: self._measure(timed, c, request.rounds) for c in request.candidates}
            known.update({c: outcome for c, outcome in found.items() if not outcome.ok})
            outcomes = list(found.values())

    def _measure(self, shape, candidate, count, thorough=False):
        try:
            self.runner.check(shape, candidate, thorough=thorough)
            return Outcome(TrialStatus.OK, tuple(self.runner.time(shape, candidate, count)))
        except (InvalidCandidate, WrongResult) as error:
            return outcome_of(error)


class TableRunner:
    """Gives each kernel name a time, or a list of times to cycle through. None cannot run."""

    def __init__(self, space, times, stage_times=True):
        self._space, self._times, self._stage_times = space, times, stage_times
        self.served = Counter()

    def space(self, shape):
        return self._space

    def check(self, shape, candidate, *, thorough=False):
        if any(self._times[name] is None for name in _names(candidate)):
            raise InvalidCandidate("does not compile")

    def time(self, shape, candidate, count):
        runs = [tuple(self._next(shape, name) for name in _names(candidate)) for _ in range(count)]
        return [Timing(sum(stages), stages if self._stage_times else ()) for stages in runs]

    def _next(self, shape, name):
        times = self._times[name] if isinstance(self._times[name], list) else [self._times[name]]
        self.served[shape, name] += 1
        return times[(self.served[shape, name] - 1) % len(times)]


def _names(candidate):
    return filter(None, (candidate.kernel_name1, candidate.kernel_name2))


def group(family, *stages):
    """A group of options that have nothing but their names."""
    return Group(family, 16, tuple(tuple(Option(n, {}, n) for n in names) for names in stages))


def tune(runner, shapes, budget=20, seed=0, sampler="gp", min_gain=0.0, **task_fields):
    tasks = [ShapeTask(shape, runner.space(shape), **task_fields) for shape in shapes]
    return Run(runner, tasks, budget, seed, sampler, min_gain)
