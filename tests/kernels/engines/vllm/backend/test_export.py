import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moetune.db import Selection, Target
from moetune.kernels.backends.json_configs.configs import TOKENS, candidate_of
from moetune.kernels.backends.json_configs.export import entries
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.results import Decision, Device
from moetune.kernels.shapes import MoeShape
from moetune.tuner.formats.export import export

H100 = Target("vllm", Device("sm_90", 132, "NVIDIA H100 80GB HBM3", "vllm=0.35.0"))
LAYER = MoeShape(1, 2048, 768, 128, 8)
NAME = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json"


def config(block_m, group=1):
    tile = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128}
    return {**tile, "GROUP_SIZE_M": group, "num_warps": 4, "num_stages": 3}


UNTUNED = Untuned(NAME, [1, 33, 513], [config(16), config(32), config(128)], [])
WINNER = config(64, group=16)


def store(database, shape, winner, untuned=UNTUNED, target=H100):
    with database.sweeps.add({shape: target}, {}) as claim:
        database.sweeps.keep_layer_notes(target, shape, untuned.to_json())
        decision = Decision(shape, candidate_of(winner), 90.0, 100.0, is_default=False)
        database.winners.add(claim.sweep_id, target, decision)


def served(table, token):
    """As vLLM looks a file up: the nearest key, and the earlier one on a tie."""
    return table[min(table, key=lambda key: abs(int(key) - token))]


def test_a_file_has_vllms_name_and_holds_nothing_but_configs(database):
    store(database, LAYER.with_token(64), WINNER)
    written = export(database, None, Selection())
    table = json.loads(written.files[NAME])
    assert written.folder
    assert written.warnings == ()
    assert "VLLM_TUNED_CONFIG_FOLDER=/out" in written.install_line("/out")
    assert "--moe-backend triton" in written.install
    assert list(map(int, table)) == sorted(map(int, table))
    assert {token: table[str(token)] for token in TOKENS} == {
        token: WINNER if token == 64 else UNTUNED.at(token) for token in TOKENS
    }


def test_sweeps_of_other_token_counts_add_up_and_the_newest_wins(database):
    for token, group in ((16, 2), (256, 4), (16, 8)):
        store(database, LAYER.with_token(token), config(16, group))
    table = json.loads(export(database, "vllm", Selection()).files[NAME])
    assert (table["16"], table["256"]) == (config(16, 8), config(16, 4))


def test_each_layer_and_card_gets_its_own_file(database):
    h200 = Target("vllm", replace(H100.device, name="NVIDIA H200"))
    store(database, LAYER, WINNER)
    store(database, LAYER, WINNER, replace(UNTUNED, file_name="card.json"), h200)
    store(database, replace(LAYER, inter_dim=384), WINNER, replace(UNTUNED, file_name="tp2.json"))
    assert export(database, "vllm", Selection()).files.keys() == {NAME, "card.json", "tp2.json"}


def test_of_two_layers_with_one_file_name_the_newest_is_written_whole(database):
    store(database, LAYER.with_token(16), config(16, 2))
    store(database, replace(LAYER, token=64, model_dim=4096), WINNER)
    written = export(database, "vllm", Selection())
    table = json.loads(written.files[NAME])
    assert (table["16"], table["64"]) == (UNTUNED.at(16), WINNER)
    (warning,) = written.warnings
    assert NAME in warning
    assert "newest (model_dim=4096)" in warning
    assert "other (model_dim=2048)" in warning


def test_layers_that_differ_only_in_their_activation_share_a_file(database):
    store(database, LAYER.with_token(16), config(16, 2))
    store(database, replace(LAYER, token=64, swiglu_limit=7.0), WINNER)
    written = export(database, "vllm", Selection())
    table = json.loads(written.files[NAME])
    assert (table["16"], table["64"], written.warnings) == (config(16, 2), WINNER, ())


def test_a_second_gemm_that_serving_runs_otherwise_is_warned_of(database):
    store(database, LAYER, WINNER, replace(UNTUNED, has_down_file=True))
    (warning,) = export(database, "vllm", Selection()).warnings
    assert "_down" in warning


def test_where_the_old_choice_won_nothing_changes_at_any_count():
    table = entries({token: UNTUNED.at(token) for token in TOKENS}, UNTUNED)
    assert all(served(table, token) == UNTUNED.at(token) for token in range(1, 5000))


@pytest.mark.parametrize(
    ("tuned", "sorts_from", "counts"), [(4, 5, [4]), (8, 8, [8, 9, 10, 11, 12])]
)
def test_a_winner_stays_on_its_side_of_where_vllm_starts_to_sort(tuned, sorts_from, counts):
    table = entries({tuned: WINNER}, replace(UNTUNED, sorts_from=sorts_from))
    assert [token for token in range(1, 40) if served(table, token) == WINNER] == counts


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    steps=st.sets(st.integers(2, 300), max_size=6),
    swept=st.sets(st.integers(1, 300), min_size=1, max_size=6),
)
def test_a_winner_serves_only_the_counts_that_are_nearest_to_it(steps, swept):
    starts = [1, *sorted(steps)]
    untuned = Untuned(NAME, starts, [config(16, start) for start in starts], [])
    winners = {token: config(64, token) for token in swept}
    table = entries(winners, untuned)
    for token in range(1, 450):
        nearest = nearest_bucket(token, {*TOKENS, *swept})
        assert served(table, token) == winners.get(nearest, untuned.at(token))
