import sys
from dataclasses import replace

import pytest

from moetune.kernels.backends.aiter import callers
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import SWIGLU, MoeShape, padded

QWEN = MoeShape(16, 4096, 256, 513, 11).with_quant("mxfp4")


def test_a_policy_that_the_sorter_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_AITER_MOE_DISPATCH_POLICY", "3")
    assert (callers.sorting_policy("sglang"), callers.sorting_policy(None)) == (2, 0)
    with pytest.raises(InputError, match="VLLM_ROCM_AITER_MOE_DISPATCH_POLICY"):
        callers.sorting_policy("vllm")


def test_gpt_oss_has_biases_whether_its_key_comes_from_a_model_or_a_log():
    gpt_oss = MoeShape(16, 2880, 2880, 128, 4, SWIGLU).with_quant("mxfp4_w")
    from_model = padded(gpt_oss, hidden=256)
    assert callers.has_biases(from_model)
    assert callers.has_biases(replace(from_model, hidden_pad=0))
    assert not callers.has_biases(replace(gpt_oss, model_dim=6144))  # MiniMax M3


def test_sglangs_own_kernels_are_warned_of_only_where_it_runs_them():
    _, small_m = callers.untimed_paths("sglang", QWEN, "gfx950")
    assert "up to 40 tokens" in small_m
    assert len([*callers.untimed_paths("sglang", replace(QWEN, ep=2), "gfx950")]) == 1
    assert not [*callers.untimed_paths("sglang", QWEN, "gfx942")]
    assert not [*callers.untimed_paths("vllm", QWEN, "gfx950")]


def test_sglangs_own_rows_are_found_without_importing_it(tmp_path, monkeypatch):
    folder = tmp_path / "sglang/srt/utils/aiter_tuned_configs/fmoe"
    folder.mkdir(parents=True)
    (folder / "model.csv").touch()
    (tmp_path / "sglang/__init__.py").write_text("raise AssertionError")
    monkeypatch.delitem(sys.modules, "sglang", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert callers.own_tables("sglang") == [folder / "model.csv"]
    assert callers.own_tables("vllm") == []
