"""The promises of a layer's search, on made-up layers."""

from dataclasses import replace
from statistics import geometric_mean, median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moetune.kernels.candidates import Candidate, Group, Option, Space
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.tuner.search.budget import WAVE_KEYS
from moetune.tuner.search.layer import LayerSearch
from moetune.tuner.search.protocol import ShapeTask
from tests.tuner.search.driver import TableRunner, group, tune
from tests.tuner.search.synthetic import OWN_KERNELS, SyntheticRunner, layer

ONE = layer(16)
ROUTER_LIKE = {"families": (), "one_stage": "abc"}


def loss(runner, run):
    ratios = (
        runner.true_us(d.shape, d.candidate) / runner.best_us(d.shape) for d in run.decisions
    )
    return geometric_mean(ratios) - 1


def tried(run):
    return [(proposal.shape, proposal.candidate) for proposal in run.proposals]


@pytest.fixture(scope="module")
def three_counts():
    runner = SyntheticRunner(**OWN_KERNELS)
    return runner, tune(runner, layer(1, 64, 4096), budget=40)


def test_a_few_far_apart_token_counts_end_near_their_best(three_counts):
    runner, run = three_counts
    assert len(run.decisions) == 3
    assert len(run.proposals) == 120
    assert loss(runner, run) < 0.03


def test_every_start_is_in_the_first_batch(three_counts):
    runner, run = three_counts
    first = {(proposal.shape, proposal.candidate) for proposal in run.batches[0]}
    for shape in run.trials:
        space = runner.space(shape)
        assert {(shape, candidate) for candidate in (space.default, *space.starts)} <= first


def test_compiles_come_in_waves_that_fill_the_cores(three_counts):
    _, run = three_counts
    assert min(run.new_keys_per_batch()) >= WAVE_KEYS


def test_later_trials_say_when_to_give_up(three_counts):
    runner, run = three_counts
    for proposal in run.proposals[len(run.batches[0]) :]:
        default = run.trials[proposal.shape][runner.space(proposal.shape).default]
        assert runner.best_us(proposal.shape) < proposal.give_up_above_us <= 1.1 * default.us


@pytest.mark.parametrize(
    ("kind", "libraries", "limit"),
    [({}, 8, 0.1), ({"stage_times": False}, 4, 0.16), (ROUTER_LIKE, 16, 0.04)],
    ids=["two stages", "no stage times", "one stage"],
)
def test_a_lone_token_count_gains_on_its_default(kind, libraries, limit):
    runners = [SyntheticRunner(seed, **kind) for seed in range(libraries)]
    assert geometric_mean(1 + loss(runner, tune(runner, ONE)) for runner in runners) < 1 + limit


def test_stages_that_were_timed_apart_are_paired_up():
    # No features, so only their own timings tell the options apart.
    pairs = group("pair", [f"a{i}" for i in range(6)], [f"b{i}" for i in range(6)])
    times = {f"a{i}": 10 + i for i in range(6)} | {f"b{i}": 20 - i for i in range(6)}
    run = tune(TableRunner(Space((pairs,), Candidate("a3", "b2", 16)), times), ONE, budget=8)
    assert run.decisions[0].candidate == Candidate("a0", "b5", 16)


def test_the_seed_decides_the_trials():
    def trials(seed):
        return tried(tune(SyntheticRunner(), layer(4, 256), budget=10, seed=seed))

    assert trials(1) == trials(1) != trials(2)


def test_a_family_that_never_runs_is_soon_left_alone():
    runner = SyntheticRunner(broken=lambda candidate: "streamed" in candidate.kernel_name1)
    run = tune(runner, layer(4, 256), budget=30)
    assert sum("streamed" in candidate.kernel_name1 for _, candidate in tried(run)) <= 5


def test_the_search_goes_on_where_the_default_and_all_starts_fail():
    space = SyntheticRunner().space(ONE[0])
    runner = SyntheticRunner(broken={space.default, *space.starts}.__contains__)
    (decision,) = tune(runner, ONE).decisions
    assert decision.default_us is None
    assert runner.true_us(decision.shape, decision.candidate) < 1.5 * runner.best_us(ONE[0])


def test_hints_are_tried_first_unless_they_lie_outside_the_space():
    runner = SyntheticRunner()
    known, foreign = next(iter(runner.groups[5])), Candidate("another_library", block_m=16)
    run = tune(runner, ONE, budget=10, hints=(foreign, known))
    assert known in [proposal.candidate for proposal in run.batches[0]]
    assert foreign not in run.trials[ONE[0]]


def test_spent_trials_count_against_the_budget_and_reused_ones_do_not():
    runner = SyntheticRunner(noise=0)
    first = tune(runner, ONE, budget=12)
    stored = dict(first.trials[ONE[0]])
    for field, budget, expected in [("spent", 12, 0), ("spent", 20, 8), ("reused", 12, 12)]:
        run = tune(runner, ONE, budget=budget, **{field: stored})
        assert len(run.proposals) == expected
        assert not stored.keys() & run.trials[ONE[0]].keys()
        assert run.decisions[0].us <= first.decisions[0].us


def test_a_batch_is_chosen_while_the_last_one_runs_and_early_answers_change_nothing():
    runner, shapes = SyntheticRunner(noise=0), layer(*(2**power for power in range(10)))
    prompt = tune(runner, shapes)
    search = LayerSearch([ShapeTask(s, runner.space(s)) for s in shapes], budget=20, seed=0)
    batches, running, most_running = [], [], 0
    while not search.finished:
        if batch := search.ask():
            batches.append(batch)
            running.append(batch)
        elif running:
            most_running = max(most_running, len(running))
            for proposal in reversed(running.pop(0)):
                search.tell(proposal, prompt.trials[proposal.shape][proposal.candidate])
    assert batches == prompt.batches
    assert most_running > 1


def test_the_last_wave_tries_a_hint_that_came_late():
    runner = SyntheticRunner()
    (shape,), hint = ONE, list(runner.groups[5])[-1]
    search = LayerSearch([ShapeTask(shape, runner.space(shape))], budget=20, seed=0)
    proposed = []
    while batch := search.ask():
        search.update_hints({shape: [hint]})
        for proposal in batch:
            proposed.append(proposal.candidate)
            search.tell(proposal, Outcome(TrialStatus.OK, (Timing(10.0),)))
    assert hint in proposed
    assert len(proposed) == 20


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_optunas_own_samplers_spend_the_budget_on_legal_candidates(sampler):
    runner, shapes = SyntheticRunner(), layer(4, 256)
    run = tune(runner, shapes, budget=12, sampler=sampler)
    assert len(run.proposals) == 24
    assert all(run.search.is_listed(*pair) for pair in tried(run)[2:])
    assert tried(run) == tried(tune(runner, shapes, budget=12, sampler=sampler))
    assert tried(run) != tried(tune(runner, shapes, budget=12))


def test_tpe_closes_in_on_the_best_value_of_a_backends_parameter():
    options = tuple(Option("k", {}, str(size), (("BLOCK", size),)) for size in range(400))
    space = Space(
        (Group("tiles", 16, (options,)),), Candidate("k", "", 16, params=(("BLOCK", 1),))
    )

    class Valley(TableRunner):
        def time(self, shape, candidate, count):
            return [Timing(10 + abs(dict(candidate.params)["BLOCK"] - 300))] * count

    def late_miss(sampler):
        runs = [tune(Valley(space, {"k": 1}), ONE, 40, seed, sampler) for seed in range(3)]
        late = (proposal for run in runs for proposal in run.proposals[20:])
        return median(abs(dict(each.candidate.params)["BLOCK"] - 300) for each in late)

    assert late_miss("tpe") < late_miss("random") / 2


def test_patched_groups_get_a_decision_of_their_own():
    groups = (group("stock", ["slow", "fair"]), replace(group("patch", ["fast"]), stock=False))
    space = Space(groups, Candidate("slow", block_m=16))
    run = tune(TableRunner(space, {"slow": 30, "fair": 20, "fast": 10}), ONE)
    found = [(d.candidate.kernel_name1, d.patched, d.default_us) for d in run.decisions]
    assert found == [("fair", False, 30), ("fast", True, 30)]


def test_nothing_is_printed_when_the_default_lies_in_no_group(capfd):
    space = Space((group("some", list("abcdef")),), Candidate("outside"))
    tune(TableRunner(space, dict.fromkeys([*"abcdef", "outside"], 5)), ONE, budget=5)
    assert capfd.readouterr() == ("", "")


@st.composite
def small_runners(draw):
    groups, times = [], {"outside": draw(st.none() | st.floats(1, 100))}
    for index in range(draw(st.integers(0, 3))):
        sizes = draw(st.lists(st.integers(0, 4), min_size=1, max_size=2))
        stages = [[f"{index}.{s}.{i}" for i in range(size)] for s, size in enumerate(sizes)]
        groups.append(replace(group(str(index), *stages), stock=draw(st.booleans())))
        for names in stages:
            times |= {name: draw(st.none() | st.floats(1, 1e4)) for name in names}
    stock = [candidate for each in groups if each.stock for candidate in each]
    default = draw(st.sampled_from([*stock, Candidate("outside")]))
    return TableRunner(Space(tuple(groups), default), times, stage_times=draw(st.booleans()))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    small_runners(),
    st.integers(1, 3),
    st.none() | st.integers(1, 12),
    st.sampled_from(["gp", "random"]),
)
def test_any_space_is_searched_within_its_budget(runner, shape_count, budget, sampler):
    shapes = layer(*(8**power for power in range(shape_count)))
    run = tune(runner, shapes, budget, sampler=sampler)
    space = runner.space(shapes[0])
    everything = {*space, space.default}
    assert len(run.proposals) == shape_count * min(budget or len(everything), len(everything))
    for shape in shapes:
        trials = run.trials[shape]
        assert space.default in trials
        assert trials.keys() <= everything
        decisions = [decision for decision in run.decisions if decision.shape == shape]
        assert all(decision.candidate in run.confirmed for decision in decisions)
        if times := [outcome.us for outcome in trials.values() if outcome.ok]:
            assert decisions[-1].us == pytest.approx(min(times), rel=0.0041)
        else:
            assert not decisions
