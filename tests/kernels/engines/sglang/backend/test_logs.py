"""The lines in which SGLang says which config file it read."""

import pytest

from moetune.tuner.sources.logs import read_log
from tests.kernels.engines.sglang.backend.stored import NAME

PATH = f"/srv/configs/triton_3_8_0/{NAME}"
MISS = f"Using default MoE kernel config. Config file not found at {PATH}, you can create them"


def read(line):
    return read_log([line.encode()], "server.log")


@pytest.mark.parametrize(
    ("line", "stand_in"),
    [
        (MISS, ""),
        (
            f"Config file not found at {PATH}. Fallback to triton version 3.5.1 and use MoE "
            f"kernel config from {PATH.replace('3_8_0', '3_5_1')}.",
            "the file that was tuned for Triton 3.5.1",
        ),
        (
            f"Down MoE config file not found at {PATH.replace('.json', '_down.json')}; reusing",
            "the up GEMM's file for both GEMMs",
        ),
    ],
)
def test_a_miss_is_the_sglang_backends_and_tells_what_ran_instead(line, stand_in):
    (file,) = read(line).missing_files
    assert (file.backend, file.expert, file.quants) == ("sglang", 128, ("fp8_block",))
    assert file.stand_in == stand_in


def test_blocks_that_a_rank_splits_are_the_checkpoints_blocks():
    (file,) = read(MISS.replace("N=768", "N=192").replace("[128,", "[64,")).missing_files
    assert (file.inter_dim, file.quants, file.block) == (192, ("fp8_block",), 128)


@pytest.mark.parametrize(
    ("start", "engine"),
    [
        ("[2026-12-01 09:14:51] server_args={'model_path': 'm'}", "sglang"),
        ("[2026-12-01 09:14:51] Load weight begin.", "sglang"),
        ("[2026-12-01 09:14:51 ATTN_CP0 TP0] Ready", "sglang"),
        ("[2026-12-01 09:14:51.120 MOE_DP0] Ready", "sglang"),
        ("[2026-12-01 09:14:51] A collector's own line", None),
    ],
)
def test_sglang_is_known_by_its_lines_with_any_ranks_or_none(start, engine):
    assert read(f"{start}\nConfig file not found at E=8,N=128,device_name=A.json").engine == engine
