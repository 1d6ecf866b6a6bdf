"""What can be shown with no vLLM installed. `test_installed.py` has the rest."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.backends.replay.landscape import CONFIG_COLUMNS, read_landscape
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.candidates import Candidate
from moetune.kernels.engines.vllm.backend import DIALECT, installed
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import FP8, FP8_FNUZ, RELU2, SWIGLU, MoeShape
from tests.kernels.backends.contract import DialectContract
from tests.kernels.engines.vllm.fake_gpu import CARDS, CpuVllmRunner

LANDSCAPES = Path(__file__).parents[4] / "data/landscapes"
QWEN = MoeShape(1, 2048, 768, 128, 8)
CONFIG = dict(zip(CONFIG_COLUMNS, (16, 64, 256, 1, 4, 3), strict=True))


class TestDialect(DialectContract):
    backend = "vllm"


@pytest.fixture
def runner():
    runner = CpuVllmRunner({})
    runner.vllm = SimpleNamespace(
        default=lambda shape: CONFIG, shipped=lambda shape: None, borrowed=lambda shape: []
    )
    return runner


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"act_type": SWIGLU, "use_g1u1": 0}, "ungated swiglu"),
        ({"swiglu_limit": 7.0, "use_g1u1": 0}, "ignores swiglu_limit under silu_no_mul"),
        ({"act_type": RELU2}, "gated relu2"),
        ({"ep": 8}, "at most 992 experts"),
    ],
)
def test_a_layer_that_vllm_cannot_run_is_refused(change, reason):
    assert reason in DIALECT.refusal(replace(QWEN, **change))


@pytest.mark.parametrize(("arch", "fp8"), [("gfx942", FP8_FNUZ), ("gfx950", FP8), ("sm_90", FP8)])
def test_the_fp8_flavour_follows_the_card(arch, fp8):
    shape = DIALECT.engine_shape(QWEN.with_quant("fp8_block").with_token(24), arch)
    assert (shape.token, shape.q_dtype_a, shape.q_dtype_w) == (24, fp8, fp8)


@pytest.mark.parametrize("name", ["qwen3-30b", "v3-tp8-fp8"])
def test_the_grid_hides_nothing_that_ran_on_an_h100_and_little_that_did_not(name):
    recordings = read_landscape([LANDSCAPES / f"{name}.csv.gz"]).recordings
    listed = {
        tuple(config.values())
        for block_m in configs.BLOCKS_M
        for config in configs.grid(next(iter(recordings)), "sm_90", block_m, CARDS["sm_90"][1])
    }
    for recording in recordings.values():
        ran = {config for config, samples in recording.samples.items() if samples.runs}
        assert ran <= listed
        assert len(listed - ran) <= 20


def test_rocm_gets_its_own_launch_options():
    def keys(shape, arch):
        return next(configs.grid(shape, arch, 16, 2**16)).keys() - set(CONFIG_COLUMNS)

    assert keys(QWEN, "sm_90") == set()
    assert keys(QWEN, "gfx942") == {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    assert keys(QWEN.with_quant("fp8_token"), "gfx942") == {"waves_per_eu"}


def test_what_the_launch_overrules_makes_no_other_candidate():
    entry = {**CONFIG, "SPLIT_K": 4}
    assert configs.as_launched(entry, QWEN) == CONFIG
    assert configs.as_launched(entry, QWEN.with_quant("fp8_block"))["BLOCK_SIZE_K"] == 128


def test_a_config_survives_being_a_candidate():
    config = {**CONFIG, "USE_TMA": False}
    assert configs.config_of(configs.candidate_of(config)) == config
    with pytest.raises(InvalidCandidate, match="BLOCK_SIZE_M"):
        configs.config_of(Candidate("moetune_cpu_moe1_loop_n128", block_m=16))


def test_token_counts_share_a_compile_where_triton_makes_the_same_code(runner):
    sharing = {}
    for token in TOKENS:
        option = runner.space(QWEN.with_token(token)).groups[0].stages[0][0]
        sharing.setdefault(option.compile_key, []).append(token)
    # Up to 4 tokens skip the sort, and one token's 8 slots are no multiple of 16.
    assert list(sharing.values()) == [[1], [2, 4], list(TOKENS[3:])]


@pytest.mark.parametrize("token", [*TOKENS[1:], 5, 5000])
def test_a_winner_is_also_checked_on_an_odd_count_that_it_will_serve(runner, token):
    odd = runner.odd_token(QWEN.with_token(token))
    assert odd.bit_count() > 1
    assert nearest_bucket(odd, {*TOKENS, token}) == token


@pytest.mark.parametrize(
    ("token", "ends"),
    [
        (1, ()),
        (2, (3,)),
        (4, ()),  # vLLM sorts from 5 tokens, where the export keeps the old choice
        (8, (7, 12)),
        (16, (14, 20)),
        (256, (194, 384)),
        (4096, (3586, 8192)),
    ],
)
def test_a_winner_must_also_lead_at_the_ends_of_the_counts_that_it_serves(runner, token, ends):
    assert runner.space(QWEN.with_token(token)).bucket_tokens == ends


def test_probing_finds_each_step_of_the_old_choice():
    def lookup(token):
        return {"BLOCK_SIZE_M": 16 if token <= 32 else 32 if token < 16_513 else 64}

    untuned = Untuned.from_json(Untuned.probe("name", lookup).to_json())
    assert untuned.starts == [1, 33, 16_513]
    assert all(untuned.at(token) == lookup(token) for token in (1, 32, 33, 16_512, 2**30))


def test_an_unusable_vllm_is_told_apart_from_a_missing_one(tmp_path):
    """In a process of its own, which no real vLLM has been imported into."""
    package = installed.PACKAGE.replace(".", "/")
    files = {
        "broken/vllm/__init__.py": "raise RuntimeError('built for another torch')",
        "old/vllm/__init__.py": "__version__ = '0.6.0'",
        "old/vllm/envs.py": "",
        f"old/{package}/__init__.py": "def override_config(config): ...",
        f"old/{package}/config.py": "",
        f"old/{package}/fused_moe.py": "def fused_experts(x, w1, w2, expert_map): ...",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """
import sys
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.kernels.errors import BackendUnavailable
import moetune.kernels.engines.vllm.backend.runner
for folder in sys.argv[1:]:
    sys.path[:] = [folder]
    try:
        DIALECT.runner({}).vllm
    except BackendUnavailable as error:
        print(error)
"""
    folders = [tmp_path / name for name in ("empty", "broken", "old")]
    said = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    missing, broken, old = said.splitlines()
    assert missing == "vllm is not installed"
    assert broken == "vllm cannot be imported: built for another torch"
    assert "fp8_w8a8_moe_quant_config" in old
    assert "fused_experts(quant_config=)" in old
    assert "expert_map" not in old
