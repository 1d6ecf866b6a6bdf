"""A lab that measures in this process, and remembers all that it was asked."""

from collections import Counter, defaultdict

from moetune.kernels.candidates import Group, Option
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.tuner.search import tune_layer
from moetune.tuner.search.protocol import ShapeTask

TRIAL_TIMINGS = 3


class RunnerLab:
    """Drives anything with a runner's `check` and `time`."""

    def __init__(self, runner, stop_after=None):
        self.runner, self.stop_after = runner, stop_after
        self.trials = defaultdict(dict)
        self.batches, self.ahead, self.retimed, self.confirmed, self.decisions = [], [], [], [], []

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

    def compile_ahead(self, proposals):
        self.ahead += proposals

    def try_out(self, proposals):
        self.batches.append(list(proposals))
        for proposal in proposals:
            shape, candidate = proposal.shape, proposal.candidate
            assert candidate not in self.trials[shape], f"{candidate} was tried twice"
            self.trials[shape][candidate] = self._measure(shape, candidate, TRIAL_TIMINGS)
        return [self.trials[proposal.shape][proposal.candidate] for proposal in proposals]

    def retime(self, shape, candidates, rounds):
        self.retimed.append((shape, list(candidates)))
        return [self._measure(shape, candidate, rounds) for candidate in candidates]

    def confirm(self, shape, candidate):
        self.confirmed.append(candidate)
        try:
            self.runner.check(shape, candidate, thorough=True)
        except WrongResult:
            return False
        return True

    def decide(self, decision):
        self.decisions.append(decision)

    def out_of_time(self):
        return self.stop_after is not None and len(self.proposals) >= self.stop_after

    def _measure(self, shape, candidate, count):
        try:
            self.runner.check(shape, candidate)
            return Outcome(TrialStatus.OK, tuple(self.runner.time(shape, candidate, count)))
        except InvalidCandidate as error:
            return Outcome(TrialStatus.INVALID, reason=str(error))
        except WrongResult as error:
            return Outcome(TrialStatus.WRONG, reason=str(error))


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


def tune(runner, shapes, budget=20, seed=0, stop_after=None, **task_fields):
    """Tune a layer, and return the lab that saw it."""
    lab = RunnerLab(runner, stop_after)
    tasks = [ShapeTask(shape, runner.space(shape), **task_fields) for shape in shapes]
    tune_layer(tasks, lab, budget=budget, seed=seed)
    return lab
