"""Whole benches against stand-in servers: what the command concludes, and from what."""

import json

import pytest

from moetune.tuner.bench.results import Verdict
from tests.tuner.bench.rig import CONFIG, CONFIG_FILE, serving_line

FAST = {"step_s": 0.004 / 1.25}
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@ENGINES
def test_a_faster_plugin_is_timed_in_turns_on_the_same_requests(servers, engine):
    ran = servers.bench(engine=engine, table=FAST)
    stock, ours = ran.bench.entrants
    assert (ran.status, json.loads(ran.out)["verdict"]) == (0, "faster")
    assert json.loads(ran.out)["gain"] == pytest.approx({"1": 1.25, "8": 1.25}, rel=0.005)
    assert stock.batches[1].tpot_ms == pytest.approx(4 * (1 + 8 / 32), rel=0.005)
    assert ours.batches[1].ttft_gain.low < 1.25 < ours.batches[1].throughput_gain.high
    assert ours.answers.gap == pytest.approx(stock.answers.gap, rel=0.2)
    assert (ours.answers.agreement, ours.repeatable, ran.bench.side_by_side) == (1, True, True)

    timed = servers.journal("timed")[4:]  # After each server's warm-up at each batch.
    assert [each["timed"] for each in timed[::4]] == ["stock", "table", "stock", "table"]
    assert [each["prompts"] for each in timed[::2]] == [each["prompts"] for each in timed[1::2]]
    assert not list(servers.folder.glob("moetune-*"))


def test_one_late_first_token_in_each_round_decides_nothing(servers):
    stock, ours = servers.bench(table={"delay_s": 0.02}).bench.entrants
    assert ours.batches[0].ttft_ms == pytest.approx(stock.batches[0].ttft_ms, rel=0.005)
    assert ours.batches[0].throughput == pytest.approx(stock.batches[0].throughput, rel=0.005)


def test_vllms_servers_share_their_kernels_but_not_their_graphs(servers, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.delenv("DG_JIT_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", "/scratch")
    monkeypatch.setenv("VLLM_CACHE_ROOT", "/scratch/vllm")
    servers.bench()
    one, other = (each["variables"] for each in servers.journal("started"))
    assert one["TRITON_CACHE_DIR"] == other["TRITON_CACHE_DIR"] == "/scratch/.triton/cache"
    assert one["DG_JIT_CACHE_DIR"] == other["DG_JIT_CACHE_DIR"] == "/scratch/vllm/deep_gemm"
    assert one.get("VLLM_CACHE_ROOT") != other.get("VLLM_CACHE_ROOT")


def test_stock_against_stock_is_no_different_and_stops_once_it_is_precise(servers, monkeypatch):
    monkeypatch.setenv("MOETUNE_VLLM", "strict")
    servers.script()
    ran = servers.command("bench", "toy", "stock", "--engine", "vllm", "--batch", "1,8")
    assert ran.status == 0
    assert ran.out.startswith("## Server benchmark: no different")
    assert "`stock (2)`" in ran.out
    assert "MOETUNE_VLLM is ignored" in ran.err
    assert [each["started"] for each in servers.journal("started")] == ["stock", "stock"]
    assert len(servers.journal("timed")) == 2 * 2 * (1 + 8)


@pytest.mark.parametrize(("timing_s", "rounds"), [(0, 8), (600, 12)])
def test_noisy_rounds_end_with_their_time_or_their_count(servers, monkeypatch, timing_s, rounds):
    monkeypatch.setattr("moetune.tuner.bench.gains.MARGIN", 0)
    monkeypatch.setattr("moetune.tuner.bench.contest.MOST_ROUNDS", 12)
    monkeypatch.setattr("moetune.tuner.bench.contest.TIMING_S", timing_s)
    servers.script()
    ran = servers.command("bench", "toy", "--engine", "vllm", "--batch", "8", "--json")
    assert ran.bench.entrants[1].batches[0].rounds == rounds


@pytest.mark.parametrize(
    ("engine", "fault", "where"),
    [
        ("vllm", ["decode", 4, 0.1], "decode at batch 4"),
        ("sglang", ["prefill", 32, 0.1], "prefill at batch 32"),
        ("vllm", ["decode", 2, "nan"], "NaN at batch 2"),
        ("sglang", ["decode", 2, "nan"], "NaN at batch 2"),
    ],
)
def test_one_wrong_row_is_found_even_at_a_batch_that_is_not_timed(servers, engine, fault, where):
    ran = servers.bench(engine=engine, table={**FAST, "fault": fault, "repeats": False})
    ours = ran.bench.entrants[1]
    assert (ran.status, ran.bench.verdict) == (1, Verdict.ANSWERS_DIFFER)
    assert (ours.answers.differ_in, ours.repeatable) == ([where], False)


@ENGINES
def test_a_slow_config_folder_is_slower(servers, engine):
    folder = servers.folder / "tuned" / ("configs/triton_3_8_0" if engine == "sglang" else "")
    folder.mkdir(parents=True)
    (folder / CONFIG_FILE).write_text(CONFIG)
    ran = servers.bench("tuned", engine=engine, table={"step_s": 0.0044})
    assert (ran.status, ran.bench.verdict) == (1, Verdict.SLOWER)
    assert ran.bench.entrants[1].evidence == [f"The server read {CONFIG_FILE}"]
    assert "The servers' logs are in" in ran.err


@ENGINES
def test_a_table_for_another_shape_is_not_used_and_gives_no_gain(servers, engine):
    other = servers.folder / CONFIG_FILE.replace("E=8", "E=9")
    other.write_text(CONFIG)
    ran = servers.bench(other, engine=engine, table=FAST)
    ours = ran.bench.entrants[1]
    assert (ran.status, ran.bench.verdict, ran.bench.gain) == (1, Verdict.NOT_USED, {})
    assert (ours.evidence, ours.batches) == ([f"The table has no {CONFIG_FILE}"], [])


def test_each_other_backend_gets_a_verdict_and_one_that_fails_costs_nothing(servers):
    backends = {"quick": FAST, "wrong": {"noise": 0.2}, "absent": {"start": "crash"}}
    against = [word for name in backends for word in ("--against", f"--moe-backend {name}")]
    ran = servers.bench(*against, table={"log": "moetune: serving none of the 4"}, **backends)
    _, ours, quick, wrong, absent = ran.bench.entrants
    assert (ran.bench.verdict, ours.evidence) == ("not used", ["moetune: serving none of the 4"])
    assert (quick.name, quick.verdict) == ("--moe-backend quick", Verdict.FASTER)
    assert (wrong.verdict, absent.verdict) == (Verdict.ANSWERS_DIFFER, None)
    assert "exited with status 1 as it started" in absent.failure


def test_servers_that_do_not_fit_together_take_turns_there_and_back(servers):
    ran = servers.bench(room=1, table=FAST)
    starts = servers.journal("started")[-3:]
    assert [each["started"] for each in starts] == ["stock", "table", "stock"]
    assert not any("--kv-cache-memory-bytes" in each["arguments"] for each in starts)
    assert (ran.bench.verdict, ran.bench.side_by_side) == (Verdict.FASTER, False)
    assert ran.bench.gain[8] == pytest.approx(1.25, rel=0.005)


def test_a_baseline_that_was_slow_only_at_its_first_start_is_no_gain(servers, monkeypatch):
    monkeypatch.setattr("moetune.tuner.bench.gpus.Memory.servers_that_fit", lambda *_: 1)
    ran = servers.bench("--rounds", "16", "--batch", "1", stock={"first_start_slowness": 1.2})
    gain = ran.bench.entrants[1].batches[0].tpot_gain
    assert (ran.bench.verdict, gain.value > 1.05) == (Verdict.NO_DIFFERENT, True)
    assert "At batch 1 the interval is wider than 2%" in ran.bench.notes[0]


def test_where_two_fit_the_baseline_stays_up_for_each_of_the_others(servers):
    ran = servers.bench("--against", "--moe-backend quick", room=2, quick=FAST)
    starts = [each["started"] for each in servers.journal("started")]
    assert (sorted(starts[-3:-1]), starts[-1]) == (["stock", "table"], "quick")
    assert [each.verdict for each in ran.bench.entrants] == [None, "no different", "faster"]
    assert ran.bench.side_by_side


def test_the_users_arguments_reach_each_server_as_they_are_and_no_secret_is_kept(servers):
    own = ["--api-key", "hush", "--host", "0.0.0.0", "--chat-template", "$(touch x); `y`"]
    ran = servers.bench("--", *own, engine="sglang")
    assert ran.status == 0
    for start in servers.journal("started"):
        assert " ".join(own) in " ".join(start["arguments"])
        assert "--disable-radix-cache" in start["arguments"]
    assert ran.bench.server_args == [own[0], "***", *own[2:]]
    assert "hush" not in ran.out + ran.err
    assert not (servers.folder / "x").exists()


def test_a_folder_with_no_tokenizer_is_served_token_ids(servers):
    (servers.folder / "toy").mkdir()
    ran = servers.bench()
    assert ran.status == 0
    assert "no tokenizer" in ran.bench.notes[0]


def test_the_deployed_table_takes_stocks_place(servers):
    (servers.folder / CONFIG_FILE).write_text(CONFIG)
    ran = servers.bench("--baseline", CONFIG_FILE, table={"log": serving_line()})
    variables = [set(each["variables"]) for each in servers.journal("started")]
    assert [each.name for each in ran.bench.entrants] == [CONFIG_FILE, "moetune"]
    assert sorted("MOETUNE_VLLM" in each for each in variables) == [False, True]
    assert all(
        ("MOETUNE_VLLM" in each) != ("VLLM_TUNED_CONFIG_FOLDER" in each) for each in variables
    )
