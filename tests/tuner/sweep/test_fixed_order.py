"""Fixed-order and any-order results in one database, on the CPU backend, which has both."""

from dataclasses import replace

import pytest

from moetune.db import Selection, SweepStatus
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Outcome, Timing, TrialStatus
from moetune.kernels.table import read_table
from moetune.tuner.formats.export import export
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.pools import open_pool
from moetune.tuner.results.best import find_best
from moetune.tuner.sweep import upgrades
from moetune.tuner.verify.tables import TWINS_TIMED, Setup, verify
from tests.tuner.simulated.workbench import layer
from tests.tuner.stock import store_sweep

(SHAPE,) = SHAPES = layer(4)
OLD_DIGEST = "moetune=0ld0ld00"


def pair(block_m):
    """An atomic kernel and its twin. No space has this height, so no search proposes them."""
    names = (f"moetune_cpu_moe2_loop_n128_{summing}" for summing in ("atomic", "reduce"))
    return [Candidate("moetune_cpu_moe1_loop_n128", name, block_m) for name in names]


def table(candidate):
    header = "gfx,cu_num,token,model_dim,inter_dim,expert,topk,block_m,kernelName1,kernelName2"
    kernels = f"{candidate.block_m},{candidate.kernel_name1},{candidate.kernel_name2}"
    return read_table(f"{header}\ncpu,0,4,64,32,8,2,{kernels}", "table.csv")


def sums(trials):
    return {trial.candidate.kernel_name2.rpartition("_")[2] for trial in trials}


@pytest.fixture(scope="module")
def pool():
    with open_pool() as pool:
        yield pool


@pytest.fixture
def target(rig, pool):
    return rig.plan(pool, SHAPES, backend="cpu").targets[SHAPE]


def test_atomic_rows_of_every_kind_race_as_their_twins(rig, pool, target):
    (serving, baseline, tried), twins = zip(pair(5), pair(6), pair(7), strict=True)
    store_sweep(rig.database, SHAPES, target, winner=serving, us=0.001)
    ended = rig.sweep(
        pool, SHAPES, backend="cpu", budget=6, baseline=table(baseline), tries=[table(tried)]
    )

    trials = rig.trials(ended.id)
    assert {trial.candidate for trial in trials if trial.outcome.ok} >= set(twins)
    assert (sums(trials), ended.warnings) == ({"reduce"}, ())
    (winner,) = rig.database.winners.find(Selection())
    assert (winner.sweep_id, winner.baseline.candidate) == (ended.id, twins[1])
    assert export(rig.database, None, Selection()).warnings == ()


def test_an_any_order_sweep_has_its_own_budget_once_and_defends_the_fixed_winner(rig, pool):
    fixed = rig.sweep(pool, SHAPES, backend="cpu", budget=6)
    free, again = (
        rig.sweep(pool, SHAPES, backend="cpu", budget=6, deterministic=False) for _ in range(2)
    )

    assert (fixed.trials, free.trials, again.trials) == (6, 6, 0)
    assert "atomic" in sums(rig.trials(free.id))
    assert rig.winners(fixed.id)[SHAPE] in {trial.candidate for trial in rig.trials(free.id)}


def test_the_newest_winner_serves_and_an_export_says_if_its_twin_will_run(rig, target):
    atomic, fixed = pair(5)[0], pair(6)[1]
    store_sweep(rig.database, SHAPES, target, winner=fixed, label="prod")
    store_sweep(rig.database, SHAPES, target, winner=atomic)

    for filters, winner in ((Selection(), atomic), (Selection(label="prod"), fixed)):
        written = export(rig.database, None, filters)
        assert find_best(rig.database, filters, SHAPE.sizes()).candidate == winner
        assert winner.kernel_name2.encode() in written.files["tuned_fmoe.csv"]
        assert any("fixed-order twins" in each for each in written.warnings) == (winner == atomic)


def test_a_pin_on_the_old_suffix_takes_old_and_new_fixed_order_sweeps(rig, pool, target):
    pin = f"{target.device.software} deterministic=1"
    suffixed = replace(target, device=replace(target.device, software=pin))

    def pinned():
        return find_best(rig.database, Selection(software=pin), SHAPE.sizes()).sweep_id

    old = store_sweep(rig.database, SHAPES, suffixed, winner=pair(5)[1])
    rig.sweep(pool, SHAPES, backend="cpu", budget=1, deterministic=False)
    assert pinned() == old
    new = rig.sweep(pool, SHAPES, backend="cpu", budget=1)
    assert pinned() == new.id


def stopped_sweep(rig, target, software, options):
    """A sweep with one trial, whose time is too good to be today's."""
    then = replace(target, device=replace(target.device, software=software))
    with rig.database.sweeps.add({SHAPE: then}, {"budget": 6, **options}) as claim:
        default = Candidate("moetune_cpu_moe1_loop_n128", "moetune_cpu_moe2_loop_n128_reduce", 8)
        outcome = Outcome(TrialStatus.OK, (Timing(0.001),), 0.002)
        rig.database.trials.add(claim.sweep_id, then, SHAPE, default, outcome)
        rig.database.sweeps.set_status(claim.sweep_id, SweepStatus.CANCELLED)
    return claim.sweep_id


@pytest.mark.parametrize(
    ("suffix", "settings"), [("", {}), (" deterministic=1", {"deterministic": True})]
)
def test_an_older_moetunes_sweep_resumes_in_its_own_order(rig, pool, target, suffix, settings):
    software = f"{target.device.software.split()[0]} {OLD_DIGEST}{suffix}"
    ended = rig.resume(pool, stopped_sweep(rig, target, software, {"settings": settings}))

    assert (ended.status, ended.warnings) == (SweepStatus.DONE, (upgrades.SEARCHED_AGAIN,))
    today = rig.database.trials.of_shape(target, SHAPE)
    assert (len(today), "atomic" in sums(today)) == (6, not settings)
    assert min(trial.outcome.us for trial in today) > 1
    assert rig.database.winners.find(Selection())[0].target == target


def test_no_other_change_of_software_lets_a_sweep_resume(rig, pool, target):
    torch = target.device.software.split()[0]
    other_torch = stopped_sweep(rig, target, f"torch=1.0 {OLD_DIGEST}", {})
    planned_here = {"planned_by": upgrades.this_moetune()}
    odd_worker = stopped_sweep(rig, target, f"{torch} {OLD_DIGEST}", planned_here)
    for sweep_id in (other_torch, odd_worker):
        assert "and the sweep is for" in rig.resume(pool, sweep_id).message


@pytest.mark.parametrize(("variable", "summing"), [("", "reduce"), ("0", "atomic")])
def test_verify_runs_what_serving_would(pool, monkeypatch, variable, summing):
    monkeypatch.setenv("MOETUNE_DETERMINISTIC", variable)
    confirm, checked, notices = DeviceSession.confirm, [], []

    def recording(session, proposal):
        checked.append(proposal)
        return confirm(session, proposal)

    monkeypatch.setattr(DeviceSession, "confirm", recording)
    (verdict,) = verify(table(pair(5)[0]), Setup(pool, notices.append))

    assert None not in (verdict.us, verdict.default_us)
    assert (len(checked), sums(checked)) == (2, {summing})
    assert (TWINS_TIMED in notices) == (summing == "reduce")
