"""Holds the backend to the installed vLLM: on its GPU, or else under Triton's interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.export import entries
from moetune.kernels.backends.json_configs.roofline import fastest
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.kernels.shapes import (
    GELU,
    GELU_TANH,
    PER_1X128,
    PER_32X32,
    PER_64X64,
    RELU2,
    SITUV2,
    SWIGLU,
    SWIGLUSTEP,
    MoeShape,
)
from tests.kernels.backends.contract import BackendContract
from tests.kernels.engines.vllm.fake_gpu import CpuVllmRunner, pretend_gpu

pytestmark = pytest.mark.engines
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to be a card")

SMALL = MoeShape(8, 128, 128, 4, 2)
QWEN = MoeShape(1, 2048, 768, 128, 8)
MIXTRAL = MoeShape(1, 4096, 7168, 8, 2)  # vLLM ships a file for it on the H100


@pytest.fixture
def pretended(device):
    with pretend_gpu() as moe:
        yield moe


@pytest.fixture
def runner(request):
    if torch.cuda.is_available():
        return DIALECT.runner({})
    request.getfixturevalue("pretended")
    return CpuVllmRunner({})


class TestContract(BackendContract):
    backend = "vllm"

    @pytest.fixture
    def shape(self):
        return SMALL


@pytest.mark.parametrize(
    "shape",
    [
        *(SMALL.with_quant(quant) for quant in DIALECT.quants),
        replace(SMALL, token=1, expert=16),
        replace(SMALL, act_type=GELU),
        replace(SMALL, act_type=SWIGLU),
        replace(SMALL, act_type=SWIGLUSTEP, swiglu_limit=0.5),
        replace(SMALL, swiglu_limit=0.5),
        replace(SMALL.with_quant("fp8_block"), swiglu_limit=10.0),
        replace(SMALL.with_quant("int4_w"), swiglu_limit=0.5),
        replace(SMALL, act_type=SWIGLU, swiglu_limit=0.5),
        replace(SMALL, act_type=SITUV2, situ_beta=0.5),
        replace(SMALL, act_type=GELU_TANH),
        replace(SMALL, act_type=RELU2, use_g1u1=0),
        replace(SMALL, doweight_stage1=1),
        replace(SMALL, ep=2, shared_experts=1),
        replace(SMALL, ep=2).with_quant("fp8_tensor"),
        replace(SMALL.with_quant("fp8_block"), inter_dim=192, q_type=PER_64X64),
        replace(SMALL.with_quant("fp8_block"), inter_dim=96, q_type=PER_32X32),
        replace(SMALL.with_quant("int4_w"), q_type=PER_1X128, zero_points=1, ep=2),
        replace(SMALL.with_quant("int4_w"), token=1, topk=1, doweight_stage1=1),
        replace(SMALL.with_quant("int8_w"), q_type=PER_1X128),
    ],
    ids=str,
)
def test_the_production_call_matches_the_reference(runner, shape):
    shape = DIALECT.engine_shape(shape, runner.device().arch)
    assert 0 < runner.check(shape, runner.space(shape).default, thorough=True) < 0.05


def test_a_forced_config_ends_with_its_context_even_after_an_error(runner):
    before = runner.vllm.chosen(SMALL)
    forced = {**before, "GROUP_SIZE_M": 7}
    with runner.vllm.forcing(forced):
        assert runner.vllm.chosen(SMALL) == forced
    with pytest.raises(ZeroDivisionError), runner.vllm.forcing(forced):
        raise ZeroDivisionError
    assert runner.vllm.chosen(SMALL) == before


@without_a_gpu
def test_the_baselines_and_first_guesses_come_from_vllms_files(runner, pretended):
    def entry(expert, inter_dim):
        config = pretended.get_moe_configs(expert, inter_dim, None)[4096]
        return configs.candidate_of(configs.as_launched(config, QWEN))

    assert runner.space(MIXTRAL.with_token(5000)).shipped == entry(8, 7168)
    space = runner.space(QWEN.with_token(5000))
    assert space.shipped is None
    assert set(space.starts) == {entry(128, 928), entry(128, 512), *fastest(space.groups)}


@without_a_gpu
@pytest.mark.parametrize(
    "layer", [QWEN, MIXTRAL, *map(QWEN.with_quant, ("fp8_block", "int4_w"))], ids=str
)
def test_vllms_loader_runs_the_winner_near_its_count_and_the_old_choice_elsewhere(
    runner, pretended, layer, tmp_path, monkeypatch
):
    tokens = [*range(1, 600), *range(600, 40_000, 37)]
    expected = {token: runner.vllm.chosen(layer.with_token(token)) for token in tokens}
    winner = {**expected[64], "GROUP_SIZE_M": 7}
    expected.update(dict.fromkeys(range(57, 81), winner))
    untuned = runner.vllm.untuned(layer)
    (tmp_path / untuned.file_name).write_text(json.dumps(entries({64: winner}, untuned)))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    pretended.get_moe_configs.cache_clear()
    assert {token: runner.vllm.chosen(layer.with_token(token)) for token in tokens} == expected


@without_a_gpu
def test_the_compilers_make_exactly_what_the_production_call_asks_for():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.engines.vllm.backend.cache_keys"],
        cwd=Path(__file__).parents[5],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
