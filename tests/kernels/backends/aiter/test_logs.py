"""The lines that AITER 0000b47b logs for clamped layers, and those that show a row in use."""

from dataclasses import replace

import pytest

from moetune.kernels.backends.aiter.logs import AiterLines, served_rows
from moetune.kernels.backends.logs import Log
from moetune.kernels.shapes import MoeShape

SHAPE = MoeShape(16, 4096, 256, 288, 8).with_quant("fp8_token")
KEY = (
    "('gfx950', 256, 16, 4096, 256, 288, 8, <ActivationType.Silu: 0>, 'torch.bfloat16', "
    "'torch.float8_e4m3fn', 'torch.float8_e4m3fn', 'QuantType.per_Token', True, False)"
)
NO_ROW = f"no row for {KEY} with swiglu_limit=10; using default config"
DISCARDED = f"discarding tuned config 'a' for {KEY}: it cannot apply swiglu_limit=10.0; using"
DEFAULT = f"using 2stage default for {KEY} "
HIT = f"using 2stage (kernelName1='a', kernelName2='b') for {KEY} "
WHOLE_LAYER = f"using 'impl__flydsl_gfx942__16_16_16_False' for {KEY}"
FALLBACK = f"no FlyDSL a16w16 config for {KEY}, using untuned fallback (kn1=a, kn2=b)"


def text_of(lines):
    return "".join(f"[aiter] [fused_moe] {line}\n" for line in lines).encode()


def read(*lines):
    log = Log("server.log")
    for text in (text_of([line]) for line in lines):  # Each line is a window of its own.
        AiterLines().read(log, text, len(text), 0)
    return log


@pytest.mark.parametrize(
    "lines",
    [
        (NO_ROW, DEFAULT),
        (NO_ROW, NO_ROW, DEFAULT, DEFAULT),
        (NO_ROW, HIT),
        (NO_ROW, WHOLE_LAYER),
        (DISCARDED,),
    ],
)
def test_a_clamped_miss_keeps_its_limit_and_has_no_plain_twin(lines):
    assert [shape for _, shape in read(*lines).misses] == [replace(SHAPE, swiglu_limit=10.0)]


@pytest.mark.parametrize("cut", ["", " with swiglu_limit=", " with swiglu_limit=-1"])
def test_a_clamped_miss_without_its_limit_is_damage_and_no_plain_layer(cut):
    log = read(f"no row for {KEY}{cut}")
    assert (log.misses, log.damaged) == ({}, 1)


def test_the_fallback_of_clamped_bf16_is_a_miss():
    assert [shape for _, shape in read(FALLBACK).misses] == [SHAPE]


@pytest.mark.parametrize(
    ("lines", "kernels"),
    [
        ((DEFAULT, HIT), ("a", "b")),
        ((f"using 1stage (kernelName1='a', kernelName2=nan) for {KEY} ",), ("a", "")),
        ((f"using 1stage xbf16 (kernelName1='a', kernelName2='Null') for {KEY} ",), ("a", "")),
        ((WHOLE_LAYER,), ("impl__flydsl_gfx942__16_16_16_False", "")),
        ((HIT, f"no tuned FlyDSL config for {KEY}, using heuristic FlyDSL fallback"), None),
        ((HIT, DEFAULT), None),
    ],
)
def test_a_row_is_served_only_if_aiter_goes_on_to_run_it(lines, kernels):
    assert served_rows(text_of(lines)).get(SHAPE) == kernels
