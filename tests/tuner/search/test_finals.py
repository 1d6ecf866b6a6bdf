"""Never slower than today: who wins a shape, and on which timings."""

import random
from dataclasses import replace

import pytest

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.tuner.search.finals import NoWinner
from tests.tuner.search.driver import TableRunner, group, tune
from tests.tuner.search.synthetic import layer


def named(name):
    return Candidate(name, block_m=16)


def runner_of(times, runner_type=TableRunner):
    rivals = [name for name in times if name not in ("default", "shipped", "requested", "table")]
    shipped = named("shipped") if "shipped" in times else None
    return runner_type(Space((group("rivals", rivals),), named("default"), shipped), times)


def decide(times, budget=None, runner_type=TableRunner, min_gain=0.0, **task):
    run = tune(
        *(runner_of(times, runner_type), layer(8), budget),
        min_gain=min_gain,
        requested=(named("requested"),) * ("requested" in times),
        active=(named("serving"),) if "serving" in times else (),
        table_row=named("table") if "table" in times else None,
        **task,
    )
    return run.decisions[0] if run.decisions else None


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
    run = tune(runner_of({"default": 200, "best": 100, "close": 101, "far": 120}), layer(8))
    retimed = {candidate for heat in run.heats for candidate in heat.candidates}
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


@pytest.mark.parametrize(
    ("times", "kind", "us"),
    [
        ({"default": 2000, "shipped": 100, "table": 90, "rival": 80}, "table", 90),
        ({"default": 2000, "shipped": 100, "rival": 100}, "shipped", 100),
        ({"default": 2000, "shipped": 100, "table": None, "rival": 80}, "shipped", 100),
        ({"default": 2000, "rival": 80}, "default", 2000),
    ],
)
def test_the_baseline_is_the_first_row_that_the_engine_would_launch(times, kind, us):
    decision = decide(times)
    assert (decision.baseline.kind, decision.baseline.us, decision.default_us) == (kind, us, 2000)


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"default": 100, "rival": 96}, "default"),
        ({"default": 100, "rival": 95}, "rival"),
        ({"default": 200, "serving": 100, "rival": 96}, "serving"),
        ({"default": 200, "serving": 100, "rival": 90}, "rival"),
        ({"default": 200, "serving": 100, "table": 98, "rival": 97}, "table"),
    ],
)
def test_a_least_gain_keeps_the_holder_but_never_one_slower_than_today(times, winner):
    assert decide(times, min_gain=0.05).candidate == named(winner)


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"table": 100, "serving": 99}, "table"),
        ({"table": 100, "serving": 96}, "table"),
        ({"table": 100, "serving": 94}, "serving"),
        ({"table": 100, "serving": 97, "rival": 94}, "rival"),
        ({"table": [60, 100, 170], "serving": [70, 120, 200]}, "table"),
        ({"table": [10, 100, 1000], "serving": 9}, "table"),
        ({"shipped": 100, "serving": 97}, "shipped"),
    ],
)
def test_a_given_baseline_is_the_holder_whatever_the_database_serves(times, winner):
    decision = decide({"default": 2000, **times}, min_gain=0.05, baseline_holds=True)
    assert decision.candidate == named(winner)


def test_a_deployed_row_changes_only_for_a_gain_that_its_stored_times_show():
    chance = random.Random(0)

    class Noisy(TableRunner):
        def time(self, shape, candidate, count):
            us = super().time(shape, candidate, 1)[0].us
            return [Timing(us * chance.lognormvariate(0, 0.3)) for _ in range(count)]

    times = {"default": 300, "table": 100, "serving": 90, "rival": 85}
    decisions = [decide(times, runner_type=Noisy, baseline_holds=True) for _ in range(60)]
    changed = [each for each in decisions if each.candidate != named("table")]
    assert 0 < len(changed) < len(decisions)
    assert all(each.baseline.us > each.us * (1 + each.noise) for each in changed)


@pytest.mark.parametrize("baseline", ["default", "shipped", "table"])
def test_nothing_replaces_a_baseline_that_fails_the_check(baseline):
    class WrongBaseline(TableRunner):
        def check(self, shape, candidate, *, thorough=False):
            if thorough and candidate == named(baseline):
                raise WrongResult("off by 9%")

    with pytest.raises(NoWinner, match=f"the {baseline} baseline.*off by 9%"):
        decide({"default": 100, baseline: 90, "rival": 50}, runner_type=WrongBaseline)


def test_nineteen_equal_rivals_unseat_the_baseline_at_most_one_time_in_twenty():
    chance = random.Random(0)

    class Noisy(TableRunner):
        def time(self, shape, candidate, count):
            return [Timing(chance.gauss(100, 1)) for _ in range(count)]

    runner = Noisy(
        Space((), named("default")), dict.fromkeys(["default", *map(str, range(19))], 1)
    )
    rivals = [named(str(index)) for index in range(19)]
    stays = 0
    for _ in range(600):
        spent = {c: Outcome(TrialStatus.OK, tuple(runner.time(None, c, 3))) for c in rivals}
        stays += tune(runner, layer(8), budget=1, spent=spent).decisions[0].is_default
    assert stays >= 0.95 * 600


def test_a_challenger_that_loses_elsewhere_in_its_bucket_gives_way():
    class Spiky(TableRunner):
        def time(self, shape, candidate, count):
            if candidate == named("spiky") and shape.token == 5:
                return [Timing(120)] * count
            return super().time(shape, candidate, count)

    times = {"default": 100, "spiky": 80, "even": 90}
    runner = Spiky(replace(runner_of(times).space(None), bucket_tokens=(5,)), times)
    assert tune(runner, layer(8)).decisions[0].candidate == named("even")


@pytest.mark.parametrize(("peer_us", "recorded"), [(10, ("stock", 10)), (None, (None, None))])
def test_the_engines_own_kernels_are_timed_beside_the_winner_and_never_win(peer_us, recorded):
    times = {"default": 100, "rival": 50}
    space = replace(runner_of(times).space(None), peer=named("stock"))
    (decision,) = tune(TableRunner(space, {**times, "stock": peer_us}), layer(8)).decisions
    assert (decision.candidate, decision.peer, decision.peer_us) == (named("rival"), *recorded)
