"""Holds the backend to the installed SGLang: on its GPU, or else under Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moetune.db import Selection, Target
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.engines import ENGINES
from moetune.kernels.engines.sglang.backend import DIALECT, pairs
from moetune.kernels.engines.sglang.backend.shipped import shipped_files
from moetune.kernels.errors import InvalidCandidate, MoetuneError, WrongResult
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.shapes import (
    GELU_TANH,
    PER_1X128,
    RELU2,
    SITUV2,
    SWIGLU,
    SWIGLUSTEP,
    MoeShape,
)
from moetune.tuner.formats import files
from moetune.tuner.formats.audit import audit_file, audit_together
from moetune.tuner.formats.export import export
from tests.kernels.backends.contract import BackendContract
from tests.kernels.engines.sglang.backend.rig import H100, CpuSglangRunner, pretend_hopper
from tests.kernels.engines.sglang.backend.stored import QWEN, pair, store

pytestmark = pytest.mark.sglang
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to be a card")

SMALL = MoeShape(5, 128, 128, 4, 3)
BLOCKS = replace(SMALL, model_dim=256, inter_dim=256).with_quant("fp8_block")
BF16 = MoeShape(1, 2048, 640, 128, 8)
# SGLang ships a file for each of these on the H100. The second one's is wrong at 64 to 512 tokens.
MIXTRAL = MoeShape(1, 4096, 7168, 8, 2)
DEEP_TILES = MoeShape(1, 2048, 256, 512, 10).with_quant("fp8_block")


@pytest.fixture
def runner(device):
    if device == "cuda":
        yield DIALECT.runner({})
    else:
        with pretend_hopper():
            runner = CpuSglangRunner({})
            yield runner
            runner.sglang.use_folder(None)


class TestContract(BackendContract):
    backend = "sglang"
    sample_size = 1

    @pytest.fixture
    def shape(self):
        return SMALL

    def test_no_candidate_is_listed_twice(self, space):
        """The pairs are too many to list."""
        assert len({(group.block_m, group.params) for group in space.groups}) == len(space.groups)
        for stage in (stage for group in space.groups for stage in group.stages):
            assert len({option.params for option in stage}) == len(stage)


def with_most_tma(space, *, down_tma):
    """A pair of unlike tiles, each read with TMA if the space has that."""
    groups = space.groups if down_tma else space.groups[:1]
    group = max(groups, key=lambda group: (group.params, -group.block_m))

    def option(stage, columns):
        wanted = (each for each in stage if each.features["BLOCK_SIZE_N"] == columns)
        return max(wanted, key=lambda each: each.features.get("USE_TMA", False))

    return group.candidate(*map(option, group.stages, (128, 64)))


@pytest.mark.parametrize(
    "shape",
    [
        *(SMALL.with_quant(quant) for quant in DIALECT.quants),
        BLOCKS,
        replace(BLOCKS, inter_dim=320),
        replace(SMALL, act_type=GELU_TANH),
        replace(SMALL, act_type=SWIGLU),
        replace(SMALL, act_type=SWIGLUSTEP, swiglu_limit=0.5),
        replace(SMALL, act_type=SITUV2),
        replace(SMALL, swiglu_limit=10.0),
        replace(SMALL, act_type=RELU2, use_g1u1=0),
        replace(SMALL, topk=1, doweight_stage1=1),
        replace(SMALL, ep=2, shared_experts=1).with_quant("fp8_block"),
        replace(SMALL.with_quant("int4_w"), q_type=PER_1X128, zero_points=1, ep=2),
        replace(SMALL.with_quant("int8_w"), q_type=PER_1X128),
    ],
    ids=str,
)
def test_the_production_call_matches_the_reference_with_all_the_tma_on_offer(runner, shape):
    assert DIALECT.refusal(shape) is None
    is_old = runner.sglang.version.startswith("0.")
    if shape.inter_dim == 320 and is_old:
        with pytest.raises(MoetuneError, match="ends inside a block"):
            runner.space(shape)
    else:
        # Before 1.0, the interpreter stops at an assertion in 16 bits that compiled kernels drop.
        down_tma = not (is_old and shape.format.unquantised and runner.torch_device == "cpu")
        assert (
            0 < runner.check(shape, with_most_tma(runner.space(shape), down_tma=down_tma)) < 0.05
        )


@without_a_gpu
@pytest.mark.parametrize("setting", ["BLOCK_SIZE_K", "down.BLOCK_SIZE_K"])
def test_a_k_tile_above_the_block_is_wrong_and_raises_nothing(runner, setting):
    shape, problem = BLOCKS, MoeProblem(BLOCKS, "cpu")
    plain, (inputs,) = problem.weights(), problem.timing_inputs(shape.token, 1)
    judge = problem.judge(plain, inputs, runner.numerics(shape, None))

    def run(config):
        with runner.sglang.forcing(config):
            return runner.sglang.fused_experts(shape, runner.arrange(shape, plain), inputs)

    judge(run(pair(16)))
    with pytest.raises(WrongResult):
        judge(run(pair(16) | {setting: 256}))


def test_no_tile_above_the_block_is_offered_or_launched(runner):
    for token in (1, 64, 4096):
        space = runner.space(DEEP_TILES.with_token(token))
        options = (option for group in space.groups for stage in group.stages for option in stage)
        named = filter(None, (space.default, space.shipped, *space.starts))
        params = [param for each in (*options, *named) for param in each.params]
        assert max(value for name, value in params if name.endswith("BLOCK_SIZE_K")) == 128
    with pytest.raises(InvalidCandidate, match="above the weights' block"):
        runner.check(BLOCKS, pairs.candidate_of(pair(16) | {"down.BLOCK_SIZE_K": 256}))


@without_a_gpu
def test_a_sweep_says_so_where_sglangs_own_file_is_wrong(runner):
    assert not runner.space(DEEP_TILES.with_token(1)).warnings
    assert "computes wrong results" in runner.space(DEEP_TILES.with_token(64)).warnings[0]


@without_a_gpu
@pytest.mark.parametrize(
    ("layer", "token", "counts"),
    [
        (QWEN, 1, ()),
        (QWEN, 16, (20, 13)),
        (QWEN, 1024, (1280, 769, 887, 1144)),
        (QWEN, 4096, (16384, 3585, 3831, 8192)),
        # In bf16, SGLang's default changes above one token for each expert.
        (BF16, 128, (113,)),
        (BF16, 256, (384, 129, 181, 313)),
    ],
)
def test_a_winner_must_also_lead_across_the_counts_that_it_serves(runner, layer, token, counts):
    assert runner.space(layer.with_token(token)).bucket_tokens == counts


@without_a_gpu
def test_sglangs_loader_runs_each_winner_in_its_bucket_and_its_old_choice_elsewhere(
    runner, database, tmp_path
):
    untouched = replace(MIXTRAL, inter_dim=3584)
    winners = {
        QWEN.with_token(64): range(57, 81),
        QWEN.with_token(4096): range(3585, 10**6),
        BF16.with_token(256): range(129, 385),
        MIXTRAL.with_token(16): range(13, 21),
    }
    tokens = [*range(1, 400), *range(400, 20_000, 97), 3584, 3585]
    shapes = [
        each.with_token(t) for each in (QWEN, BF16, MIXTRAL, untouched, DEEP_TILES) for t in tokens
    ]
    expected = {shape: runner.sglang.untuned(shape.layer()).at(shape.token) for shape in shapes}
    assert runner.sglang.untuned(untouched).shipped_tokens
    for shape, counts in winners.items():
        winner = pair(16, group=shape.token, down_tma=True)
        notes, shipped = runner.layer_notes(shape), runner.shipped_table()
        store(database, shape, winner, notes, shipped, Target("sglang", H100))
        expected |= {shape.with_token(token): winner for token in tokens if token in counts}
    written = export(database, "sglang", Selection())
    assert written.warnings == ()
    runner.sglang.use_folder(str(files.save(written, tmp_path / "tuned")))
    assert {shape: runner.sglang.chosen(shape) for shape in shapes} == expected


def test_the_errors_in_sglangs_own_files_are_dead_names_and_one_deep_tile():
    shipped = [TableFile(path, text.encode()) for path, text in shipped_files().items()]
    findings = [
        *(found for file in shipped for found in audit_file(file)),
        *audit_together(shipped),
    ]
    deep = "E=512,N=256,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128]"
    endings = (f"{deep}.json", "dtype=int8_w8a8.json", "H20,block_shape=[128, 128].json")
    faulty = {file.name for file in shipped if file.name.endswith(endings)}
    assert {found.file for found in findings} == faulty
    assert len(shipped) > 300 > 20 > len(faulty)
    assert sum("BLOCK_SIZE_K 256" in found.message for found in findings) == 4


@without_a_gpu
def test_the_peer_runs_a_layer_with_a_fused_shared_expert(runner):
    shape = replace(BLOCKS, shared_experts=1)
    peer = type(ENGINES["sglang"].peer())("cpu")
    assert peer.owns(peer.candidate(shape))
    assert peer.time(shape, 1)[0].us > 0
    assert peer.candidate(SMALL.with_quant("int4_w")) is None


@without_a_gpu
def test_the_compilers_make_exactly_what_the_production_call_asks_for():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.engines.sglang.backend.cache_keys"],
        cwd=Path(__file__).parents[5],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
