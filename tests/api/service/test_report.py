from dataclasses import replace

import pytest

from moetune.api.service.report import report
from moetune.api.service.sweep_views import sweep_views
from moetune.db import Database, SweepStatus
from moetune.kernels.results import Baseline, BaselineKind, Decision
from moetune.kernels.shapes import BF16, GATE, RouterShape
from tests.db.old_databases import unpack
from tests.tuner.stock import DEFAULT, H100, SHAPE, TUNED

WIDE, SPARSE = replace(SHAPE, inter_dim=512), replace(SHAPE, expert=7)


def reported(database, times, models, label=None):
    """`times` has each shape's microseconds before and after, or None where it failed."""
    origin = {"command": "moetune sweep '`m`|'", "models": models}
    with database.sweeps.add(dict.fromkeys(times, H100), {"origin": origin}, label):
        for shape, pair in times.items():
            if pair is None:
                database.sweeps.fail_shape(1, shape, "out of memory")
                continue
            baseline = Baseline(BaselineKind.TABLE, DEFAULT, pair[0])
            decision = Decision(shape, TUNED, pair[1], None, False, baseline=baseline, noise=0.004)
            database.winners.add(1, H100, decision)
        database.sweeps.set_status(1, SweepStatus.DONE)
    return report(database, 1)


def test_a_step_sums_each_kind_of_layer_and_waits_for_the_slowest_rank(database):
    times = {SHAPE: (50, 40), SPARSE: (45, 42), WIDE: (200, 100)}
    times |= {SHAPE.with_token(64): (90, 80), WIDE.with_token(64): None}
    kinds = [{"layers": 58, "shapes": [0, 1, 3]}, {"layers": 3, "shapes": [2, 4]}]
    found = reported(database, times, [{"model": "m", **kind} for kind in kinds])
    (step,) = found.steps
    assert (step.token, step.layers) == (16, 61)
    assert step.saved_ms == pytest.approx((58 * (50 - 42) + 3 * 100) / 1000)
    assert (
        f"| 50.0 | 40.0 | 1.25x | 0.4% | `{DEFAULT}` (the deployed table) | `{TUNED}` |"
        in found.markdown
    )
    assert "has no winner: out of memory" in found.markdown


def test_a_gates_ratio_is_in_its_row_and_not_in_the_sweeps_gain(database):
    found = reported(
        database, {SHAPE: (50, 40), RouterShape(16, 256, 8, 2, BF16, GATE): (8, 4)}, []
    )
    listed, *_ = sweep_views(database, [database.sweeps.get(1)])
    assert [found.gain, listed.gain] == pytest.approx([1.25, 1.25])
    assert [row.gain for row in found.rows] == pytest.approx([1.25, 2])
    assert "as the geometric mean of 1 shape." in found.markdown


def test_no_saving_is_made_up_and_users_text_stays_text(database):
    models = [{"model": "m", "layers": None, "shapes": [0]}]
    found = reported(database, {SHAPE: (50, 40)}, models, label="[x](y) @all\n<b>")
    assert (found.steps, "does not say how many MoE layers" in found.warnings[0]) == ([], True)
    assert found.markdown.startswith("## moetune sweep 1: \\[x\\](y) \\@all \\<b\\>\n")
    assert "Command: `` moetune sweep '`m`|' ``" in found.markdown


def test_a_sweep_of_the_first_release_is_reported_against_its_default(tmp_path):
    with Database(unpack(tmp_path / "db")) as database:
        found = report(database, 1)
    assert all(row.before_us == row.default_us for row in found.rows)
    assert "Command: not recorded" in found.markdown


def decided(database, kind, us, noise=0.01):
    """The report of a winner that was timed beside a baseline of 102 us and vLLM's 150 us."""
    origin = {"models": [{"model": "m", "layers": 10, "shapes": [0]}]}
    peer = {"peer": "vllm:TritonExperts", "peer_us": 150.0}
    baseline = Baseline(kind, DEFAULT, 102.0)
    with database.sweeps.add({SHAPE: H100}, {"origin": origin}):
        decision = Decision(SHAPE, TUNED, us, None, False, baseline=baseline, noise=noise, **peer)
        database.winners.add(1, H100, decision)
        database.sweeps.set_status(1, SweepStatus.DONE)
    return report(database, 1)


def test_it_leads_with_the_gain_over_the_stock_engine(database):
    found = decided(database, BaselineKind.SHIPPED, 100.0)
    lead = found.markdown.splitlines()[2]
    assert lead.startswith("**1.50x** over stock vLLM")
    assert "Over moetune's shipped row: 1.02x" in lead
    assert (found.gain, found.steps[0].saved_ms) == pytest.approx((1.5, 0.5))
    assert "| 150.0 | 100.0 | 1.50x | 1.0% | `vllm:TritonExperts` (stock vLLM) |" in found.markdown


def test_a_deployed_table_is_what_the_server_would_otherwise_run(database):
    lead = decided(database, BaselineKind.TABLE, 100.0).markdown.splitlines()[2]
    assert lead.startswith("**1.02x** over the deployed table")
    assert "Over stock vLLM: 1.50x" in lead


@pytest.mark.parametrize(
    ("us", "noise", "gain", "is_warned"),
    [
        (100.0, 0.03, 1, False),
        (104.0, 0.03, 1, False),
        (21.0, 1.17, 1, True),
        (51.0, 0.2, 2, True),
        (120.0, 0.03, 0.85, False),
        (255.0, 1.17, 0.4, True),
    ],
)
def test_a_gap_inside_the_noise_is_no_gain_and_a_loss_beyond_it_is_never_hidden(
    database, us, noise, gain, is_warned
):
    found = decided(database, BaselineKind.TABLE, us, noise)
    listed, *_ = sweep_views(database, [database.sweeps.get(1)])
    assert [found.gain, found.rows[0].gain, listed.gain] == pytest.approx([gain] * 3)
    assert found.steps[0].saved_ms == pytest.approx(1.02 * (1 - 1 / gain))
    assert ("**No gain** over" in found.markdown) is (gain == 1)
    assert any("idle machine" in warning for warning in found.warnings) is is_warned
