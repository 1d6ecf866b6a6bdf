from collections import Counter
from pathlib import Path

import pytest

from moetune.kernels.backends.aiter.files import AiterFormat
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import (
    FP4,
    GELU,
    PER_1X32,
    SITUV2,
    MoeShape,
    RouterShape,
    quant_columns,
)
from moetune.kernels.table import FMOE_HEADER, OWN_FMOE_HEADER, ROUTER_HEADER
from moetune.tuner.formats.audit import audit

SHIPPED = Path(__file__).parents[5] / "shared/data/aiter_tables"
AITER_HEADER = (*FMOE_HEADER, "_tag")
CK1 = "moe_ck2stages_gemm1_256x32x64x128_1x4_TypeCast_v1_Nswizzle0_Quant0_silu_B16_B16_B16"
CK2 = "moe_ck2stages_gemm2_256x32x64x64_1x4_TypeCast_v1_Nswizzle0_Quant0_B16_B16_B16"
ONE_STAGE = {
    "kernelName1": "_ZN5aiter45fmoe_bf16_pertokenFp8_g1u1_vs_silu_1tg_32x256E",
    "kernelName2": "",
    "run_1stage": 1,
}
MXFP4 = {"q_dtype_a": FP4, "q_dtype_w": FP4, "q_type": PER_1X32}
FP8_TOKEN = quant_columns("fp8_token")
CLAMPED = {**FP8_TOKEN, "_tag": "swiglu_limit=5"}
FLYDSL = {
    **MXFP4,
    "kernelName1": "flydsl_moe1_afp4_wfp4_bf16_t32x128x256_w2",
    "kernelName2": "flydsl_moe2_afp4_wfp4_bf16_t16x128x256_atomic_sbm32",
}
OWN = {
    "kernelName1": "moetune_moe1_tile_t32x64x64_w4_s3",
    "kernelName2": "moetune_moe2_tile_t32x64x64_w4_s3_reduce",
}
CPU = {
    "gfx": "cpu",
    "cu_num": 0,
    "kernelName1": "moetune_cpu_moe1_loop_n128",
    "kernelName2": "moetune_cpu_moe2_loop_n128_atomic",
}
ROUTER = {**RouterShape(16, 2048, 64).key(), "kernelName1": "moetune_router_library_t32_w4"}
SOUND = {
    **dict.fromkeys(OWN_FMOE_HEADER, 0),
    **MoeShape(16, 2048, 768, 128, 8).key(),
    "gfx": "gfx950",
    "cu_num": 256,
    "block_m": 32,
    "us": 41.5,
    "_tag": "",
    "kernelName1": CK1,
    "kernelName2": CK2,
    "err1": "0.0%",
    "err2": "1.3%",
}


def table(*changes, header=AITER_HEADER):
    rows = [[str({**SOUND, **change}[name]) for name in header] for change in changes]
    return "".join(",".join(cells) + "\n" for cells in (header, *rows))


def found(text):
    content = text if isinstance(text, bytes) else text.encode()
    return [(each.line, each.level, each.message) for each in audit("t.csv", content)]


def assert_one(text, line, level, words):
    ((*place, message),) = found(text)
    assert place == [line, level]
    assert words in message


@pytest.mark.parametrize(
    "text",
    [
        table({}, {"token": 32768}, {"token": 131072}, {"err2": "10.0%", "token": 1}),
        table({}, {"cu_num": 304}, {"gfx": "gfx1250"}, {"topk": 9}),
        table(ONE_STAGE, {**ONE_STAGE, "token": 1, "kernelName2": "Null", "flat": 2}),
        table({"us": "", "bw": "nan", "flat": "", "ksplit": -1}),
        table({"kernelName1": "impl__flydsl_gfx942__64_256_128_True:64", "kernelName2": ""}),
        table(CLAMPED, {**CLAMPED, "_tag": "swiglu_limit=7"}),
        table(FLYDSL, {**MXFP4, "_tag": "flydsl_fallback"}),
        table({"use_g1u1": "True", "block_m": "32.0", "token": " 16"}),
        table({}, header=[n for n in FMOE_HEADER if n not in ("gfx", "xbf16", "flat")]),
        table({}).removesuffix(",\n"),
        "\ufeff" + table({}, {"token": 1}).replace("\n", "\r\n\r\n"),
        table(OWN, {**OWN, "act_type": GELU}, {**OWN, **MXFP4}, CPU, header=OWN_FMOE_HEADER),
        table(ROUTER, {**ROUTER, "token": 1}, header=ROUTER_HEADER),
    ],
)
def test_a_sound_table_has_no_findings(text):
    assert found(text) == []


@pytest.mark.parametrize(
    ("change", "level", "words"),
    [
        ({"token": 1}, "error", "duplicate key: line 2"),
        ({"token": 1, "gfx": "", "_tag": "mine"}, "error", "duplicate key: line 2"),
        ({"token": 24}, "error", "token 24: such a call looks for the row of 32"),
        ({"token": 65536}, "error", "row of 32768"),
        ({"token": ""}, "error", "token: is blank"),
        ({"block_m": ""}, "error", "block_m: is blank"),
        ({"run_1stage": ""}, "error", "AITER takes that for true"),
        ({"kernelName1": ""}, "error", "blank cells: kernelName1"),
        ({"kernelName2": "Null"}, "error", "needs both kernels"),
        ({**ONE_STAGE, "flat": ""}, "error", "blank cells: flat"),
        ({"act_type": "ActivationType.Mish"}, "warning", "know ActivationType.Mish"),
        ({"run_1stage": 419}, "error", "run_1stage holds '419'"),
        ({"flat": 49.07, "bw": ""}, "error", "flat holds '49.07'"),
        ({"kernelName2": "1.3%"}, "error", "not a name"),
        ({"kernelName1": f"<b>{CK1}</b>"}, "error", "not a name"),
        ({"kernelName1": "next_years_gemm"}, "warning", "no kernel family"),
        ({**FP8_TOKEN, "gfx": "gfx942"}, "warning", "looked up as torch.float8_e4m3fnuz"),
        ({"us1": "fast"}, "error", "not a number"),
        ({"_tag": "a,b"}, "error", "cells"),
        ({"_tag": ","}, "error", "cells"),
        ({"q_type": "QuantType.per_128x128"}, "error", "q_type"),
        ({"dtype": "bf16"}, "error", "'bf16' must be written 'torch.bfloat16'"),
        ({"kernelName1": f" {CK1}"}, "error", "takes cells literally"),
        ({"block_m": 64}, "error", "block_m 64 contradicts the stage-1 tile of 32"),
        ({**ONE_STAGE, "block_m": 16}, "error", "contradicts the stage-1 tile"),
        ({**ONE_STAGE, "run_1stage": 0, "kernelName2": CK2}, "error", "a one-stage kernel"),
        ({"kernelName1": CK2, "kernelName2": CK1}, "error", "the other stage's column"),
        (OWN, "error", "moetune's kernel names are mixed with AITER's"),
        ({"kernelName2": OWN["kernelName2"]}, "error", "mixed"),
        ({"kernelName2": CK2.replace("x32x", "x64x")}, "warning", "blocks of 64 rows"),
        ({"err2": "10.1%"}, "warning", "err2 is 10.1%"),
        ({"err1": "0.25"}, "warning", "err1 is 25.0%"),
        ({"token": 1, "act_type": GELU}, "warning", "line 2 only in activation"),
        (MXFP4, "warning", "unless AITER_FLYDSL_FORCE=0"),
        ({**FLYDSL, "act_type": SITUV2}, "warning", "only with AITER_SITUV2_A4W4=1"),
    ],
)
def test_a_fault_is_found_on_its_line_and_spoils_no_other(change, level, words):
    assert_one(table({"token": 1}, change, {"token": 2}), 3, level, words)


@pytest.mark.parametrize(
    ("sound", "change", "words"),
    [
        (OWN, {"block_m": 64}, "block_m 64 contradicts"),
        (OWN, {"kernelName1": "moetune_moe1_fast"}, "not one of moetune's"),
        (OWN, {"kernelName1": CK1, "kernelName2": CK2}, "AITER's kernel names are mixed"),
        (CPU, {"kernelName2": CPU["kernelName1"]}, "no stage-2 CPU kernel"),
        (CPU, {"token": 3}, "no lookup reaches"),
        (ROUTER, {"block_m": 64}, "block_m 64 contradicts"),
        (ROUTER, {"token": 1}, "duplicate key"),
    ],
)
def test_our_own_tables_are_held_to_our_own_kernels(sound, change, words):
    header = ROUTER_HEADER if sound is ROUTER else OWN_FMOE_HEADER
    assert_one(table({**sound, "token": 1}, sound | change, header=header), 3, "error", words)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (table({}).replace(",", ";"), 1, "separated by ';'"),
        (table({}).encode("utf-16"), 1, "not in UTF-8"),
        ("Tuned on Monday\n" + table({}), 1, "the header must come first"),
        (table({}).replace("topk", "TopK"), 1, "must spell exactly: topk"),
        (table({}, header=[n for n in FMOE_HEADER if n != "ksplit"]), 1, "lacks ksplit"),
        (table({}) + "# the rest is untuned\n", 3, "a comment"),
        (table({}) + ",,,,\n", 3, "blank cells"),
        (table({}) + table({"token": 1}), 3, "a second header"),
        (table({}).rstrip() + table({"token": 1}), 2, "cells, but the header has"),
    ],
)
def test_what_only_a_person_could_read_is_an_error(text, line, words):
    assert_one(text, line, "error", words)


def test_a_grouped_table_is_refused_as_what_it_is():
    with pytest.raises(InputError, match=r"is a tuned_grouped_fmoe\.csv"):
        found(table({}).replace("block_m", "max_m"))


def test_a_key_that_two_files_share_is_warned_of():
    first = TableFile("a.csv", table({}, {"token": 1}))
    second = TableFile("b.csv", table({"token": 2}, {"token": 1}, {"_tag": "mine"}))
    ((name, fault),) = AiterFormat().audit_together([first, second])
    assert (name, fault.line, fault.level) == ("b.csv", 3, "warning")
    assert fault.message.startswith("a.csv:3 has this key too")


def test_a_table_with_no_rows_is_warned_of():
    assert_one(table(), 1, "warning", "no rows")


@pytest.mark.parametrize("text", ["", "some notes\n", table({}, header=MoeShape.KEY_COLUMNS)])
def test_what_is_no_tuned_table_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"t\.csv"):
        found(text)


@pytest.mark.skipif(not SHIPPED.is_dir(), reason="AITER's shipped tables are not here")
def test_the_findings_in_aiters_shipped_tables():
    paths = [
        path for path in SHIPPED.glob("*.csv") if not path.name.startswith(("untuned", "later"))
    ]
    findings = [each for path in paths for each in audit(path.name, path.read_bytes())]
    kinds = Counter((each.level, " ".join(each.message.split()[:3])) for each in findings)
    assert kinds == {
        ("error", "no lookup reaches"): 7,
        ("warning", "differs from line"): 418,
        ("warning", "recorded error above"): 218,
        ("warning", "a newer dispatcher"): 5,
        ("warning", "a newer AITER"): 1,
    }


@pytest.mark.skipif(not SHIPPED.is_dir(), reason="AITER's shipped tables are not here")
@pytest.mark.parametrize("name", ["later_tuned_fmoe.csv", "later_swiglu_limit_fmoe.csv"])
def test_the_rows_of_later_versions_have_no_error(name):
    assert [each for each in found((SHIPPED / name).read_bytes()) if each[1] == "error"] == []
