"""A barred row is in no export, by any route, and `best` does not give it either."""

import csv
import io
import json
import time
from dataclasses import replace

import pytest

from moetune.db import Action, Author, Check, Selection, Target
from moetune.kernels.backends import dialect
from moetune.kernels.backends.formats import own_files
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.matches import NothingFound
from moetune.kernels.results import Decision, Device
from moetune.kernels.table import read_table
from moetune.tuner.formats.downloads import offered
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from tests.kernels.engines.sglang.backend import stored as sglang
from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, CALL, DEFAULT, H100, SHAPE, TUNED, promote, store_sweep

OTHER = SHAPE.with_token(64)
PROD = Selection(label="prod")
AITER = Target("aiter", Device("gfx950", 256, "MI355X", "aiter=1"))


def bar(database, target=H100, shape=SHAPE, candidate=TUNED):
    check = Check(target, shape, candidate, "wrong: NaN")
    return database.bars.record([check], time.time(), "ada").subject


def rows_of(written):
    return list(csv.DictReader(io.StringIO(next(iter(written.files.values())).decode())))


def tokens(written):
    return [int(row["token"]) for row in rows_of(written)]


@pytest.mark.parametrize("pin", [Selection(), PROD, Selection(sweep_id=1)], ids=str)
def test_a_barred_winner_is_left_out_and_the_export_says_so(database, pin):
    promote(database, store_sweep(database, [SHAPE, OTHER]))
    bar(database)
    written = export(database, None, pin)
    assert tokens(written) == [64]
    assert "is left out: its kernel has failed a check (wrong: NaN)" in written.warnings[0]
    with pytest.raises(NothingFound):
        find_best(database, pin, CALL)


def test_the_warning_ends_once_a_newer_row_has_the_key(database):
    promote(database, store_sweep(database))
    bar(database)
    promote(database, store_sweep(database, winner=DEFAULT))
    for pin in (PROD, Selection()):
        assert not any("failed a check" in each for each in export(database, None, pin).warnings)


@pytest.mark.parametrize("pin", [Selection(label="next"), Selection(sweep_id=2)], ids=str)
def test_a_failed_shape_keeps_its_baseline_row_only_until_that_is_barred(database, pin):
    store_sweep(database)
    options = {"baseline_cells": rows_of(export(database, None, Selection()))}
    with database.sweeps.add({SHAPE: H100, OTHER: H100}, options, "next"):
        database.winners.add(2, H100, Decision(OTHER, TUNED, 30.0, 50.0, False))
        database.sweeps.fail_shape(2, SHAPE, "out of memory")
        stock.finish(database, 2)
    assert tokens(export(database, None, pin)) == [16, 64]
    assert find_best(database, pin, CALL).candidate == TUNED
    bar(database)
    assert tokens(export(database, None, pin)) == [64]
    with pytest.raises(NothingFound):
        find_best(database, pin, CALL)


@pytest.mark.parametrize(
    "saved", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")]
)
def test_a_merged_table_loses_its_barred_rows(database, saved):
    store_sweep(database, [SHAPE, OTHER])
    (table,) = export(database, None, Selection()).files.values()
    bar(database)
    newer = Selection(sweep_id=store_sweep(database, [SHAPE.with_token(1)]))
    written = export(database, None, newer, merge=[("old.csv", saved(table))])
    assert tokens(written) == [1, 64]
    assert "in old.csv is left out" in written.warnings[0]


def test_an_imported_or_merged_file_loses_each_entry_with_the_barred_config(database):
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    table = json.dumps({"8": tiles, "32": tiles, "512": {**tiles, "BLOCK_SIZE_M": 64}})
    import_table(database, stock.VLLM_FILE, table)
    bar(database, stock.VLLM, candidate=configs.candidate_of(configs.as_read(tiles, SHAPE)))
    for merge in ([], [(stock.VLLM_FILE, table.encode())]):
        written = export(database, None, Selection(), merge=merge)
        assert list(json.loads(written.files[stock.VLLM_FILE])) == ["512"]
    assert find_best(database, Selection(), CALL).candidate.block_m == 64


def test_a_bar_on_one_of_the_engines_shipped_rows_is_a_release_too(database):
    (shipped,), _ = read_table(AITER_TABLE).tuned_rows()
    database.sweeps.keep_shipped_table(store_sweep(database, target=AITER), AITER_TABLE)
    promote(database, 1)
    assert [row["model_dim"] for row in rows_of(export(database, None, PROD))] == ["256", "7168"]
    bar(database, AITER, shipped.shape, dialect("aiter").candidate_of(shipped))
    assert [row["model_dim"] for row in rows_of(export(database, None, PROD))] == ["256"]
    assert [entry.action for entry in database.history.entries()] == [Action.PROMOTE, Action.BAR]


def test_a_barred_config_of_the_engines_own_gives_way_in_a_layers_file(database):
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    small, middle, large = ({**tiles, "BLOCK_SIZE_M": size} for size in (16, 32, 64))
    untuned = Untuned(stock.VLLM_FILE, [1, 100, 1000], [small, middle, large], [])
    database.sweeps.keep_layer_notes(stock.VLLM, SHAPE, untuned.to_json())
    winner = configs.candidate_of({**tiles, "BLOCK_SIZE_M": 128})
    promote(database, store_sweep(database, target=stock.VLLM, winner=winner))

    def sizes():
        table = json.loads(export(database, None, PROD).files[stock.VLLM_FILE])
        in_file = [table[token]["BLOCK_SIZE_M"] for token in ("1", "16", "256", "4096")]
        calls = ({**CALL, "token": token} for token in (1, 16, 256, 4096))
        assert [find_best(database, PROD, call).candidate.block_m for call in calls] == in_file
        return in_file

    assert sizes() == [16, 128, 32, 64]
    for token, config, expected in (
        (8, small, [128, 128, 32, 64]),
        (4096, large, [128, 128, 32, 32]),
    ):
        wrong = configs.candidate_of(configs.as_read(config, SHAPE))
        run = bar(database, stock.VLLM, SHAPE.with_token(token), wrong)
        assert sizes() == expected
    assert "own config from 1 tokens up" in export(database, None, PROD).warnings[0]
    assert [entry.action for entry in database.history.entries()][1:] == [Action.BAR] * 2
    stock.withdraw(database, str(run))
    assert sizes() == [128, 128, 32, 64]
    assert database.labels.release_of("prod") == 4


def test_the_copies_of_sglangs_files_lose_their_barred_entries(database):
    name = sglang.NAME.replace("E=128", "E=512")
    path, other = f"configs/triton_3_5_1/{name}", replace(sglang.QWEN, expert=512)
    shipped = json.dumps({path: json.dumps({1: sglang.entry(16), 64: sglang.entry(32)})})
    stock.finish(database, sglang.store(database, sglang.QWEN, sglang.pair(16), shipped=shipped))
    promote(database, 1)
    for size, left in ((16, ["64"]), (32, [])):
        pair = pairs.pair_of(sglang.entry(size), sglang.entry(size), other)
        bar(database, sglang.H100, other, pairs.candidate_of(pair))
        written = export(database, None, PROD)
        assert list(json.loads(written.files.get(path, "{}"))) == left
        assert f"in the engine's {path} is left out" in written.warnings[0]
        assert path not in own_files(written.files)
    assert database.labels.release_of("prod") == 3


def test_a_label_with_no_rows_left_exports_the_engines_own_choice(database):
    database.sweeps.keep_shipped_table(store_sweep(database, target=AITER), AITER_TABLE)
    import_table(database, "a.csv", AITER_TABLE)
    subjects = {"aiter": 1, "import": "import:1", "triton": store_sweep(database)}
    subjects["vllm"] = stock.store_vllm_sweep(database)
    tables = {}
    for label, subject in subjects.items():
        promote(database, subject, to=label)
        database.labels.roll_back(label, Author("ada"))
        tables[label] = export(database, None, Selection(label=label))
        assert f"{label} has no rows left" in tables[label].warnings[0]
        assert offered(database, Selection(label=label))
    assert [row["model_dim"] for row in rows_of(tables["aiter"])] == ["7168"]
    assert rows_of(tables["triton"]) == rows_of(tables["import"]) == []
    assert (tables["vllm"].files, tables["vllm"].folder) == ({}, True)
