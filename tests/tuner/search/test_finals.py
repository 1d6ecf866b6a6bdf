"""Never slower than today: who wins a shape, and on which timings."""

import pytest

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import InvalidCandidate, WrongResult
from tests.tuner.search.labs import TableRunner, group, tune
from tests.tuner.search.synthetic import layer


def named(name):
    return Candidate(name, block_m=16)


def runner_of(times, runner_type=TableRunner):
    rivals = [name for name in times if name not in ("default", "shipped", "requested")]
    shipped = named("shipped") if "shipped" in times else None
    return runner_type(Space((group("rivals", rivals),), named("default"), shipped), times)


def decide(times, budget=None, runner_type=TableRunner):
    requested = (named("requested"),) * ("requested" in times)
    lab = tune(runner_of(times, runner_type), layer(8), budget, requested=requested)
    return lab.decisions[0] if lab.decisions else None


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"default": 100, "rival": 99}, "rival"),
        ({"default": 100, "rival": 99.9}, "default"),
        ({"default": [97, 100, 103], "rival": [96, 99, 102]}, "default"),
        ({"default": [97, 100, 103], "rival": [94, 97, 100]}, "rival"),
        ({"default": [97, 100, 103], "rival": [87, 90, 93]}, "rival"),
        ({"default": [100, 100, 100, 100, 300], "rival": 98}, "rival"),
        ({"default": 100, "shipped": 100.1, "rival": 100}, "shipped"),
        ({"default": 100, "shipped": 110, "rival": 100}, "default"),
        ({"default": 100, "requested": 90, "rival": 89.9}, "requested"),
        ({"default": 100, "requested": [81, 101, 121], "rival": 98}, "rival"),
        ({"default": None, "shipped": None, "rival": 500}, "rival"),
    ],
)
def test_an_incumbent_stays_unless_beaten_by_more_than_the_noise(times, winner):
    decision = decide(times)
    assert decision.candidate == named(winner)
    assert decision.is_default == (winner == "default")


def test_incumbents_are_tried_even_beyond_the_budget():
    times = {"default": 100, "shipped": 90, "requested": 80, "a": 1, "b": 1}
    assert decide(times, budget=1).candidate == named("requested")


def test_a_lucky_trial_does_not_survive_its_retiming():
    decision = decide({"default": 100, "lucky": [80] * 3 + [105] * 20, "steady": 81})
    assert (decision.candidate, decision.us, decision.default_us) == (named("steady"), 81, 100)


def test_the_best_of_the_rest_is_raced_when_every_finalist_was_lucky():
    decision = decide({"default": 100, "lucky": [70] * 3 + [105] * 20, "steady": 81})
    assert decision.candidate == named("steady")


def test_clear_losers_are_not_timed_again():
    lab = tune(runner_of({"default": 200, "best": 100, "close": 101, "far": 120}), layer(8))
    retimed = {candidate for _, candidates in lab.retimed for candidate in candidates}
    assert retimed == {named("default"), named("best"), named("close")}


class WrongWhenLopsided(TableRunner):
    def check(self, shape, candidate, *, thorough=False):
        if thorough and candidate.kernel_name1.startswith("wrong"):
            raise WrongResult("lopsided routing")


def test_a_winner_that_fails_its_confirmation_gives_way_to_the_next():
    times = {"default": 100, "wrong1": 10, "wrong2": 20, "right": 50}
    assert decide(times, runner_type=WrongWhenLopsided).candidate == named("right")


class FailsWhenRetimed(TableRunner):
    def time(self, shape, candidate, count):
        if candidate == named("flaky") and self.served[shape, "flaky"]:
            raise InvalidCandidate("it ran only once")
        return super().time(shape, candidate, count)


def test_a_finalist_that_fails_its_retiming_is_out():
    times = {"default": 100, "flaky": 10, "sound": 50}
    assert decide(times, runner_type=FailsWhenRetimed).candidate == named("sound")


def test_a_shape_on_which_nothing_runs_gets_no_decision():
    assert decide({"default": None, "rival": None}) is None
