import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, MI355, ROUTER, SHAPE, TUNED, store_sweep

BEST = "best --token 9 --model-dim 256 --expert 8"
BEST_MOE = f"{BEST} --inter-dim 128 --topk 2"
BEST_IMPORTED = "best --token 16 --model-dim 7168 --inter-dim 256 --expert 257 --topk 9 --json"


def test_a_winner_as_json_has_the_fixed_fields(moetune, database):
    store_sweep(database, [SHAPE, ROUTER])
    fixed = {
        **TUNED.columns(),
        **{"backend": "triton", "device": "sm_90", "software": "triton=3.6.0"},
        **{"origin": "measured", "is_default": False, "us": 40.0, "default_us": 50.0},
    }
    for command, shape in ((BEST_MOE, SHAPE), (f"{BEST} --router", ROUTER)):
        assert moetune(command, "--json").json().items() >= {**shape.columns(), **fixed}.items()


def test_best_lists_several_matches_and_exits_with_1_for_none(moetune, database):
    store_sweep(database)
    store_sweep(database, target=MI355, us=25.0)
    several = moetune(BEST_MOE)
    assert several.status == 2
    assert "cu_num=256" in several.err
    assert "2.00x" in moetune(BEST_MOE, "--device", "gfx950").out
    none = moetune(BEST_MOE, "--device", "gfx942")
    assert (none.status, none.out) == (1, "")
    assert "Tuned nearby" in none.err


def test_export_prints_what_it_would_save_and_says_how_to_install_it(moetune, database):
    store_sweep(database)
    printed, saved = moetune("export"), moetune("export -o", "my tables/")
    table = Path("my tables/tuned_fmoe.csv")
    assert (printed.out, saved.out) == (table.read_text(), "")
    assert f"export MOETUNE_CONFIG_FMOE='{table.absolute()}'" in saved.err


def test_an_export_with_no_rows_is_an_error_and_leaves_the_file(moetune):
    Path("table.csv").write_text("in use")
    ran = moetune("export -o table.csv")
    assert (ran.status, Path("table.csv").read_text()) == (1, "in use")
    assert "there is no database at" in ran.err


def test_vllms_files_go_into_a_folder(moetune, database):
    stock.store_vllm_sweep(database)
    assert "VLLM_TUNED_CONFIG_FOLDER=" in moetune("export -o configs").err
    assert json.loads(Path("configs", stock.VLLM_FILE).read_text())["16"]["BLOCK_SIZE_N"] == 128
    file = Path("configs", stock.VLLM_FILE)
    file.write_text(file.read_text().replace('"BLOCK_SIZE_N": 32', '"BLOCK_SIZE_N": 64', 1))
    assert f"kept as {file.absolute()}.kept-1" in moetune("export -o configs").err


def test_an_import_skips_a_damaged_row_and_then_answers(moetune):
    Path("table.csv").write_text(AITER_TABLE + stock.DAMAGED_ROW)
    ran = moetune("import table.csv")
    assert ran.status == 0
    assert "table.csv: line 3: token" in ran.err
    winner = moetune(BEST_IMPORTED).json()
    assert (winner["origin"], winner["us"], winner["default_us"]) == ("imported", 90.5, None)
    assert "AITER_CONFIG_FMOE" in moetune("export --backend aiter --no-shipped").err


def test_a_file_that_is_no_table_stops_no_other(moetune, monkeypatch):
    Path("notes.csv").write_text("nothing here")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(AITER_TABLE.encode())))
    assert moetune("import notes.csv -").status == 2
    assert moetune(BEST_IMPORTED).status == 0


def test_check_exits_with_1_for_an_error_only(moetune):
    Path("sound.csv").write_text(AITER_TABLE)
    Path("twice.csv").write_text(AITER_TABLE + AITER_TABLE.splitlines()[1])
    assert moetune("check sound.csv").status == 0
    ran = moetune("check sound.csv twice.csv --json")
    (finding,) = [finding for finding in ran.json() if finding["level"] == "error"]
    assert ran.status == 1
    assert finding == {**finding, "file": "twice.csv", "line": 3}
    assert list(finding) == ["file", "line", "level", "message"]
    assert "twice.csv:3: error: " in moetune("check twice.csv").out


@pytest.mark.parametrize(
    ("shapes", "output", "written"),
    [
        ([SHAPE, ROUTER], "out/moe.csv", ["moe.csv", "tuned_router.csv"]),
        ([SHAPE, ROUTER], "out/", ["tuned_fmoe.csv", "tuned_router.csv"]),
        ([SHAPE], "out/moe.csv", ["moe.csv"]),
        ([ROUTER], "out/mine.csv", ["mine.csv", "tuned_router.csv"]),
        ([ROUTER], "out/tuned_fmoe.csv", ["tuned_router.csv"]),
    ],
)
def test_a_sweeps_routers_go_beside_its_table(moetune, database, shapes, output, written):
    store_sweep(database, shapes)
    assert moetune("resume 1 -o", output).status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == written


def test_a_table_that_would_lose_keys_is_kept_under_a_new_name_each_time(moetune, database):
    store_sweep(database, [SHAPE, SHAPE.with_token(64)])
    store_sweep(database, us=30.0)
    for number in (1, 2):
        moetune("export --sweep 1 -o out/table.csv")
        both = Path("out/table.csv").read_text()
        said = moetune("export --sweep 2 -o out/table.csv").err
        kept = Path(f"out/table.csv.kept-{number}")
        assert f"has 1 key that the new file lacks, so it is kept as {kept.absolute()}" in said
        assert kept.read_text() == both
    moetune("export --sweep 1 -o out/table.csv")
    moetune("export --sweep 2 --merge out/table.csv -o out/table.csv")
    assert len(list(Path("out").iterdir())) == 3


def test_trials_replace_trials_but_no_table(moetune, database):
    store_sweep(database, [SHAPE, SHAPE.with_token(64)])
    store_sweep(database)
    moetune("export -o file.csv")
    assert "kept as" in moetune("export --format trials -o file.csv").err
    assert "kept as" not in moetune("export --format trials --sweep 2 -o file.csv").err


def test_a_refused_command_makes_no_folder(moetune):
    assert moetune("export -o new/").status == 1
    assert moetune("sweep dmeo -o new/").status == 2
    assert not Path("new").exists()


def test_import_and_export_report_each_row_that_check_calls_an_error(moetune):
    header, row = AITER_TABLE.splitlines()
    unreached, contradicting = row.replace(",16,", ",24,"), row.replace(",0,32,", ",0,64,")
    Path("t.csv").write_text("\n".join([header, unreached, contradicting]))
    errors = [line for line in moetune("check t.csv").out.splitlines() if ": error: " in line]
    imported, exported = moetune("import t.csv").err, moetune("export").err
    assert len(errors) == 2
    for error in errors:
        assert error in imported
        assert error.replace("t.csv", "tuned_fmoe.csv") in exported


@pytest.mark.parametrize(
    ("cell", "written", "field"),
    [
        ("gfx950", "gfx9;touch pwn", "gfx"),
        ("moe1", "\x1b[2J", "kernelName1"),
        ("moe2", "\0", "kernelName2"),
    ],
)
def test_a_row_with_hostile_text_is_not_stored(moetune, cell, written, field):
    header, row = AITER_TABLE.splitlines()
    Path("t.csv").write_text(f"gfx,{header}\n" + f"gfx950,{row}\n".replace(cell, written))
    ran = moetune("import t.csv")
    assert (ran.status, f"line 2: {field}" in ran.err) == (2, True)


def test_listed_filters_can_be_pasted_into_a_shell(moetune, database):
    store_sweep(database)
    store_sweep(database, target=MI355)
    assert "device='NVIDIA H100' cu_num=132" in moetune(BEST_MOE).err


def test_best_takes_the_clamp_that_tells_two_rows_apart(moetune, database):
    target, plain = replace(MI355, backend="aiter"), SHAPE.with_quant("fp8_block")
    for shape in (plain, replace(plain, swiglu_limit=10.0)):
        store_sweep(database, [shape], target)
    assert "swiglu_limit=10" in moetune(BEST_MOE).err
    found = (moetune(f"{BEST_MOE} --json --swiglu-limit {limit}").json() for limit in (0, 10))
    assert [winner["sweep"] for winner in found] == [1, 2]
