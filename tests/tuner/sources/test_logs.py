"""AITER's, vLLM's and SGLang's lines, through whatever a server or a collector wraps them in."""

import json
import textwrap
import tracemalloc

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.backends.triton.logs import summary_line
from moetune.kernels.shapes import SWIGLU, MoeShape
from moetune.tuner.sources import ShapeOptions
from moetune.tuner.sources.logs import read_log
from tests.tuner.sources.samples import (
    DEEPSEEK,
    FP8_BLOCKS,
    aiter_hit,
    aiter_key,
    aiter_miss,
    read,
    read_content,
    refusal,
    sizes,
)

SHAPE = MoeShape(16, 7168, 512, 33, 9).with_quant("mxfp4")
NEW_KEY = {"device": "'gfx950', 256, ", "act": "<ActivationType.Silu: 0>"}
MISS = aiter_miss(**NEW_KEY)
FALLBACK = (
    f"[aiter] [fused_moe] no tuned FlyDSL config for {aiter_key(**NEW_KEY)}, "
    "using heuristic FlyDSL fallback (kn1='one', kn2='two')\n"
)
COLOURED = "\x1b[1;36m(Worker_TP1 pid=4)\x1b[0;0m " + MISS.replace("7168", "\x1b[1m7168\x1b[0m")
NOISE = "INFO 11-02 09:14:51 [loggers.py:127] Avg prompt throughput: 812.4 tokens/s\n"

LOGS = {
    "the March form": aiter_miss(),
    "the August form": MISS,
    "a form with no device": aiter_miss(device=""),
    "one stage": MISS.replace("2stage", "1stage xbf16"),
    "the FlyDSL fallback": FALLBACK,
    "a row that was found and overridden": aiter_hit() + FALLBACK,
    "a hit on another key": aiter_hit(32) + MISS + aiter_hit(64),
    "repeats": (MISS + NOISE) * 3 + FALLBACK,
    "a timestamp": "2026-08-22T09:14:51.123Z stderr F [2026-08-22 09:14:51 TP0] " + MISS,
    "a progress bar": "Capturing:  50%|█████     | 1/2\r" + MISS,
    "colours": COLOURED,
    "colours in syslog": COLOURED.replace("\x1b", "#033"),
    "stray bytes": b"\xff\xfe\x00\x80" + MISS.encode().replace(b"7168", b"71\x00\xc368"),
    "UTF-16": (NOISE + MISS).replace("\n", "\r\n").encode("utf-16"),
    "Docker's JSON": json.dumps({"log": COLOURED}).replace("<", "\\u003c").replace(">", "\\u003e"),
    "JSON in JSON": json.dumps({"message": json.dumps({"log": COLOURED})}),
    "a JSON array": json.dumps([{"text": NOISE}, {"text": MISS}], indent=2),
    "a CSV export": f'time,line\n1,"{MISS.strip()}"\n',
    "two ranks on one line": MISS.strip() + MISS,
    "wrapped by a terminal": "\n  ".join(textwrap.wrap(MISS, 45)),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_miss_is_found(name):
    assert read(LOGS[name]) == [SHAPE]


def test_a_key_that_found_its_row_after_a_restart_is_left_out():
    assert read(aiter_miss(32) + MISS + aiter_hit(32)) == [SHAPE]


def test_a_log_says_that_it_is_partial_and_tokens_widen_it():
    notices = []
    read(MISS, notices=notices)
    assert "only the token buckets hit so far" in notices[-1]
    assert [shape.token for shape in read(MISS, tokens=(1, 64))] == [1, 16, 64]
    widened = read(aiter_miss(16384), tokens="all")
    assert [shape.token for shape in widened] == [2**power for power in range(15)]


def test_options_give_the_workload_that_a_key_hides():
    (shape,) = read(MISS, ep=8, fuse_shared=True)
    assert (shape.key(), shape.global_experts) == (SHAPE.key(), 257)


def test_a_rank_may_hold_fewer_experts_than_a_token_chooses():
    notices = []
    (shape,) = read(aiter_miss(16, 4, 8), notices=notices)
    assert (shape.expert, shape.topk, shape.ep) == (4, 8, 2)
    assert "give --ep" in notices[0]
    assert read(aiter_miss(16, 4, 8), ep=64)[0].ep == 64


def test_a_damaged_line_is_counted_and_spoils_no_other():
    notices = []
    assert read(NOISE + aiter_miss(32)[:70] + "\n" + MISS, notices=notices) == [SHAPE]
    assert "skipped 1 MoE line; the first is line 2: the key is cut short" in notices[0]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (NOISE, "has no MoE line"),
        (json.dumps({"log": NOISE}) + "\n" + json.dumps({"log": NOISE}), "has no MoE line"),
        (aiter_hit(), "every MoE lookup in this log found a tuned config"),
        ("Using configuration from /c/E=8,N=64,device_name=X.json", "every MoE lookup"),
        (NOISE + aiter_miss(act="'ActivationType.Mish'"), "line 2: act_type: "),
        (aiter_miss(act="''"), "line 1: the key has a gap"),
    ],
)
def test_a_log_with_nothing_to_tune_says_why(log, cause):
    assert cause in refusal(log)


def test_a_line_is_found_wherever_a_chunk_ends():
    log = (NOISE * 60 + COLOURED + NOISE * 60).encode()
    start = len(NOISE) * 60
    for cut in range(start, start + len(COLOURED)):
        found = read_log([log[:cut], log[cut:]], "log")
        assert ([shape for _, shape in found.misses], found.damaged) == ([SHAPE], 0)


def test_memory_does_not_grow_with_the_log_even_without_newlines():
    chunk = NOISE.replace("\n", " ").encode() * 1000
    tracemalloc.start()
    try:
        log = read_log([*[chunk] * 200, MISS.encode()], "log")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(log.misses) == 1
    assert peak < 20 * len(chunk)


BLOCKS = ",dtype=fp8_w8a8,block_shape=[128,128]"
MODEL = {**DEEPSEEK, **FP8_BLOCKS}


def vllm_miss(expert=256, width=256, suffix=BLOCKS):
    name = f"E={expert},N={width},device_name=NVIDIA_H100_80GB_HBM3{suffix}.json"
    return f"WARNING Using default MoE config. Config file not found at /configs/{name}\n"


@pytest.mark.parametrize(
    ("log", "expected", "ep"),
    [
        (vllm_miss(), (7168, 256, 256, 8), 1),
        (vllm_miss(32, 2048), (7168, 2048, 32, 8), 8),
        (vllm_miss(257), (7168, 256, 257, 9), 1),
        (vllm_miss().replace("at /", "at ['/").replace("json", "json']"), (7168, 256, 256, 8), 1),
        (vllm_miss(suffix=BLOCKS.replace("128,", "128, ") + "_down"), (7168, 256, 256, 8), 1),
    ],
)
def test_a_model_completes_vllms_line(log, expected, ep):
    (shape,) = read(log, model=MODEL, tokens=(1,))
    assert (sizes(shape), shape.ep, shape.quant) == (expected, ep, "fp8_block")


@pytest.mark.parametrize(
    ("suffix", "quant"),
    [(",dtype=fp8_w8a8", "fp8_tensor"), (",dtype=fp8_w8a8,per_channel_quant=True", "fp8_token")],
)
def test_the_log_knows_a_quantisation_that_the_server_applied(suffix, quant):
    notices = []
    (shape,) = read(vllm_miss(suffix=suffix), model=DEEPSEEK, tokens=(1,), notices=notices)
    assert shape.quant == quant
    assert f"model: is in bf16, but the log has fp8_w8a8; tuning {quant}" in notices


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "not the hidden size or top-k; name the model beside the log"),
        ({"model": {**MODEL, "n_routed_experts": 160}}, "E=256,N=256 does not match the model"),
        ({"model": MODEL, "tp": 4}, "does not match the model at tp 4"),
        ({"model": MODEL, "fuse_shared": True}, "with a fused shared expert"),
        ({"model": MODEL, "quant": "bf16"}, "bf16 contradicts the log"),
    ],
)
def test_vllms_line_is_checked_against_the_model(arguments, cause):
    assert cause in refusal(vllm_miss(), **arguments)


def test_another_models_line_is_left_out_with_a_notice():
    notices = []
    shapes = read(vllm_miss(60, 1408) + vllm_miss(), model=MODEL, tokens=(1,), notices=notices)
    assert len(shapes) == 1
    assert "left out 1 of vLLM's lines: vLLM's E=60,N=1408" in notices[-1]


def test_the_dense_gemms_warning_is_no_moe_miss():
    dense = "Config file not found at /configs/N=7168,K=256,device_name=X.json"
    hit = "Using configuration from /configs/E=256,N=256,device_name=X.json"
    assert "nothing to tune" in refusal(json.dumps([dense, hit]), model=MODEL)


def sglang_miss(expert, width, suffix=BLOCKS):
    return vllm_miss(expert, width, suffix.replace("128,", "128, ")).replace(
        "gs/", "gs/triton_3_5_1/"
    )


@pytest.mark.parametrize(
    ("log", "options", "expected", "split"),
    [
        (vllm_miss(9, 2048), {"redundant_experts": 32}, (9, 2048, 8), "ep 32 with 32 redundant"),
        (vllm_miss(18, 2048), {}, (18, 2048, 8), "ep 16 with 32 redundant"),
        (vllm_miss(37, 2048), {}, (37, 2048, 9), "ep 8 with 32 redundant"),
        (vllm_miss(48, 2048), {"ep": 8}, (48, 2048, 8), "ep 8 with 128 redundant"),
        (vllm_miss(11, 2048), {}, (11, 2048, 8), "ep 24, "),
        (vllm_miss(85, 2048), {}, (85, 2048, 8), "ep 3, "),
        (sglang_miss(264, 256), {}, (264, 256, 8), "tp 8 and ep 1 with 8 redundant"),
        (sglang_miss(65, 1024), {}, (65, 1024, 9), "tp 8 and ep 4, "),
        (sglang_miss(256, 128, ",dtype=int4_w4a16"), {}, (256, 256, 8), "tp 8 and ep 1, "),
    ],
)
def test_a_split_is_worked_out(log, options, expected, split):
    notices = []
    (shape,) = read(log, model=MODEL, tokens=(1,), notices=notices, **options)
    assert (shape.expert, shape.inter_dim, shape.topk) == expected
    assert any(split in notice for notice in notices), notices


def test_a_split_that_vllm_never_makes_is_only_suggested():
    assert "--tp 8 --ep 2 would match" in refusal(vllm_miss(128, 512), model=MODEL)
    assert "does not match" in refusal(vllm_miss(48, 2048), model=MODEL)


@pytest.mark.parametrize("width", range(20, 140, 7))
def test_vllms_line_may_be_wrapped_anywhere_in_its_path(width):
    words, path = vllm_miss().split("/", 1)
    wrapped = "\n".join([words, *textwrap.wrap("/" + path, width)])
    assert read(wrapped, model=MODEL) == read(vllm_miss(), model=MODEL)


def test_a_line_that_the_backend_lacks_is_named_and_spoils_no_other():
    log = NOISE + vllm_miss(suffix=",dtype=fp8_w8a16") + vllm_miss()
    sources = read_content(print, text=log, model=MODEL)
    keys = sources.keys(ShapeOptions(tokens=(1,)), dialect("vllm"), "sm_90", print)
    assert [sizes(shape) for shape in keys.shapes] == [(7168, 256, 256, 8)]
    assert keys.left_out == (
        "left out text: line 2: E=256,N=256 is for fp8_w8a16, which no backend tunes",
    )


def test_a_model_that_fits_no_logged_key_is_tuned_beside_them():
    notices = []
    shapes = read(aiter_miss(16, 60, 4), model=MODEL, tokens=(16,), notices=notices)
    assert {shape.expert for shape in shapes} == {60, 256}
    assert "model: matches no logged key, so it is tuned beside them" in notices


@pytest.mark.parametrize(
    ("router", "engine"), [("moetune", "vllm"), ("vLLM", "vllm"), ("SGLang", "sglang")]
)
def test_the_plug_ins_line_implies_its_backend_and_engine(router, engine):
    layer = MoeShape(1, 2880, 1472, 32, 4, SWIGLU, swiglu_limit=5).with_quant("mxfp4_w")
    line = summary_line(layer, 24, 24, {"tuned": [1, 2]}, [f"routed by {router}"])
    sources = read_content(print, text=line)
    keys = sources.keys(ShapeOptions(), dialect(sources.logged_backend), "sm_90", print)
    assert (keys.shapes, keys.settings) == ([layer, layer.with_token(2)], {"engine": engine})
