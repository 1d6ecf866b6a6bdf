"""From a stream's events to times, and from times and scores to verdicts."""

import math
import random
from dataclasses import astuple
from itertools import chain, repeat
from unittest.mock import Mock

import pytest

from moetune.kernels.engines.common.server import Score
from moetune.tuner.bench import answers
from moetune.tuner.bench.client import Mark
from moetune.tuner.bench.gains import gain_of, verdict_on_speed
from moetune.tuner.bench.gpus import GIB, Memory
from moetune.tuner.bench.process import ServerFailed
from moetune.tuner.bench.results import BatchResult, Gain
from moetune.tuner.bench.timing import NEW_TOKENS, time_batch, times_of
from tests.tuner.bench.rig import Rig


def marks(first_s, step_s, every=16):
    return [Mark(first_s + step_s * n, 1 + n) for n in range(0, NEW_TOKENS, every)]


def ratios(draw, count, gain, noise):
    return [gain * math.exp(draw.gauss(0, noise)) for _ in range(count)]


def test_time_per_token_leaves_out_the_prefills_of_later_sequences():
    # The first sequence takes 20 ms a step until the last has begun, and then both take 2 ms.
    early = [
        Mark(0.1, 1),
        Mark(0.42, 17),
        Mark(0.74, 33),
        Mark(1.06, 49),
        *marks(0.964, 0.002)[4:],
    ]
    times = times_of([early] * 9 + [marks(1.06, 0.002)])
    assert times.tpot_ms == pytest.approx(2)
    assert times.ttft_ms == pytest.approx(0.9 * 100 + 0.1 * 1060)
    assert times.throughput == pytest.approx(10 * NEW_TOKENS / 1.22)
    assert times.ran_together


def test_events_for_every_token_may_come_in_bursts():
    bursts = [Mark(0.008 * math.ceil(mark.tokens / 4), mark.tokens) for mark in marks(0, 0, 1)]
    assert times_of([bursts]).tpot_ms == pytest.approx(2)


def test_a_batch_that_queued_or_was_not_streamed_is_noticed():
    queued = times_of([marks(0.1, 0.002), marks(1, 0.002)])
    assert not queued.ran_together
    assert queued.throughput == pytest.approx(2 * NEW_TOKENS / 1.16)
    server = Mock(stream=lambda *_: [[Mark(1, NEW_TOKENS)]], **{"process.failure": ServerFailed})
    with pytest.raises(ServerFailed, match="in one piece"):
        time_batch(server, [[1]])


def test_a_compile_in_the_prefill_and_a_stall_in_the_decode_change_no_figure():
    calm, slow = marks(0.05, 0.002, 8), marks(0.95, 0.002, 8)
    slow[4:] = [Mark(mark.seconds + 0.06, mark.tokens) for mark in slow[4:]]
    replies = chain([[slow]], repeat([calm[:1]]))
    stalled = time_batch(Mock(stream=lambda *_: next(replies)), [[1]])
    assert astuple(stalled) == pytest.approx(astuple(times_of([calm])))


def test_the_real_clock_never_shows_a_server_as_quicker_than_it_is(tmp_path, monkeypatch, capsys):
    rig, sleeps = Rig(tmp_path, monkeypatch, capsys), {"sleeps": True, "step_s": 0.005}
    ran = rig.bench("--batch", "1", "--rounds", "2", stock=sleeps, table=sleeps)
    (result,) = ran.bench.entrants[1].batches
    assert result.ttft_ms >= 5 * 5
    assert result.throughput <= NEW_TOKENS / ((4 + NEW_TOKENS) * 0.005)


@pytest.mark.parametrize("rounds", [3, 8, 24])
def test_intervals_hold_the_true_gain_99_times_in_100(rounds):
    draw = random.Random(rounds)
    found = [gain_of([ratios(draw, rounds, 1.2, 0.03)]) for _ in range(1500)]
    assert 0.98 <= sum(each.low < 1.2 < each.high for each in found) / len(found) <= 0.998


def test_one_stalled_round_decides_nothing():
    gain = gain_of([[*ratios(random.Random(0), 7, 1.2, 0.005), 0.1]])
    assert 1.18 < gain.low < gain.high < 1.22


def test_an_interval_holds_the_gain_of_each_start():
    gain = gain_of([[1.16] * 12, [1.0] * 12])
    assert (gain.low, gain.high) == pytest.approx((1, 1.16))


@pytest.mark.parametrize(
    ("decode", "first_token", "verdict"),
    [
        ((1.021, 1.3), (0.9, 0.981), "faster"),
        ((1.019, 1.3), (0.9, 1.1), "no different"),
        ((1.2, 1.3), (0.9, 0.979), "slower"),
    ],
)
def test_a_loss_anywhere_outweighs_a_gain(decode, first_token, verdict):
    tpot, ttft = (Gain(value=low, low=low, high=high) for low, high in (decode, first_token))
    times = {"batch": 1, "rounds": 8, "tpot_ms": 1, "ttft_ms": 1, "throughput": 1}
    assert verdict_on_speed([BatchResult(**times, tpot_gain=tpot, ttft_gain=ttft)]) == verdict


def comparison(draw, prefill, decode, **parts):
    """Gaps with a long tail, as a changed choice of experts gives. `parts` change one batch's."""

    def pairs(gap):
        gaps = (gap * draw.lognormvariate(-0.72, 1.2) for _ in range(256))
        return [(Score(1, -2, 1), Score(1, -2 - each, 1)) for each in gaps]

    return {
        (batch, phase): pairs(parts.get(f"{phase}_{batch}", gap))
        for batch in (1, 2, 4, 8, 16, 32)
        for phase, gap in (("prefill", prefill), ("decode", decode))
    }


def test_noise_passes_though_the_baselines_prefill_has_none():
    draw = random.Random(0)
    for _ in range(10):
        limit = answers.own_answers(comparison(draw, 0, 0.024)).limit
        assert answers.judge(comparison(draw, 0.036, 0.036), limit).differ_in == []


def test_large_batches_that_decode_as_they_prefill_do_not_lower_the_limit():
    """The gaps are those of Granite 3.1 1B under vLLM, where a sound kernel's is 0.043."""
    draw = random.Random(0)
    own = comparison(draw, 0, 0.029, decode_16=0.015, decode_32=0.007)
    alike = comparison(draw, 0, 0.007)
    own |= {(64 * batch, phase): pairs for (batch, phase), pairs in alike.items()}
    limit = answers.own_answers(own).limit
    assert answers.judge(comparison(draw, 0.043, 0.043), limit).differ_in == []
    faulty = comparison(draw, 0.043, 0.043, decode_8=0.15)
    assert answers.judge(faulty, limit).differ_in == ["decode at batch 8"]


def test_a_wrong_row_of_the_baseline_does_not_raise_the_limit():
    own = answers.own_answers(comparison(random.Random(0), 0.01, 0.02, decode_8=3))
    assert own.limit == pytest.approx(0.04, rel=0.15)


def test_a_small_error_everywhere_differs_and_an_exact_baseline_allows_the_least_limit():
    draw = random.Random(0)
    limit = answers.own_answers(comparison(draw, 0, 0)).limit
    assert limit == 0.015
    assert answers.judge(comparison(draw, 0.013, 0.013), limit).differ_in == []
    assert answers.judge(comparison(draw, 0.017, 0.017), limit).differ_in


@pytest.mark.parametrize(("weights_gib", "servers"), [(0, 3), (13, 3), (29, 2), (57, 1), (90, 1)])
def test_how_many_servers_share_an_80_gb_card(weights_gib, servers):
    memory = Memory(79 * GIB, weights_gib * GIB, cache_tokens=36_000)
    assert memory.servers_that_fit(3) == servers
    if servers > 1:
        assert 3 * GIB < memory.cache_bytes(servers) < (79 / servers - weights_gib - 5) * GIB
