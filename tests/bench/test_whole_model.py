"""The whole-model benchmark's bookkeeping, with stand-ins for the engines in real processes."""

import csv
import os
import time
from pathlib import Path

import pytest

from tests.bench import vllm_process, whole_model


def start(folder, layers, distinct_layers):
    """The cache's folder names the entrant, and so decides its fate."""
    entrant = Path(os.environ["VLLM_CACHE_ROOT"]).name
    if entrant == "qwen3-30b-fp8-stock":
        raise MemoryError("no room")
    if entrant == "qwen3-30b-fp8-moetune":
        print("moetune: leaving MoE layers to vLLM's own kernels: a reason")
        return {"experts": "TritonExperts"}
    if entrant == "deepseek-v3-rank-stock":
        time.sleep(600)
    if entrant == "deepseek-v3-rank-moetune":
        os._exit(1)
    return {"experts": "MoetuneExperts" if "MOETUNE_VLLM" in os.environ else "TritonExperts"}


def score_twice():
    drift = 1e-9 if os.environ.get("MOETUNE_DETERMINISTIC") == "0" else 0
    return [{"prompt": [-1.0], "decode": [(7, -2.0 + change)]} for change in (0, drift)]


def time_prefill(seed):
    return 1


def time_round(seed):
    milliseconds = 4 if "MOETUNE_VLLM" in os.environ else 5
    stall = 100 if seed == 1 and "MOETUNE_VLLM" in os.environ else 0
    return dict.fromkeys([*whole_model.TIMES, "host_1"], milliseconds + stall)


def finish():
    return {"late_compiles": 0}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the benchmark, and gives its exit status and its rows."""
    for stand_in in (start, score_twice, time_prefill, time_round, finish):
        monkeypatch.setattr(vllm_process, stand_in.__name__, stand_in)

    def run(*options):
        status = whole_model.main([str(tmp_path), *options])
        with (tmp_path / "whole_models.csv").open() as file:
            return status, {(row["model"], row["entrant"]): row for row in csv.DictReader(file)}

    return run


def test_gains_ignore_a_stalled_round_and_repeats_are_exact(run, monkeypatch):
    monkeypatch.setenv("MOETUNE_DETERMINISTIC", "0")
    status, rows = run("--models", "gpt-oss-20b", "--any-order", __file__)
    ours, any_order = rows["gpt-oss-20b", "moetune"], rows["gpt-oss-20b", "any-order"]
    assert status == 0
    assert (ours["decode_gain"], ours["prefill_gain"], ours["rounds"]) == ("1.25", "1.25", "6")
    assert (ours["decode_repeats"], any_order["decode_repeats"]) == ("True", "False")


def test_entrants_that_fail_or_hang_cost_the_others_nothing(run):
    status, rows = run("--distinct-layers", "1", "--seconds", "40", "--timing-seconds", "30")
    assert status == 1
    assert rows["gpt-oss-20b", "moetune"]["decode_gain"] == "1.25"
    assert "no room" in rows["qwen3-30b-fp8", "stock"]["failure"]
    assert "a reason" in rows["qwen3-30b-fp8", "moetune"]["failure"]
    assert "out of time" in rows["deepseek-v3-rank", "stock"]["failure"]
    assert "died" in rows["deepseek-v3-rank", "moetune"]["failure"]
