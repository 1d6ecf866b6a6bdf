"""Clamped layers' rows: through import, export and `check`."""

import csv
import io
from dataclasses import replace

import pytest

from moetune.db import Selection
from moetune.kernels.backends.aiter import limits
from moetune.kernels.backends.aiter.export import server_variables
from moetune.kernels.candidates import Candidate
from moetune.kernels.table import read_table
from moetune.tuner.formats import files
from moetune.tuner.formats.audit import audit
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from tests.kernels.backends.aiter.tables import CK2, ONE_STAGE, SHAPE, column, exported, row, table
from tests.kernels.backends.aiter.test_export import HEURISTIC, swept

CK1 = "moe_ck2stages_gemm1_256x32x64x128_1x4_TypeCast_v1_silu_F8"
CK = Candidate(CK1, CK2, 32)
ASM = Candidate(ONE_STAGE, block_m=32)
FLYDSL = Candidate(
    "flydsl_moe1_afp4_wfp4_bf16_t32x128x256", "flydsl_moe2_afp4_wfp4_bf16_t32x128x256_atomic", 32
)
FP8, MXFP4 = SHAPE.with_quant("fp8_block"), SHAPE.with_quant("mxfp4")


def clamped(shape, limit=10.0):
    return replace(shape, swiglu_limit=limit)


def fp8_row(limit=None, **changes):
    tag = "" if limit is None else f"swiglu_limit={limit}"
    return row(**{**FP8.key(), "kernelName1": CK1, "_tag": tag, **changes})


def best(database, shape, **more):
    return find_best(database, Selection(), {**shape.key(), **more}).candidate


def limit_rows(written):
    return list(csv.DictReader(io.StringIO(written.files[limits.FILE_NAME].decode())))


def test_fp8_winners_go_to_their_own_table_with_its_shipped_rows(database):
    shipped = table(fp8_row(token=1), fp8_row(10, us=9), fp8_row(7, us=8))
    swept(database, {FP8: ASM, clamped(FP8): CK}, shipped=shipped)
    ordinary, written = exported(database)
    assert column(ordinary, "kernelName1") == [ONE_STAGE, CK1]
    assert "_tag" not in ordinary[0]
    assert [(each["_tag"], each["us"]) for each in limit_rows(written)] == [
        ("swiglu_limit=10", "1.0"),
        ("swiglu_limit=7", "8"),
    ]
    assert written.install_line("/t/tuned_fmoe.csv").endswith(
        "export AITER_CONFIG_FMOE=/t/tuned_fmoe.csv "
        "AITER_CONFIG_FMOE_SWIGLU_LIMIT=/t/tuned_swiglu_limit_fmoe.csv"
    )
    assert not written.warnings
    assert [best(database, FP8, swiglu_limit=limit) for limit in (0, 10)] == [ASM, CK]
    alone = export(database, "tuned_swiglu_limit_fmoe", Selection())
    assert alone.files == {limits.FILE_NAME: written.files[limits.FILE_NAME]}
    given = {"a.csv": written.files["tuned_fmoe.csv"], "b.csv": written.files[limits.FILE_NAME]}
    assert server_variables(given) == {"AITER_CONFIG_FMOE": "a.csv", limits.VARIABLE: "b.csv"}


@pytest.mark.parametrize("newest", ["plain", "clamped"])
def test_the_clamped_winner_takes_a_row_that_it_shares(database, newest):
    sweeps = [{MXFP4: ASM}, {clamped(MXFP4): FLYDSL}]
    for winners in sweeps if newest == "clamped" else sweeps[::-1]:
        swept(database, winners, shipped=table(row(**MXFP4.key())))
    (only,), written = exported(database)
    assert (only["kernelName1"], only["_tag"]) == (FLYDSL.kernel_name1, "swiglu_limit=10")
    assert list(written.files) == ["tuned_fmoe.csv"]
    assert "clamped layer of the same key" in written.warnings[0]
    (read,), _ = read_table(written.files["tuned_fmoe.csv"], "t.csv").tuned_rows()
    assert read.shape == clamped(MXFP4)
    assert {best(database, MXFP4, swiglu_limit=limit) for limit in (None, 0, 10)} == {FLYDSL}


def test_best_agrees_with_the_export_where_two_limits_or_a_heuristic_share_a_row(database):
    newer = replace(FLYDSL, kernel_name2=FLYDSL.kernel_name2.replace("atomic", "reduce"))
    swept(database, {clamped(MXFP4): FLYDSL, clamped(FP8): HEURISTIC})
    swept(database, {clamped(MXFP4, 7.0): newer, FP8: CK})
    (only,), _ = exported(database)
    assert only["kernelName2"] == newer.kernel_name2
    assert best(database, MXFP4, swiglu_limit=10) == newer
    assert best(database, FP8, swiglu_limit=0) == HEURISTIC


def test_a_shipped_row_that_no_lookup_reaches_is_left_out_without_a_word(database):
    swept(database, {FP8: CK}, shipped=table(fp8_row(token=768), fp8_row(token=1024)))
    ordinary, written = exported(database)
    assert column(ordinary, "token") == [str(FP8.token), "1024"]
    assert not written.warnings


def test_where_the_heuristic_won_no_row_of_either_table_serves_the_clamp(database):
    # AITER would fall back to the ordinary CK row, and would discard the one-stage one.
    one_stage = fp8_row(token=1, kernelName1=ONE_STAGE, run_1stage=1)
    shipped = table(fp8_row(), fp8_row(10), one_stage)
    winners = dict.fromkeys(map(clamped, (FP8, FP8.with_token(1))), HEURISTIC)
    swept(database, winners, shipped=shipped)
    ordinary, written = exported(database)
    assert column(ordinary, "kernelName1") == [ONE_STAGE]
    assert limit_rows(written) == []


def test_an_imported_table_comes_back_and_leaves_aiters_ordinary_rows_in_force(database):
    report = import_table(database, "a.csv", table(fp8_row(5), fp8_row(7, nt=1)))
    assert (report.rows, report.warnings, report.errors) == (2, (), ())
    ordinary, written = exported(database)
    assert ordinary == []
    assert column(limit_rows(written), "_tag") == ["swiglu_limit=5", "swiglu_limit=7"]
    assert "AITER_CONFIG_FMOE=" not in written.install


def test_a_row_that_aiter_raises_for_is_left_out(database):
    import_table(database, "a.csv", table(fp8_row(5), fp8_row(7, ksplit=2)))
    _, written = exported(database)
    assert column(limit_rows(written), "_tag") == ["swiglu_limit=5"]
    assert "AITER would raise" in written.warnings[0]


def test_a_later_export_empties_the_table_that_an_earlier_one_left(database, tmp_path):
    swept(database, {clamped(FP8): CK}, shipped=table(fp8_row(token=1)))
    swept(database, {FP8: ASM})
    second = tmp_path / "glm_tuned_swiglu_limit_fmoe.csv"
    files.save(exported(database, Selection(sweep_id=2))[1], tmp_path / "glm_tuned_fmoe.csv")
    assert not second.exists()
    files.save(exported(database, Selection(sweep_id=1))[1], tmp_path / "glm_tuned_fmoe.csv")
    assert CK1 in second.read_text()
    files.save(exported(database, Selection(sweep_id=2))[1], tmp_path / "glm_tuned_fmoe.csv")
    assert len(second.read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("second", "level", "words"),
    [
        (fp8_row(7, ksplit=2), "error", "AITER raises"),
        (fp8_row(7, kernelName1=ONE_STAGE, run_1stage=1), "error", "AITER raises"),
        (fp8_row(7, kernelName1=CK1.replace("silu", "gelu")), "warning", "is not SiLU's"),
        (fp8_row("7.0"), "error", "looks for the tag swiglu_limit=7,"),
        (fp8_row("seven"), "error", "swiglu_limit"),
        (fp8_row(5), "error", "duplicate key"),
    ],
)
def test_check_finds_a_fault_of_the_table_for_clamped_silu(second, level, words):
    (finding,) = audit("t.csv", table(fp8_row(5), second))
    assert (finding.line, finding.level) == (3, level)
    assert words in finding.message


def test_check_warns_of_a_clamped_fp8_row_in_the_ordinary_table():
    (finding,) = audit("t.csv", table(fp8_row(), fp8_row(5)))
    assert limits.VARIABLE in finding.message
