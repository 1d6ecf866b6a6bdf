"""Keys, names and cells: all that needs no AITER."""

import sys
from dataclasses import replace

import pytest

from moetune.kernels.backends.aiter import DIALECT, keys, names, rows, software
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.shapes import BF16, FP4, FP8, FP8_FNUZ, RELU2, SILU, SITUV2, SWIGLU, MoeShape
from moetune.kernels.table import parse_row
from tests.kernels.backends.aiter.later import EMSORT, POST_REDUCE, WHOLE_LAYER
from tests.kernels.backends.contract import DialectContract

ONE_STAGE = "_ZN5aiter47fmoe_bf16_blockscaleFp8_g1u1_vs_pf2_silu_16x128E"
CK = "moe_ck2stages_gemm1_256x32x64x128_1x4_TypeCast_v1_Nswizzle0_Quant0_MulRoutedWeight0_silu_B16"


def layer(quant, token=16, act_type=SILU, **changes):
    return replace(MoeShape(token, 3072, 1536, 128, 4, act_type).with_quant(quant), **changes)


class TestDialect(DialectContract):
    backend = "aiter"


@pytest.mark.parametrize(
    ("name", "family", "stage", "block_m"),
    [
        (CK, Family.CK, 1, 32),
        (ONE_STAGE, Family.ASM_ONE_STAGE, None, 16),
        ("_ZN5aiter48fmoe_stage1_bf16_pertokenFp8_g1u1_64x128_2tg_pf3E", Family.ASM, 1, 64),
        ("flydsl_moe1_afp4_wfp4_bf16_t32x64x256_w3_kb4_fp4", Family.FLYDSL, 1, 32),
        ("flydsl_moe2_afp4_wfp4_bf16_t64x256x256_reduce_sbm128", Family.FLYDSL, 2, 128),
        ("flydsl_moe2_layout_afp4_wfp4_bf16_t32x128x128_atomic_sbm32", Family.FLYDSL_V2, 2, 32),
        ("flydsl_mxmoe_g1_a4w4_16x256x256_f16in_nt", Family.MXMOE, 1, 16),
        ("opus_moe2_afp8_wfp4_fp8_t64x256x256_sbm64_rbn3584", Family.OPUS, 2, 64),
        ("flydsl_mxmoe_g1_a8w4_64x128x256_hpf_situv2_xcd2", Family.MXMOE, 1, 64),
        (EMSORT, Family.ASM_ONE_STAGE, None, None),
        (POST_REDUCE, Family.ASM_ONE_STAGE, None, None),
        (WHOLE_LAYER, Family.WHOLE_LAYER, None, None),
        ("cktile_a8w4_bm32", Family.CKTILE, None, None),
    ],
)
def test_a_name_tells_its_family_stage_and_block(name, family, stage, block_m):
    parsed = names.parse(name)
    assert (parsed.family, parsed.stage, parsed.block_m) == (family, stage, block_m)


@pytest.mark.parametrize("name", ["", "Null", "moetune_gate_up", "flydsl_", "_ZN5aiter1" * 999])
def test_what_is_no_kernel_of_aiters_has_no_family(name):
    assert names.parse(name) is None


@pytest.mark.parametrize(
    ("shape", "arch", "changes"),
    [
        (layer("bf16", token=100), "gfx950", {"token": 128}),
        (layer("bf16", token=65536), "gfx950", {"token": 32768}),
        (layer("fp8_block"), "gfx942", {"q_dtype_a": FP8_FNUZ, "q_dtype_w": FP8_FNUZ}),
        (layer("fp8_block"), "gfx950", {}),
        (layer("mxfp4", model_dim=2880), "gfx950", {"model_dim": 3072, "hidden_pad": 192}),
        (layer("mxfp4", inter_dim=384), "gfx950", {}),
        (layer("mxfp4_a8"), "gfx950", {"gate_mode": "interleave"}),
        (layer("mxfp8"), "gfx950", {"gate_mode": "interleave"}),
        (layer("mxfp4_w", 128, SWIGLU), "gfx950", {}),
        (layer("mxfp4_w", 200, SWIGLU), "gfx950", {"token": 256}),
        (layer("mxfp4_w", 512, SWIGLU), "gfx950", {"q_dtype_a": FP4}),
        (layer("mxfp4_w", 512, SWIGLU, gate_mode="interleave"), "gfx950", {"q_dtype_a": FP8}),
        (layer("mxfp4_w", 512, SWIGLU, gate_mode="interleave"), "gfx942", {}),
        (layer("mxfp4", 16, SWIGLU), "gfx950", {}),
        (layer("mxfp4", gate_mode="interleave"), "gfx950", {"q_dtype_a": BF16}),
    ],
)
def test_a_shape_becomes_the_key_that_aiter_looks_up(shape, arch, changes):
    assert DIALECT.engine_shape(shape, arch) == replace(shape, **changes)


def test_the_bound_in_the_environment_moves_the_key(monkeypatch):
    monkeypatch.setenv(keys.FP4_BOUND, "0")
    assert DIALECT.engine_shape(layer("mxfp4_w", 16, SWIGLU), "gfx950").q_dtype_a == FP4


def test_an_activation_that_aiter_lacks_is_refused():
    assert "relu2" in DIALECT.refusal(layer("bf16", act_type=RELU2))


def test_an_ungated_layer_is_refused():
    assert "ungated" in DIALECT.refusal(layer("bf16", use_g1u1=0))


def test_gfx942_is_refused_the_mx_instructions_that_it_lacks():
    refused = {
        (quant, arch)
        for quant in DIALECT.quants
        for arch in ("gfx942", "gfx950")
        if DIALECT.arch_refusal(DIALECT.engine_shape(layer(quant), arch), arch)
    }
    assert refused == {("mxfp4", "gfx942"), ("mxfp4_a8", "gfx942"), ("mxfp8", "gfx942")}


@pytest.mark.parametrize(
    ("shapes", "settings", "conflicts"),
    [
        ([layer("mxfp4"), layer("fp8_block")], {}, 0),
        ([layer("mxfp4_w", 256, SWIGLU), layer("mxfp4", 256, SWIGLU)], {}, 0),
        ([layer("mxfp4", 16, SWIGLU)], {keys.FP4_BOUND: "0"}, 0),
        ([layer("mxfp4_a8", 1), layer("mxfp4_a8", 4096)], {keys.FP8_BOUND: "0"}, 0),
        ([layer("mxfp4_w", 16), layer("mxfp4_a8", 32)], {keys.FP8_BOUND: "17"}, 0),
        ([layer("mxfp4_w", 1024)], {keys.FP8_BOUND: "1025"}, 0),
        ([layer("mxfp4_w", 64), layer("mxfp4_a8", 8)], {}, 1),
        ([layer("mxfp4", act_type=SITUV2)], {"AITER_SITUV2_A4W4": "1"}, 0),
        (
            [layer(q, act_type=SITUV2) for q in ("mxfp4_a8", "mxfp4_w")],
            {"AITER_SITUV2_A8W4": "1"},
            1,
        ),
    ],
)
def test_the_variables_that_reach_a_set_of_keys(shapes, settings, conflicts):
    found, warnings = keys.needed_variables(shapes)
    assert (found, len(warnings)) == (settings, conflicts)


@pytest.mark.parametrize(
    "candidate",
    [
        Candidate(
            CK, "flydsl_moe2_x", 32, 2, True, (("dispatch_policy", 2), ("extra_tile", True))
        ),
        Candidate(ONE_STAGE, block_m=16),
        Candidate(ONE_STAGE, block_m=16, params=(("flat", 2), ("xbf16", 1))),
        Candidate(ONE_STAGE, CK, block_m=16, params=(("run_1stage", 0),)),
    ],
)
def test_a_candidate_survives_its_cells(candidate):
    row = parse_row(rows.dispatch_cells(layer("bf16"), candidate, "gfx950", 256), line=2)
    assert DIALECT.candidate_of(row) == candidate
    assert DIALECT.candidate_of(replace(row, cells={"_tag": names.FALLBACK_TAG})) is None


def test_the_engine_is_aiter_flydsl_and_their_variables():
    stack = "torch=2.10 aiter=0.2@ab flydsl=0.3 AITER_FLYDSL_FORCE=0"
    assert software.variables(stack) == {"AITER_FLYDSL_FORCE": "0"}
    assert software.engine(stack) == software.engine(stack.replace("2.10", "2.11"))
    for old, new in (("@ab", "@cd"), ("0.3", "0.4"), ("FORCE=0", "FORCE=1")):
        assert software.engine(stack) != software.engine(stack.replace(old, new))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([], "is not installed"),
        (["README.md"], "is not installed"),
        (["__init__.py"], "unrelated iterator library"),
    ],
)
def test_a_missing_or_wrong_aiter_is_named(tmp_path, monkeypatch, files, reason):
    for name in files:
        (tmp_path / "aiter").mkdir()
        (tmp_path / "aiter" / name).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(BackendUnavailable, match=reason):
        DIALECT.runner({})
