"""What AITER's lines leave out: taken from the rest of the log, or else named."""

import json

import pytest

from moetune.kernels.backends import dialect
from moetune.tuner.sources import ShapeOptions, shapes_csv
from tests.tuner.sources.samples import DEEPSEEK, aiter_miss, read, read_content, refusal

MISS = aiter_miss(16, 32, 8)
VLLM, SGLANG = "(Worker_TP{0}_EP{0} pid=7) ", "[2026-12-01 09:14:51 DP{0} TP{0} EP{0}] "


def lines(prefix, *ranks):
    return "".join(prefix.format(rank) + MISS for rank in ranks)


@pytest.mark.parametrize(
    ("log", "ep", "words"),
    [
        (lines(VLLM, *range(8)), 8, "up to EP7, so ep 8 is assumed"),
        (lines(SGLANG, *range(6)), 6, "ep 6 is assumed"),
        (lines(VLLM, 4), 8, "give --ep"),
        (lines(SGLANG, 0), 2, "give --ep"),
        ("[EP Rank 0/16] Expert parallelism is enabled.\n" + lines(VLLM, 0), 16, "over 16 ranks"),
        ("server_args=ServerArgs(tp_size=8, ep_size=4)\n" + lines(SGLANG, 0), 4, "over 4 ranks"),
        (json.dumps({"log": 'server_args={"ep_size": 4}'}) + "\n" + MISS, 4, "over 4 ranks"),
        # An all-to-all backend raises the size after the arguments are logged.
        ("server_args={'ep_size': 1}\n" + lines(SGLANG, 0, 1, 2, 3), 4, "ep 4 is assumed"),
        ("server_args={'ep_size': 1, 'moe_ep_size': 8}\n" + MISS, 1, ""),
        (lines("(Worker_TP{} pid=7) ", 0, 1), 1, ""),
        (lines("[2026-12-01 09:14:51 TP{}] ", 3), 1, ""),
    ],
)
def test_ep_is_taken_from_the_servers_other_lines(log, ep, words):
    notices = []
    found = read_content(print, text=log).keys(
        ShapeOptions(), dialect("aiter"), "gfx950", notices.append
    )
    assert [(shape.expert, shape.topk, shape.ep) for shape in found.shapes] == [(32, 8, ep)]
    assert words in "\n".join(notices)
    assert "may_be_masked" not in found.settings


@pytest.mark.parametrize(
    ("log", "options", "doubts"),
    [
        (MISS, {}, {"may_be_masked": "give --ep", "may_be_clamped": "--swiglu-limit"}),
        (MISS, {"ep": 1}, {"may_be_clamped": "--swiglu-limit"}),
        (MISS, {"swiglu_limit": 0}, {"may_be_masked": "give --ep"}),
        (MISS, {"ep": 1, "swiglu_limit": 7}, {}),
        (MISS.replace("Silu", "Swiglu"), {"ep": 8}, {}),
    ],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_what_a_bare_log_cannot_show_is_named_and_limits_the_search(
    log, options, doubts, is_listed
):
    notices, given = [], ShapeOptions(engine="none", **options)
    sources = read_content(print, text=log)
    if is_listed:
        listed = shapes_csv(sources.shapes(given, None, print), sources.unknown(given))
        sources, given = read_content(notices.append, text=listed), ShapeOptions(engine="none")
    found = sources.keys(given, dialect("aiter"), "gfx950", notices.append)
    assert "ignored" not in "".join(notices)
    assert found.settings == dict.fromkeys(doubts, True)
    warnings = [notice for notice in notices if "does not show" in notice]
    assert all(words in line for words, line in zip(doubts.values(), warnings, strict=True))


def test_ep_below_a_logged_rank_is_refused():
    assert "ep: 4 contradicts the log, which has EP4" in refusal(lines(VLLM, 4), ep=4)
    assert read(lines(VLLM, 4), ep=16)[0].ep == 16


@pytest.mark.parametrize(
    ("prefix", "ep"), [(SGLANG.format(1), 2), ("[2026-12-01 09:14:51 TP1] ", 1)]
)
def test_the_ranks_choose_between_splits_that_both_fit_the_model(prefix, ep):
    # 32 experts are these 32, or half of them and of as many redundant ones.
    model = DEEPSEEK | {"n_routed_experts": 32}
    (shape,) = read(prefix + MISS, model=model, tp=8 if ep > 1 else None, tokens=(16,))
    assert shape.ep == ep


BF16_KEY = (
    "('gfx950', 256, 16, 7168, 256, 256, 8, <ActivationType.Silu: 0>, 'torch.bfloat16', "
    "'torch.bfloat16', 'torch.bfloat16', 'QuantType.No', True, False)"
)
CLAMPED_MISS = f"[fused_moe] no FlyDSL a16w16 config for {BF16_KEY}, using untuned fallback\n"
LISTED = "token,model_dim,inter_dim,expert,topk,swiglu_limit,unknown\n16,512,256,4,2,{},{}\n"


@pytest.mark.parametrize(
    ("given", "limit", "is_assumed"),
    [
        ({}, 10, True),
        ({"model": DEEPSEEK}, 10, True),
        ({"model": DEEPSEEK | {"swiglu_limit": 5}}, 5, False),
        ({"swiglu_limit": 7}, 7, False),
    ],
)
def test_a_line_that_only_a_clamped_layer_causes_is_never_tuned_plain(given, limit, is_assumed):
    notices = []
    shapes = read(CLAMPED_MISS, notices=notices, tokens=(1,), **given)
    assert [(shape.token, shape.swiglu_limit) for shape in shapes] == [(1, limit), (16, limit)]
    assert ("10 is assumed; give --swiglu-limit" in "".join(notices)) == is_assumed


@pytest.mark.parametrize("source", [{"text": MISS}, {"text": LISTED.format(0, "")}, {}])
def test_the_option_gives_the_limit_that_a_source_lacks(source):
    shapes = read(**source or {"model": DEEPSEEK}, swiglu_limit=7)
    assert {shape.swiglu_limit for shape in shapes} == {7}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"text": CLAMPED_MISS, "swiglu_limit": 0}, "0 contradicts the log"),
        ({"model": DEEPSEEK | {"swiglu_limit": 10}, "swiglu_limit": 0}, "whose limit is 10"),
        ({"text": LISTED.format(10, ""), "swiglu_limit": 7}, "whose limit is 10"),
        ({"text": MISS, "swiglu_limit": -1}, "swiglu_limit: must be a finite number"),
        ({"text": LISTED.format(0, "tp")}, "line 2: unknown: 'tp' is not some of ep"),
    ],
)
def test_a_limit_or_an_unknown_fact_that_cannot_be_is_refused(given, words):
    assert words in refusal(**given)
