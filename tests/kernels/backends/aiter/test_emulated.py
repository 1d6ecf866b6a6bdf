"""AITER's real kernels, through our runner and our weight preparation, on the emulator."""

from dataclasses import replace

import pytest

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BuildFailed
from moetune.kernels.shapes import SITUV2, SWIGLU
from tests.kernels.backends.aiter.cpu_runner import small
from tests.kernels.backends.aiter.emulated import checked, precompiled
from tests.kernels.backends.aiter.machine import needs_flydsl
from tests.support.emulator import needs_emulator, new_child

pytestmark = [needs_emulator, needs_flydsl]


def layer(quant, **changes):
    return small(quant, **{"token": 4, "expert": 3, **changes})


def flydsl(dtypes, first, second, block_m=32, layout=""):
    names = f"flydsl_moe1_{dtypes}_bf16_{first}", f"flydsl_moe2_{layout}{dtypes}_bf16_{second}"
    return Candidate(*names, block_m)


def mxmoe(first, second, block_m):
    return Candidate(f"flydsl_mxmoe_g1_a4w4_{block_m}x256x256{first}", second, block_m)


A4W4, DOWN = "afp4_wfp4", "t32x128x256_atomic"
CASES = {
    "a4w4": (layer("mxfp4"), flydsl(A4W4, "t32x128x256_w2", DOWN)),
    "split-K": (layer("mxfp4", model_dim=2048), flydsl(A4W4, "t32x64x256_w3_kb4_fp4", DOWN)),
    "split-K, one token": (
        layer("mxfp4", model_dim=2048, token=1),
        flydsl(A4W4, "t32x64x256_w3_kb4_fp4", DOWN),
    ),
    "swiglu, reduce": (
        layer("mxfp4", act_type=SWIGLU),
        flydsl(A4W4, "t32x64x256_kw2_fp4", "t32x128x128_reduce"),
    ),
    "v2, expert parallel": (
        layer("mxfp4", ep=2),
        flydsl(A4W4, "t32x128x256_fp4", "t32x128x128_atomic_sbm32", layout="layout_"),
    ),
    "v2, a8w4": (
        layer("mxfp4_a8"),
        flydsl("afp8_wfp4", "t32x128x256_gui_fp8", "t32x128x128_atomic_sbm32", layout="layout_"),
    ),
    "v2, mxfp8": (
        layer("mxfp8"),
        flydsl("afp8_wfp8", "t32x64x256_gui_fp8", "t32x256x128_atomic_sbm32", layout="layout_"),
    ),
    "mxmoe": (
        layer("mxfp4", model_dim=1024),
        mxmoe("_nt", "flydsl_mxmoe_g2_a4w4_32x256x256_atomic", 32),
    ),
    "mxmoe, inline quantiser": (
        layer("mxfp4", model_dim=1024),
        mxmoe("_f16in_nt", "flydsl_mxmoe_g2_a4w4_16x256x256_atomic", 16),
    ),
    "a8w4": (layer("mxfp4_a8"), flydsl("afp8_wfp4", "t32x128x256_gui", DOWN)),
    "a16w4 situ": (layer("mxfp4_w", act_type=SITUV2), flydsl("abf16_wfp4", "t32x64x256", DOWN)),
    "mxfp8": (layer("mxfp8"), flydsl("afp8_wfp8", "t32x64x256_gui_fp8", DOWN)),
    "int4": (layer("int4_w"), flydsl("abf16_wint4", "t16x64x128", "t16x128x128_atomic", 16)),
    "clamped": (layer("mxfp4", swiglu_limit=10.0), flydsl(A4W4, "t32x128x256_w2", DOWN)),
    "clamped, a8w4": (
        layer("mxfp4_a8", swiglu_limit=10.0),
        flydsl("afp8_wfp4", "t32x128x256_gui_fp8", DOWN),
    ),
    "padded, reduce": (
        layer("mxfp4", hidden_pad=128),
        flydsl(A4W4, "t32x128x256_w2", "t32x128x256_reduce"),
    ),
    "padded, reduce, with biases": (
        layer("mxfp4_a8", act_type=SWIGLU, hidden_pad=192, intermediate_pad=64),
        flydsl("afp8_wfp4", "t32x128x256_gui", "t32x128x256_reduce"),
    ),
    "asm": (
        layer("mxfp4", model_dim=1024),
        Candidate("_ZN5aiter47fmoe_bf16_pertokenMXfp4_g1u1_vs_silu_2tg_32x256E", block_m=32),
    ),
}


@pytest.fixture(scope="module")
def child():
    with new_child() as pool:
        yield lambda *arguments: pool.submit(checked, *arguments).result()


@pytest.mark.parametrize("case", CASES)
def test_a_real_kernel_passes_our_check_and_agrees_with_its_twin(child, case):
    result = child(*CASES[case])
    assert result.fault is None
    assert any("MFMA" in name for name in result.executed)
    assert result.distance < 0.01


@pytest.mark.parametrize("case", ["a4w4", "split-K", "mxfp8", "int4"])
def test_a_real_kernel_fails_our_check_on_weights_left_unshuffled(child, case):
    result = child(*CASES[case], False)
    assert "the relative error is" in result.fault
    assert any("MFMA" in name for name in result.executed)


@pytest.mark.parametrize("case", ["mxmoe", "asm"])
def test_a_real_kernel_that_ignores_the_clamp_is_wrong(child, case):
    shape, candidate = CASES[case]
    result = child(replace(shape, swiglu_limit=10.0), candidate)
    assert "reach the activation's clamp" in result.fault


def test_a_padded_reduce_kernel_does_leave_its_padding_unwritten(child):
    assert child(*CASES["padded, reduce"]).skips_padding


def test_the_worker_finds_what_the_compile_pool_has_built(tmp_path, monkeypatch):
    names = ("split-K", "v2, expert parallel", "mxmoe", "int4", "padded, reduce, with biases")
    cases = [CASES[name] for name in names]
    monkeypatch.setenv("FLYDSL_TEST_CACHE", str(tmp_path))
    with new_child() as compiler:
        built = [
            compiler.submit(precompiled, *case, stage).result()
            for case in cases
            for stage in (2, 1)
        ]
    assert built == [1, 2, 1, 1, 1, 1, 1, 1, 2, 1]  # Split-K and reduce each merge, too.
    monkeypatch.setenv("FLYDSL_RUNTIME_RUN_ONLY", "1")  # FlyDSL then raises at a cache miss.
    with new_child() as worker:
        assert [worker.submit(checked, *case).result().fault for case in cases] == [None] * 5


def test_a_missing_linker_is_a_failed_build_that_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_TEST_CACHE", str(tmp_path))
    with new_child() as compiler, pytest.raises(BuildFailed, match="lld"):
        compiler.submit(precompiled, *CASES["a4w4"], 2, ROCM_PATH=str(tmp_path)).result()
