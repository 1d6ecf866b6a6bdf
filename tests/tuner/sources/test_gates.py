"""Which sweeps tune a model's gate too."""

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, GATE, RouterShape
from moetune.tuner.sources import ShapeOptions
from tests.tuner.sources.samples import case, read_content


def keys(backend="triton", model=None, text=None, **options):
    sources = read_content(print, model=model and case(model), text=text)
    return sources.keys(ShapeOptions(**options), dialect(backend), "sm_90", print)


@pytest.mark.parametrize("split", [{}, {"tp": 4}, {"tp": 4, "ep": 4}], ids=str)
def test_a_models_gate_scores_the_experts_of_all_ranks_at_decodes_token_counts(split):
    found = keys(model="qwen3-235b-fp8", engine="vllm", tokens=(1, 3, 32, 33), **split)
    assert found.gates == [RouterShape(token, 4096, 128, 8, BF16, GATE) for token in (1, 4, 32)]


@pytest.mark.parametrize(
    "sweep",
    [
        {"model": "qwen3-235b-fp8"},
        {"model": "qwen3-235b-fp8", "engine": "sglang"},
        {"model": "qwen3-235b-fp8", "backend": "vllm"},
        {"model": "qwen3-235b-fp8", "backend": "cpu", "engine": "vllm"},
        {"model": "gemma4-26b", "engine": "vllm"},
        {"text": "token,model_dim,inter_dim,expert,topk\n1,256,128,8,2\n", "engine": "vllm"},
    ],
    ids=str,
)
def test_no_gate_is_tuned_that_no_plugin_would_run(sweep):
    found = keys(**sweep)
    assert found.shapes
    assert not found.gates


def test_a_list_may_name_a_gate_for_the_backend_that_has_them():
    text = "token,model_dim,expert,topk,dtype,grounded\n4,256,8,2,{},2\n"
    assert keys(text=text.format("bf16")).shapes == [RouterShape(4, 256, 8, 2, BF16, GATE)]
    with pytest.raises(InputError, match="the cpu backend tunes no engine's gate"):
        keys("cpu", text=text.format("bf16"))
    with pytest.raises(InputError, match=r"'torch\.float32' is not one of"):
        keys(text=text.format("fp32"))
