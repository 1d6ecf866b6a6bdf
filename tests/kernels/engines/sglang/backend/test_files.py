"""SGLang's folder of config files: exported, checked, imported and compared, with no SGLang."""

import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moetune.db import Database, Selection, Target
from moetune.kernels.backends import read_tuned_files
from moetune.kernels.backends.formats import COPIES, own_files
from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.backends.json_configs.export import entries
from moetune.kernels.backends.json_configs.table import nearest_key
from moetune.kernels.backends.json_configs.untuned import Untuned, bucket
from moetune.kernels.engines.sglang.backend import DIALECT, pairs
from moetune.kernels.engines.sglang.backend import files as sglang_files
from moetune.kernels.engines.sglang.file_names import SglangName, down_file, file_name, spelled
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_64X64
from moetune.tuner.formats import files
from moetune.tuner.formats.export import check_merge, export, format_of
from moetune.tuner.formats.old_tables import old_tables
from moetune.tuner.formats.table_files import files_of, read_tables
from moetune.tuner.results.best import find_best
from moetune.tuner.sweep import table_rows
from tests.api.servers import client_for
from tests.api.servers import served as served_over_http
from tests.kernels.backends.contract import DialectContract
from tests.kernels.engines.sglang.backend.stored import (
    H100,
    NAME,
    QWEN,
    UNTUNED,
    entry,
    pair,
    store,
)
from tests.tuner.stock import finish

DOWN = down_file(NAME)
FOLDER = "configs/triton_3_8_0"
BF16_NAME = "E=8,N=128,device_name=NVIDIA_H200.json"
OTHER = NAME.replace("E=128", "E=512")
WINNER = pair(16, down_tma=True)
SHIPPED = {
    f"configs/triton_3_1_0/{BF16_NAME}": json.dumps({1: entry(16)}),
    f"configs/triton_3_1_0/{DOWN}": json.dumps({1: entry(32)}),
    f"configs/triton_3_5_1/{OTHER}": json.dumps({1: entry(16), 64: entry(16, BLOCK_SIZE_K=256)}),
    f"configs/triton_3_9_0/{NAME}": json.dumps({1: entry(32)}),
}


class TestDialect(DialectContract):
    backend = "sglang"


@pytest.fixture(autouse=True)
def no_sglang(monkeypatch):
    monkeypatch.setattr(sglang_files, "shipped_files", dict)


@pytest.fixture
def swept(database):
    store(database, QWEN.with_token(64), WINNER, shipped=json.dumps(SHIPPED))
    return export(database, "sglang", Selection())


def write(path, table):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(table, indent=4))


def served(folder_files, token):
    """The pair that SGLang looks up in an export: each file's nearest key."""
    tables = (json.loads(folder_files[f"{FOLDER}/{name}"]) for name in (NAME, DOWN))
    up, down = (table[str(nearest_key(map(int, table), token))] for table in tables)
    return pairs.pair_of(up, down, QWEN)


@pytest.mark.parametrize(
    ("shape", "width", "ending"),
    [
        (QWEN.with_quant("fp16"), 768, ""),
        (QWEN, 768, ",dtype=fp8_w8a8,block_shape=[128, 128]"),
        (replace(QWEN, inter_dim=192), 192, ",dtype=fp8_w8a8,block_shape=[64, 128]"),
        (replace(QWEN, q_type=PER_64X64), 768, ",dtype=fp8_w8a8,block_shape=[64, 64]"),
        (QWEN.with_quant("fp8_tensor"), 768, ",dtype=fp8_w8a8"),
        (QWEN.with_quant("fp8_token"), 768, ",dtype=fp8_w8a8,per_channel_quant=True"),
        (QWEN.with_quant("int8_token"), 768, ",dtype=int8_w8a8,per_channel_quant=True"),
        (QWEN.with_quant("int4_w"), 384, ",dtype=int4_w4a16"),
    ],
)
def test_a_layers_name_leads_back_to_it(shape, width, ending):
    written = f"E=128,N={width},device_name=A_B{ending}.json"
    assert spelled(file_name(shape, "A B")) == written
    name = SglangName.parse(written)
    assert (name.width, DIALECT.refusal(shape)) == (shape.inter_dim, None)
    assert shape.quant in name.quants
    assert name.layer() == DIALECT.table_key(shape)


def test_a_width_that_no_finer_block_divides_is_refused():
    assert "208 is no multiple" in DIALECT.refusal(replace(QWEN, inter_dim=208))


def test_an_export_has_both_files_with_the_same_counts_and_heights(swept):
    assert own_files(swept.files) == [f"{FOLDER}/{NAME}", f"{FOLDER}/{DOWN}"]
    up, down = (json.loads(swept.files[name]) for name in own_files(swept.files))
    assert [(k, e["BLOCK_SIZE_M"]) for k, e in up.items()] == [
        (k, e["BLOCK_SIZE_M"]) for k, e in down.items()
    ]
    assert (up["64"]["USE_TMA"], down["64"]["USE_TMA"]) == (False, True)
    assert [token for token in range(1, 200) if served(swept.files, token) == WINNER] == [
        *range(57, 81)
    ]
    assert served(swept.files, 10**6) == UNTUNED.at(1)
    assert "SGLANG_MOE_CONFIG_DIR=/out " in swept.install_line("/out")
    assert swept.warnings == ()


def test_other_layers_keep_their_shipped_files_less_any_tile_above_the_block(swept):
    copies = swept.files.keys() - {COPIES, *own_files(swept.files)}
    whole, mended = f"configs/triton_3_1_0/{BF16_NAME}", f"configs/triton_3_5_1/{OTHER}"
    assert copies == {whole, mended}
    assert swept.files[whole].decode() == SHIPPED[whole]
    assert json.loads(swept.files[mended]) == {"1": entry(16), "64": entry(16)}


def test_an_export_that_would_hide_the_shipped_files_says_so(database):
    store(database, QWEN, WINNER)
    (warning,) = export(database, "sglang", Selection()).warnings
    assert "hides" in warning


def test_a_triton_built_from_source_gets_a_folder_that_sglang_can_parse(database):
    nightly = Target("sglang", replace(H100.device, software="triton=3.9.0+git1 sglang=1.0.1"))
    store(database, QWEN, WINNER, target=nightly)
    assert f"configs/triton_3_9_0/{NAME}" in export(database, "sglang", Selection()).files


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    borders=st.sets(st.integers(2, 300), max_size=4),
    swept=st.sets(st.sampled_from(TOKENS[:12]), min_size=1, max_size=6),
)
def test_a_winner_serves_exactly_the_counts_at_which_it_met_sglangs_choice(borders, swept):
    starts = [1, *sorted(borders)]
    untuned = Untuned(NAME, starts, [pair(64, start) for start in starts], [], borders=starts[1:])
    table = entries({token: pair(16, token) for token in swept}, untuned)
    winners = {t: token for token in swept for t in bucket(token, 4096, borders=untuned.borders)}
    for token in range(1, 450):
        wanted = pair(16, winners[token]) if token in winners else untuned.at(token)
        assert table[nearest_key(table, token)] == wanted
        assert untuned.at(winners.get(token, token)) == untuned.at(token)


def test_best_agrees_with_the_exported_files(database, swept):
    for token in (1, 56, 57, 80, 81, 5000):
        answer = find_best(
            database, Selection(), {**QWEN.sizes(), "token": token, "quant": "fp8_block"}
        )
        assert pairs.config_of(answer.candidate) == served(swept.files, token)


def test_an_exported_folder_is_checked_imported_and_compared_as_its_tuned_files(moetune, swept):
    files.save(swept, Path("tuned"))
    checked = moetune("check tuned")
    assert (checked.status, checked.out) == (0, "")
    assert "2 files that the export copied" in checked.err
    assert moetune("import tuned").out.count("imported") == 1
    with Database(Path("moetune.db")) as imported:
        again = export(imported, "sglang", Selection()).files
    assert {name: again[name] for name in own_files(again)} == {
        name: swept.files[name] for name in own_files(swept.files)
    }
    down = json.loads(swept.files[f"{FOLDER}/{DOWN}"])
    write(f"other/{FOLDER}/{DOWN}", {**down, "64": {**down["64"], "USE_TMA": False}})
    Path("other", FOLDER, NAME).write_bytes(swept.files[f"{FOLDER}/{NAME}"])
    (change,) = moetune("diff tuned other --json").json()
    assert change["token"] == 64


def test_the_server_sends_the_same_folder_as_a_zip(database, swept):
    with served_over_http(database.path) as url, client_for(url) as client:
        archive = zipfile.ZipFile(io.BytesIO(client.get("/v1/export/sglang.zip").content))
    assert {name: archive.read(name) for name in archive.namelist()} == swept.files


def test_a_label_whose_rows_are_gone_exports_sglangs_own_files(moetune):
    with Database(Path("moetune.db")) as database:
        finish(database, sweep := store(database, QWEN, WINNER, shipped=json.dumps(SHIPPED)))
    assert moetune(f"promote {sweep} --to prod").status == 0
    assert moetune("export --label prod -o tuned").status == 0
    assert files_of("tuned") == [f"tuned/{FOLDER}/{NAME}"]
    assert moetune(f"withdraw {sweep}").status == 0
    assert moetune("export --label prod -o tuned").status == 0
    assert {str(path)[len("tuned/") :] for path in Path("tuned").rglob("*.json")} == SHIPPED.keys()


def test_a_second_export_drops_the_copy_that_it_tunes_and_keeps_both_old_halves(
    database, swept, tmp_path
):
    files.save(swept, folder := tmp_path / "tuned")
    shipped = json.dumps(SHIPPED)
    store(database, QWEN.with_token(64), pair(32), shipped=shipped)
    store(
        database,
        replace(QWEN, expert=512),
        WINNER,
        replace(UNTUNED, file_name=OTHER).to_json(),
        shipped,
    )
    files.save(second := export(database, "sglang", Selection()), folder)
    on_disk = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert on_disk - second.files.keys() == {f"{FOLDER}/{name}.kept-1" for name in (NAME, DOWN)}


def test_a_copy_that_was_edited_counts_as_tuned(swept, tmp_path):
    files.save(swept, tmp_path / "tuned")
    write(edited := tmp_path / f"tuned/configs/triton_3_1_0/{BF16_NAME}", {1: entry(32)})
    assert files_of(str(tmp_path / "tuned/configs")) == [
        str(edited),
        f"{tmp_path}/tuned/{FOLDER}/{NAME}",
    ]


@pytest.mark.parametrize("place", ["tuned", "tuned.zip"])
def test_a_later_sweep_into_the_same_place_keeps_the_earlier_pairs(swept, tmp_path, place):
    files.save(swept, tmp_path / place)
    with Database(tmp_path / "later.db") as later:
        store(later, QWEN.with_token(1024), pair(128), shipped=json.dumps(SHIPPED))
        names = export(later, "sglang", Selection()).files
        table_format = format_of("sglang", "moe", None)
        kept = old_tables(tmp_path / place, table_format, in_folder=False, names=names)
        merged = export(later, "sglang", Selection(), merge=kept).files
    assert len(kept) == 1
    assert [served(merged, token) for token in (1, 64, 1024)] == [UNTUNED.at(1), WINNER, pair(128)]


def test_a_baseline_is_the_newest_tritons_pair_and_a_lone_file_runs_both_gemms(tmp_path):
    write(tmp_path / f"configs/triton_3_9_0/{NAME}", {1: entry(32)})
    write(tmp_path / f"configs/triton_3_10_0/{NAME}", {1: entry(16, USE_TMA=True)})

    def baseline():
        table = read_tuned_files(dict(read_tables([str(tmp_path)])), "tuned")
        (row,) = table_rows.serving_rows(table_rows.read_baseline(table), {QWEN: H100}).values()
        return pairs.entries_of(pairs.config_of(row.candidate))

    assert baseline() == (entry(16, USE_TMA=True),) * 2
    write(tmp_path / f"configs/triton_3_10_0/{DOWN}", {8: entry(64, 32)})
    assert baseline() == (entry(16, USE_TMA=True), entry(16, 32, USE_TMA=False))


def test_vllms_export_takes_none_of_sglangs_files():
    with pytest.raises(InputError, match="none of vLLM's"):
        check_merge("vllm", "moe", (f"{FOLDER}/{BF16_NAME}", json.dumps({1: entry(16)}).encode()))


PER_TOKEN = "E=8,N=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,per_channel_quant=True.json"


@pytest.mark.parametrize(
    ("tables", "level", "cause"),
    [
        ({NAME: {1: entry(16, BLOCK_SIZE_K=256)}}, "error", "above the block of 128"),
        ({NAME: {1: entry(16)}, DOWN: {1: entry(16, BLOCK_SIZE_K=256)}}, "error", "wrong results"),
        ({BF16_NAME: {1: entry(16, SPLIT_K=1)}}, "error", "has 'SPLIT_K'"),
        ({BF16_NAME: {"triton_version": "3.8.0", 1: entry(16)}}, "error", "SGLang raises"),
        ({BF16_NAME: {1: entry(256, num_stages=5)}}, "error", "shared memory"),
        ({down_file(PER_TOKEN): {1: entry(16, USE_TMA=True)}}, "error", "the down GEMM lacks"),
        ({PER_TOKEN: {1: entry(16, USE_TMA=True)}}, "error", "with no _down file"),
        ({NAME: {1: entry(16)}, DOWN: {1: entry(32)}}, "warning", "with the up file's 16"),
        ({NAME.replace(", 128", ",128"): {1: entry(16)}}, "error", f"would spell it {NAME}"),
        ({BF16_NAME.replace("_H200", " H200"): {1: entry(16)}}, "error", f"spell it {BF16_NAME}"),
        ({f"../triton_3_9_0+git1/{BF16_NAME}": {1: entry(16)}}, "error", "names no version"),
        ({f"../../{NAME}": {1: entry(16)}}, "warning", "only SGLang reads this name"),
    ],
)
def test_check_applies_sglangs_rules(moetune, tables, level, cause):
    Path("tuned", FOLDER).mkdir(parents=True)
    for name, table in tables.items():
        write(f"tuned/{FOLDER}/{name}", table)
    ran = moetune("check tuned --json")
    (found,) = ran.json()
    assert (found["level"], ran.status) == (level, int(level == "error"))
    assert cause in found["message"]


def test_check_reads_the_down_file_beside_a_file_that_it_is_given(moetune):
    write(up := f"{FOLDER}/{PER_TOKEN}", {1: entry(16, USE_TMA=True)})
    write(down_file(up), {1: entry(16)})
    assert moetune("check", up).status == 0


def test_check_knows_sglangs_folder_from_inside_it(moetune, monkeypatch):
    write(f"{FOLDER}/{BF16_NAME}", {1: entry(16, SPLIT_K=1)})
    monkeypatch.chdir(FOLDER)
    assert [moetune("check", name).status for name in (".", BF16_NAME)] == [1, 1]


def test_a_tile_above_the_block_is_never_imported_or_merged(moetune):
    write(f"old/{FOLDER}/{NAME}", {1: entry(16), 64: entry(32, BLOCK_SIZE_K=256)})
    write(f"old/{FOLDER}/{DOWN}", {1: entry(16), 512: entry(16, BLOCK_SIZE_K=256)})
    assert moetune("import old").err.count("above the block") == 2
    assert moetune("export --format sglang -o new").status == 0
    assert moetune("check new").status == 0
    merged = moetune("export --format sglang --merge old -o merged")
    assert (merged.status, "above the block" in merged.err) == (2, True)


def test_a_down_file_alone_is_refused(moetune):
    write(f"{FOLDER}/{DOWN}", {1: entry(16)})
    ran = moetune("import", f"{FOLDER}/{DOWN}")
    assert (ran.status, "only beside its up file" in ran.err) == (2, True)
