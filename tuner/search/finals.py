"""Decides a shape: its fastest trials race its incumbents, and the winner is confirmed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import inf, log, sqrt
from statistics import mean

from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Decision, Outcome
from moetune.tuner.search.protocol import Lab, ShapeTask

FINALISTS = 5
FINALIST_RANGE = 0.03  # beyond the noise; a trial further behind the best is no finalist
HEAT_ROUNDS = 5
# A race has a second heat if the first left it open, and more only while noise is all that
# keeps an incumbent from losing by OPEN_GAIN.
MOST_HEATS = 6
OPEN_GAIN = 0.005
LEAST_GAIN = 0.002  # timers drift by this much even where their samples agree
STANDARD_ERRORS = 2.0

Times = Mapping[Candidate, Outcome]


def incumbents(task: ShapeTask) -> list[Candidate]:
    """What runs without this sweep. Of two that tie, the earlier stays."""
    known = (task.space.shipped, task.space.default, *task.requested)
    return list(dict.fromkeys(candidate for candidate in known if candidate is not None))


class Finals:
    """One shape's races. What fails in one of them is out of the next as well."""

    def __init__(self, task: ShapeTask, trials: Times, lab: Lab) -> None:
        self._task, self._lab = task, lab
        self._standing = {c: outcome for c, outcome in trials.items() if outcome.ok and outcome.us}
        self._confirmed: set[Candidate] = set()

    def decide(
        self, barred: Collection[Candidate] = (), holder: Candidate | None = None
    ) -> Decision | None:
        """The winner among the trials that are not `barred`. `holder` wins any tie."""
        task = self._task
        seniority = [*filter(None, [holder]), *incumbents(task)]
        second_chances = 1
        while field := {c: o for c, o in self._standing.items() if c not in barred}:
            seniors = [candidate for candidate in seniority if candidate in field]
            finalists = list(dict.fromkeys([*seniors, *_fastest(field)]))
            if not (times := self._race(finalists, seniors)):
                continue
            winner = _winner(times, seniors)
            # Finalists that got there by luck may have kept a better candidate out.
            outsider = min((_us(o) for c, o in field.items() if c not in finalists), default=inf)
            if second_chances and outsider * (1 + FINALIST_RANGE) < _us(times[winner]):
                second_chances -= 1
                continue
            if winner in self._confirmed or self._lab.confirm(task.shape, winner):
                self._confirmed.add(winner)
                default = times.get(task.space.default)
                return Decision(
                    task.shape,
                    winner,
                    us=_us(times[winner]),
                    default_us=default.us if default else None,
                    is_default=winner == task.space.default,
                    stage_us=times[winner].stage_us,
                )
            del self._standing[winner]
        return None

    def _race(self, finalists: Sequence[Candidate], seniors: Sequence[Candidate]) -> Times | None:
        """New timings, all from the same heats. None if a finalist failed in one."""
        times = self._heat(finalists)
        for heats in range(1, MOST_HEATS):
            if times is None or len(close := _within_noise(times, LEAST_GAIN)) == 1:
                break
            at_stake = _us(times[_winner(times, seniors)]) / min(map(_us, times.values())) - 1
            if heats > 1 and at_stake < OPEN_GAIN:
                break
            more = self._heat([each for each in times if each in close or each in seniors])
            times = more and {
                candidate: replace(outcome, timings=times[candidate].timings + outcome.timings)
                for candidate, outcome in more.items()
            }
        return times

    def _heat(self, runners: Sequence[Candidate]) -> Times | None:
        outcomes = self._lab.retime(self._task.shape, runners, HEAT_ROUNDS)
        times = dict(zip(runners, outcomes, strict=True))
        failed = [c for c, outcome in times.items() if not (outcome.ok and outcome.us)]
        for candidate in failed:
            del self._standing[candidate]
        if failed:
            return None
        self._standing.update(times)
        return times


def _fastest(trials: Times) -> list[Candidate]:
    ranked = sorted(trials, key=lambda candidate: _us(trials[candidate]))[:FINALISTS]
    return _within_noise({candidate: trials[candidate] for candidate in ranked}, FINALIST_RANGE)


def _winner(times: Times, seniors: Sequence[Candidate]) -> Candidate:
    """Each challenger in turn, the fastest last, has to beat the holder by more than the noise."""
    fastest = min(times, key=lambda candidate: _us(times[candidate]))
    holder, *challengers = (*seniors, fastest)
    for challenger in challengers:
        margin = max(_noise([times[holder], times[challenger]]), LEAST_GAIN)
        if _us(times[holder]) > _us(times[challenger]) * (1 + margin):
            holder = challenger
    return holder


def _within_noise(times: Times, slack: float) -> list[Candidate]:
    limit = min(map(_us, times.values())) * (1 + slack + _noise(times.values()))
    return [candidate for candidate, outcome in times.items() if _us(outcome) <= limit]


def _noise(outcomes: Collection[Outcome]) -> float:
    """The relative gap that chance can open between two of these medians."""
    deviations = []
    for outcome in outcomes:
        own = sorted(abs(log(timing.us / _us(outcome))) for timing in outcome.timings)
        # The sample at the median says nothing, and a stall must not pass for noise.
        deviations += own[len(own) % 2 : len(own) - len(own) // 5]
    if not deviations:
        return 0.0
    # For normal noise, those deviations average about 0.6 sigma, and a median's standard
    # error is 1.25 times a mean's.
    sigma = mean(deviations) / 0.6
    count = mean(len(outcome.timings) for outcome in outcomes)
    return STANDARD_ERRORS * 1.25 * sigma * sqrt(2 / count)


def _us(outcome: Outcome) -> float:
    assert outcome.us is not None
    return outcome.us
