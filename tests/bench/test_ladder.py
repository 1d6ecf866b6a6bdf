"""The ladder benchmark is fair: its routings, its checks of the peers, and its arithmetic."""

import json
from dataclasses import replace
from itertools import product

import pandas as pd
import pytest
import torch

from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.harness.timing import WallClock
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import read_rows
from moetune.tuner.sources import ShapeOptions, read_sources
from tests.bench import graphs, ladder, ladder_race, peers
from tests.bench.cost_model import recorded_cases
from tests.bench.ladder_cases import SUITES, ZIPF_EXPONENTS, drawn_inputs, floor_us
from tests.bench.presorted_flashinfer import best_tactic, padded_sort

SMALL = MoeShape(2, 128, 128, 4, 2)
SMALL_LAYERS = dict.fromkeys(
    replace(layer, token=2, model_dim=128, inter_dim=128, expert=4, topk=2)
    for *_, layer, _ in ladder.chosen_layers(SUITES)
)
H100_L2_BYTES = 50 * 2**20


@pytest.fixture
def one_timing(monkeypatch):
    for name, count in (("ROUNDS", 1), ("WARM_UPS", 0), ("REPLAYS", 1)):
        monkeypatch.setattr(graphs, name, count)


def test_a_sweep_reads_the_listed_cases_as_they_are_timed(tmp_path):
    layers = ladder.chosen_layers(SUITES)
    (tmp_path / "cases.csv").write_bytes(ladder.shape_list(layers))
    shapes = read_sources([tmp_path / "cases.csv"], print).shapes(ShapeOptions(), None, print)
    assert set(shapes) == {layer.with_token(n) for *_, layer, tokens in layers for n in tokens}
    assert sum(len(tokens) for *_, tokens in SUITES["main"]) == 22


def test_no_layer_could_be_timed_from_the_cache():
    for *_, layer, _ in ladder.chosen_layers(SUITES):
        assert MoeProblem(layer, "meta").weight_bytes() >= 3 * H100_L2_BYTES


@pytest.mark.parametrize("suite", ["held_out", "unseen", "many_narrow"])
def test_no_untuned_layer_has_shipped_rows_or_is_in_the_defaults_recording(suite):
    layers = {LayerSpec.of(layer) for _, layer, _ in SUITES[suite]}
    assert not layers & {LayerSpec.of(row.shape) for row in read_rows(SHIPPED["moe"])}
    assert not layers & {workload.layer for workload in recorded_cases()}


@pytest.mark.parametrize(("routing", "least", "most"), [("uniform", 1, 1.3), ("zipf", 6, 12)])
def test_routings_are_new_valid_and_as_skewed_as_they_say(routing, least, most):
    shape = MoeShape(2048, 16, 16, 65, 5, shared_experts=1)
    cycle = drawn_inputs(shape, routing, 3, "cpu")
    seen = MoeProblem(shape, "cpu").timing_inputs(shape.token, 8)
    for inputs in cycle:
        ids = inputs.topk_ids
        assert not any(torch.equal(ids, other.topk_ids) for other in seen)
        assert (ids.sort().values.diff() > 0).all()
        assert (ids[:, -1] == 64).all()
        torch.testing.assert_close(inputs.topk_weights.sum(1), torch.ones(shape.token))
        loads = ids[:, :-1].flatten().bincount().float()
        assert least <= loads.max() / loads.mean() <= most
    assert not torch.equal(cycle[0].topk_ids, cycle[1].topk_ids)


def test_the_floor_is_the_longer_of_reading_and_multiplying():
    shape = MoeShape(1, 1024, 512, 8, 2)
    cycle = drawn_inputs(shape, "uniform", 2, "cpu")
    weights = 2 * 3 * 1024 * 512
    assert floor_us(shape, cycle, 1, 1e9) == 2 * weights + 4 * 1024
    assert floor_us(shape, cycle, 1e9, 1) == 2 * weights
    assert floor_us(shape.with_quant("fp8_block"), cycle, 1e9, 1) == weights


def test_the_best_peer_is_chosen_case_by_case_among_those_that_were_timed():
    times = {1: (10, 20, 40, None), 16: (100, 400, 50, None)}
    rows = pd.DataFrame(
        [
            ("main", "layer", "bf16", token, "zipf", entrant, us, 5 * token, None, None)
            for token, row in times.items()
            for entrant, us in zip((ladder.TUNED, "triton", "humming", "marlin"), row, strict=True)
        ],
        columns=ladder.COLUMNS,
    )
    figures = ladder.summary(rows).set_index("figure")[["geometric mean", "worst"]]
    assert {name: tuple(row) for name, row in figures.iterrows()} == {
        "gain over triton": (2.828, 2),
        "gain over humming": (1.414, 0.5),
        "gain over best peer": (1, 0.5),
        "time over the floor": (1.581, 2),
    }


@pytest.mark.parametrize("layer", SMALL_LAYERS, ids=str)
def test_a_wrong_peer_gets_no_time_and_a_wrong_kernel_of_ours_stops_the_run(
    monkeypatch, one_timing, layer
):
    wrong = {"echo": lambda _, cycle: [inputs.x.clone for inputs in cycle]}
    race = ladder_race.LayerRace(layer, "cpu", {"ours": None}, wrong)
    arguments = layer, drawn_inputs(layer, "zipf", 2, "cpu"), WallClock()
    results = race.run(*arguments)
    assert results["ours"].keys() == {"us", "error"}
    assert results["echo"].keys() == {"failure", "error"}
    monkeypatch.setattr(ladder_race, "fused_moe", lambda x, **_: x.clone())
    with pytest.raises(WrongResult):
        race.run(*arguments)


def test_vllms_backends_race_ours_and_only_the_tuned_one_reads_the_folder(
    device, stock_vllm, monkeypatch, tmp_path, one_timing
):
    from vllm.model_executor.layers.fused_moe import fused_moe as theirs

    config = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 7}
    (tmp_path / theirs.get_config_file_name(4, 128, None)).write_text(json.dumps({"2": config}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "")  # so that it is restored
    monkeypatch.setitem(peers.BACKENDS, "bf16", ("triton", "deep_gemm"))
    layers = [("main", "small", SMALL, [2])]
    rows = ladder.measure(layers, device, WallClock(), (1, 1), {ladder.TUNED: None}, tmp_path)
    rows = pd.DataFrame(rows, columns=ladder.COLUMNS).set_index(["entrant", "routing"])
    timed = {ladder.TUNED, "triton", peers.TUNED_TRITON}
    assert set(rows["us"].dropna().index) == {(n, r) for n in timed for r in ZIPF_EXPONENTS}
    assert rows["error"].max() < 0.02
    assert rows.loc["deep_gemm", "failure"].str.contains("deep_gemm").all()

    groups = {}
    for name, make_calls in peers.entrants("bf16", device, tmp_path).items():
        if name != "deep_gemm":
            make_calls(SMALL, drawn_inputs(SMALL, "uniform", 1, device))[0]()
            groups[name] = theirs.get_moe_configs(4, 128, None, 0, 0)
    assert groups == {"triton": None, peers.TUNED_TRITON: {2: config}}
    peers.use_tuned_folder(None)


def test_flashinfer_is_handed_each_experts_slots_in_whole_tiles():
    ids = torch.tensor([[3, 0], [0, 1], [0, 3]])
    experts, limits, _, slots, _, count = padded_sort(ids, experts=5, height=2)
    assert count.tolist() == [4]
    assert experts[:4].tolist() == [0, 0, 1, 3]
    assert limits[:4].tolist() == [2, 3, 5, 8]
    assert slots.tolist() == [1, 2, 4, 0, 3, 0, 0, 5, 0, 0]


def test_flashinfer_gets_the_best_of_its_tactics():
    tactics = list(product((64, 128), (3, 1, 2), (5, 4, 6)))
    assert best_tactic(tactics, lambda each: 128 / each[0] + each[1] + each[2]) == (128, 1, 4)
