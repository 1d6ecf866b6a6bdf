"""What `promote` refuses, and what it leaves out."""

import json
from dataclasses import replace

import pytest

from moetune.db import Refused, Selection, Target
from moetune.kernels.results import Baseline, BaselineKind, Decision, Device, Timing
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from moetune.tuner.sweep.history import label_row
from tests.tuner import stock
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import AITER_TABLE, CALL, DEFAULT, H100, SHAPE, TUNED, promote, store_sweep

H200 = Target("triton", replace(H100.device, name="NVIDIA H200"))
PROD = Selection(label="prod")


def store_decision(database, **times):
    sweep_id = store_sweep(database)
    database.winners.add(
        sweep_id, H100, Decision(SHAPE, TUNED, 40.0, 50.0, False, noise=0.05, **times)
    )
    return sweep_id


@pytest.mark.parametrize(
    ("times", "rival"),
    [
        ({"peer": "Marlin", "peer_us": 30.0}, r"the engine's own kernels \(Marlin\)"),
        ({"baseline": Baseline(BaselineKind.SHIPPED, stock.BROKEN, 30.0)}, "the stock engine"),
        ({"baseline": Baseline(BaselineKind.TABLE, DEFAULT, 30.0)}, "the row that it replaces"),
    ],
)
def test_a_row_that_lost_needs_force_but_going_back_to_it_does_not(database, times, rival):
    promote(database, store_sweep(database, winner=DEFAULT))
    loser = store_decision(database, **times)
    with pytest.raises(Refused, match=f"lost to {rival}: 40.0 us against 30.0"):
        promote(database, loser)
    assert database.labels.release_of("prod") == 1
    promote(database, loser, force=True)
    promote(database, 1)
    assert promote(database, loser).move.release == 4


def test_a_loss_inside_the_noise_needs_no_force(database):
    assert promote(database, store_decision(database, peer="Marlin", peer_us=39.0)).move.release


def test_a_row_that_lost_in_the_finals_to_the_one_it_replaces_needs_force(database):
    promote(database, store_sweep(database, winner=DEFAULT))
    loser = store_sweep(database)
    ids = {t.candidate: t.id for t in database.trials.of_shape(H100, SHAPE) if t.sweep_id == loser}
    database.trials.add_retimings({ids[TUNED]: [Timing(40.0)], ids[DEFAULT]: [Timing(30.0)]})
    with pytest.raises(Refused, match="lost to the row that it replaces"):
        promote(database, loser)


@pytest.mark.parametrize("verdict", ["slower", "answers differ"])
def test_only_the_latest_bench_that_measured_something_counts(database, verdict):
    database.benches.add(store_sweep(database), verdict, {"run": 0})
    database.benches.add(1, "not used", {"run": 1})
    with pytest.raises(Refused, match=f"the latest bench of sweep 1 was `{verdict}`"):
        promote(database, 1)
    database.benches.add(1, "no different", {"run": 2})
    assert promote(database, 1).move.release == 1


@pytest.mark.parametrize(
    ("error", "is_refused"), [("10.0%", False), ("12.5%", True), ("0.2", True)]
)
def test_an_imported_row_with_a_large_recorded_error_needs_force(database, error, is_refused):
    header, row = AITER_TABLE.splitlines()
    import_table(database, "a.csv", f"{header},err2\n{row},{error}\n")
    assert bool(promote(database, "import:1", dry_run=True).doubts) == is_refused


def test_an_imported_row_that_check_calls_an_error_is_left_out(database):
    dead = AITER_TABLE.splitlines()[1].replace("256,16,", "256,24,", 1)
    assert import_table(database, "a.csv", f"{AITER_TABLE}{dead}\n").errors
    review = promote(database, "import:1")
    assert [row.shape.token for row in review.move.rows] == [16]
    assert review.warnings[0].startswith("left out the row for 24 tokens")


@pytest.mark.parametrize("target", [H200, stock.VLLM], ids=["card", "backend"])
def test_no_force_makes_a_working_export_ambiguous(database, target):
    promote(database, store_sweep(database))
    second = store_sweep(database, target=target)
    with pytest.raises(Refused, match=r"(?s)its export would become ambiguous.*second label"):
        promote(database, second, force=True)
    assert promote(database, second, replace_all=True).move.row_count == 1


def test_two_cards_in_one_label_do_not_displace_each_other(database):
    promote(database, store_sweep(database), store_sweep(database, target=H200))
    promote(database, store_sweep(database, target=H200))
    for target, sweep_id in ((H100, 1), (H200, 3)):
        card = replace(PROD, device=target.device.name)
        assert find_best(database, card, CALL).sweep_id == sweep_id


def store_layer_with_the_same_file(database):
    layer = replace(SHAPE, model_dim=512)
    (first,) = database.winners.find(Selection(sweep_id=1))
    database.sweeps.keep_layer_notes(stock.VLLM, layer, first.layer_notes)
    params = tuple((n, 256 if n == "BLOCK_SIZE_N" else v) for n, v in first.candidate.params)
    return store_sweep(
        database, [layer], stock.VLLM, winner=replace(first.candidate, params=params)
    )


def test_two_layers_may_not_share_a_labels_file(database):
    promote(database, stock.store_vllm_sweep(database))
    with pytest.raises(Refused, match="two layers would share one of vllm's files"):
        promote(database, store_layer_with_the_same_file(database), force=True)


def test_best_gives_what_a_shared_file_holds(database):
    stock.store_vllm_sweep(database)
    store_layer_with_the_same_file(database)
    entry = json.loads(export(database, None, Selection()).files[stock.VLLM_FILE])["16"]
    best = find_best(database, Selection(), CALL)
    assert (best.shape, dict(best.candidate.params)["BLOCK_SIZE_N"]) == (SHAPE, 256)
    assert entry["BLOCK_SIZE_N"] == 256


def test_an_imported_file_and_a_sweep_take_turns_in_a_label(database):
    def tile():
        entry = json.loads(export(database, None, PROD).files[stock.VLLM_FILE])["16"]
        best = find_best(database, PROD, CALL)
        assert dict(best.candidate.params)["BLOCK_SIZE_N"] == entry["BLOCK_SIZE_N"]
        return entry["BLOCK_SIZE_N"]

    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    import_table(database, stock.VLLM_FILE, json.dumps({"16": tiles}))
    sweep_id = stock.store_vllm_sweep(database)
    for subject, expected in (("import:1", 64), (sweep_id, 128), ("import:1", 64)):
        promote(database, subject)
        assert tile() == expected
    stock.withdraw(database, "import:1")
    assert tile() == 128


@pytest.mark.parametrize("target", [H200, stock.VLLM], ids=["card", "backend"])
def test_no_restoration_makes_a_working_export_ambiguous(database, target):
    promote(database, store_sweep(database, target=target))
    stock.withdraw(database, 1)
    promote(database, store_sweep(database))
    before = export(database, None, PROD).files
    stock.withdraw(database, 1, False)
    assert export(database, None, PROD).files == before


def test_no_withdrawal_uncovers_another_cards_rows(database, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    old, new = (Target("simulated", Device("sim", 8, card, "")) for card in ("H100", "H200"))
    promote(database, store_sweep(database, [SHAPE, SHAPE.with_token(64)], old, winner=kernel(0)))
    import_table(database, "a.csv", *export(database, None, PROD).files.values())
    promote(database, "import:1")
    promote(database, store_sweep(database, target=new, winner=kernel(1)))
    stock.withdraw(database, "import:1")
    assert [row.sweep_id for row in database.winners.find(PROD)] == [2]


def test_a_label_is_the_baseline_of_a_clamped_layer_only_by_its_own_row(database):
    target = Target("aiter", Device("gfx950", 256, "MI355X", "aiter=1"))
    plain = SHAPE.with_quant("fp8_block")
    clamped = replace(plain, swiglu_limit=10.0)

    def baselines():
        return [label_row(database, "prod", target, s, patched=False) for s in (plain, clamped)]

    promote(database, store_sweep(database, [clamped], target))
    assert baselines() == [None, TUNED]
    promote(database, store_sweep(database, [plain], target, winner=DEFAULT))
    assert baselines() == [DEFAULT, TUNED]
