"""Deployments that moetune once misread or refused, and the keys that their servers ask for."""

import csv
import io
import shutil
from importlib.metadata import distribution

import pytest

from moetune.kernels.engines import Engine
from moetune.kernels.shapes import (
    BF16,
    FP4,
    FP8,
    FP8_FNUZ,
    INT4,
    INT8,
    PER_1X16,
    PER_1X128,
    PER_64X64,
    RELU2,
    SILU,
)
from tests.tuner.sources.samples import CASES

VLLM_ON_AITER = "--backend aiter --engine vllm --device gfx950"
VLLM_ON_MI300 = "--backend aiter --engine vllm --device gfx942"
SGLANG_ON_AITER = "--backend aiter --engine sglang --device gfx950"
SGLANG = "--backend sglang --device sm_90"
SGLANGS_PLUGIN = "--backend triton --engine sglang --device sm_90"
VLLM = "--backend vllm --device sm_90"
PLUGIN = "--backend triton --engine vllm --device sm_90"
BLOCKS_64 = "E=128,N=192,device_name=<card>,dtype=fp8_w8a8,block_shape=[64,64].json"
INT4_FILE = "E=256,N=256,device_name=<card>,dtype=int4_w4a16.json"


@pytest.fixture(autouse=True)
def cases(moetune, tmp_path, monkeypatch):
    shutil.copytree(CASES, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(Engine, "is_installed", lambda _: False)


def sizes(model_dim, inter_dim, expert, topk, **others):
    return {
        "model_dim": model_dim,
        "inter_dim": inter_dim,
        "expert": expert,
        "topk": topk,
        **others,
    }


# The arguments of `shapes`, each row's columns, and words that stderr must hold. A case
# whose name sets a variable runs with it.
KEYS = {
    "AITER takes one from top-k under EP": (
        f"glm47-fp8-token.json --ep 4 {VLLM_ON_AITER}",
        [sizes(5120, 1536, 40, 7, extra_routes=1)],
        "changed topk to what vLLM asks for: 8 to 7",
    ),
    "a fused shared expert brings a dummy slot": (
        f"glm47-fp8-token.json --ep 4 --fuse-shared {VLLM_ON_AITER}",
        [sizes(5120, 1536, 41, 9)],
        "",
    ),
    "DeepSeek-V4 under EP": (
        f"deepseek-v4-flash.json --tp 4 --ep 4 {VLLM_ON_AITER}",
        [sizes(4096, 2048, 64, 5, extra_routes=1, q_dtype_a=FP8, gate_mode="interleave")],
        "",
    ),
    "bf16 is padded": (
        f"qwen3-30b-bf16.json --tp 8 {VLLM_ON_AITER}",
        [sizes(2048, 128, 128, 8)],
        "",
    ),
    "SiTU gets FP4 activations": (
        f"kimi-k3.json --tp 8 {VLLM_ON_AITER}",
        [sizes(3584, 384, 896, 16, q_dtype_a=FP4)],
        "VLLM_ROCM_USE_AITER_MOE_SITUV2=a4w4",
    ),
    "gpt-oss is interleaved": (
        f"gpt-oss.json --tp 8 {VLLM_ON_AITER} --tokens 16,256,512",
        [sizes(3072, 512, 128, 4, q_dtype_a=a, gate_mode="interleave") for a in (BF16, FP8, FP8)],
        "",
    ),
    "W4A4 is padded to 128": (
        f"qwen3-30b-mxfp4.json --tp 8 {VLLM_ON_AITER}",
        [sizes(2048, 128, 128, 8, q_dtype_a=FP4)],
        "",
    ),
    "a logged top-k is timed with the model's routes": (
        f"aiter-ep-topk7.log deepseek-fp8.json --ep 8 {VLLM_ON_MI300}",
        [sizes(7168, 2048, 32, 7, extra_routes=1, ep=8)],
        "",
    ),
    "a model beside its log adds no layer": (
        f"aiter-gfx942.log deepseek-fp8.json {VLLM_ON_MI300}",
        [sizes(7168, 256, 256, 8, q_dtype_w=FP8_FNUZ)],
        "at tp 8 and ep 1",
    ),
    "blocks are refined": (
        f"qwen3-235b-fp8.json --tp 8 {VLLM}",
        [sizes(4096, 192, 128, 8)],
        BLOCKS_64,
    ),
    "blocks are padded for AITER": (
        f"qwen3-235b-fp8.json --tp 8 {VLLM_ON_AITER}",
        [sizes(4096, 256, 128, 8, q_type="QuantType.per_1x128")],
        "--moe-backend aiter",
    ),
    "a log gives the block": (
        f"vllm-block64.log qwen3-235b-fp8.json {VLLM}",
        [sizes(4096, 192, 128, 8, q_type="QuantType.per_64x64")],
        BLOCKS_64,
    ),
    "FP8 made at load": (
        f"vllm-online-fp8.log qwen3-30b-bf16.json {VLLM}",
        [sizes(2048, 768, 128, 8, q_type="QuantType.per_Tensor")],
        "tuning fp8_tensor",
    ),
    "blocks made at load are padded": (
        f"vllm-online-block-padded.log qwen3-30b-bf16.json --tp 4 {VLLM}",
        [sizes(2048, 256, 128, 8, intermediate_pad=64)],
        "",
    ),
    "and their tp is inferred": (
        f"vllm-online-block-padded.log qwen3-30b-bf16.json {VLLM}",
        [sizes(2048, 256, 128, 8)],
        "at tp 4",
    ),
    "redundant experts": (
        f"vllm-eplb.log deepseek-fp8.json {VLLM}",
        [sizes(7168, 2048, 36, 8, ep=8)],
        "32 redundant experts",
    ),
    "uneven EP": (f"deepseek-fp8.json --ep 24 {VLLM}", [{"expert": 11}, {"expert": 10}], ""),
    "a row that the backend lacks": (
        "list-one-int4-row.csv --backend aiter --device gfx942",
        [sizes(2048, 1024, 8, 2, q_dtype_w=BF16)],
        "left out list-one-int4-row.csv: line 3: ",
    ),
    "AITER's line of 2025": ("aiter-2025.log", [sizes(7168, 256, 256, 8)], ""),
    "a wrapped line": ("vllm-wrapped.log qwen3-30b-bf16.json", [sizes(2048, 768, 128, 8)], ""),
    "AWQ": (
        f"qwen35-awq.json --tp 2 {VLLM}",
        [sizes(2048, 256, 256, 8, q_dtype_w=INT4, zero_points=1)],
        INT4_FILE,
    ),
    "AWQ from a log": (
        f"vllm-int4.log qwen35-awq.json {VLLM}",
        [sizes(2048, 256, 256, 8)],
        "at tp 2",
    ),
    "int4 for AITER": (
        "kimi-k2-int4.json --tp 8 --backend aiter --device gfx950",
        [sizes(7168, 256, 384, 8, q_dtype_a=BF16, q_dtype_w=INT4, q_type="QuantType.per_1x32")],
        "",
    ),
    "MXFP8": (
        "minimax-m3-mxfp8.json --tp 8 --backend aiter --device gfx950",
        [sizes(6144, 384, 128, 4, q_dtype_w=FP8, q_type="QuantType.per_1x32")],
        "",
    ),
    "int8": (f"qwen3-30b-int8.json {VLLM}", [sizes(2048, 768, 128, 8, q_dtype_w=INT8)], ""),
    "SGLang's log": (
        f"sglang-miss.log deepseek-fp8.json {VLLM}",
        [sizes(7168, 256, 257, 9)],
        "use --backend sglang",
    ),
    "EP below TP": (
        "sglang-tp8-ep2.log qwen3-235b-fp8.json",
        [sizes(4096, 384, 64, 8, ep=2)],
        "at tp 8 and ep 2",
    ),
    "NVFP4": ("glm5-nvfp4.json", [sizes(6144, 2048, 256, 8, q_type=PER_1X16)], ""),
    "AWQ in the plug-in": (
        f"qwen35-awq.json --tp 2 {PLUGIN}",
        [sizes(2048, 256, 256, 8, q_dtype_w=INT4, zero_points=1)],
        "",
    ),
    "narrow FP8 blocks in the plug-in": (
        f"qwen3-235b-fp8.json --tp 8 {PLUGIN}",
        [sizes(4096, 192, 128, 8, q_type=PER_64X64)],
        "",
    ),
    "with no engine, the others' keys are named": (
        "qwen3-30b-bf16.json --tp 8 --backend aiter --device gfx950",
        [sizes(2048, 96, 128, 8)],
        "vLLM would ask for other keys (inter_dim 96 to 128)",
    ),
    **{
        f"SGLang fuses DeepSeek-V3's shared expert: {server}": (
            f"deepseek-fp8.json --tp 8 {server}",
            [sizes(7168, 256, 257, 9, shared_experts=1)],
            "Give --no-fuse-shared",
        )
        for server in (SGLANG, SGLANGS_PLUGIN, SGLANG_ON_AITER)
    },
    "unless told not to": (
        f"deepseek-fp8.json --tp 8 --no-fuse-shared {SGLANG}",
        [sizes(7168, 256, 256, 8)],
        "",
    ),
    "or under EP on NVIDIA": (
        f"deepseek-fp8.json --ep 8 {SGLANG}",
        [sizes(7168, 2048, 32, 8)],
        "",
    ),
    "SGLang pads no block on Hopper": (
        "qwen3-235b-fp8.json --tp 8 --engine sglang",
        [sizes(4096, 192, 128, 8, q_type=PER_1X128)],
        "block_shape=[64, 128].json",
    ),
    "and its plug-in makes the narrow ones square": (
        f"qwen3-235b-fp8.json --tp 8 {SGLANGS_PLUGIN}",
        [sizes(4096, 192, 128, 8, q_type=PER_64X64)],
        "",
    ),
    "SGLang's Triton runner expands MXFP4": (
        f"gpt-oss.json --tp 4 {SGLANG}",
        [sizes(2880, 768, 128, 4, q_dtype_w=BF16)],
        "only under --moe-runner-backend triton",
    ),
    "a target is a regular expression": (
        "deepseek-v4-flash-nvfp4-ct.json --tp 4",
        [sizes(4096, 512, 256, 6, q_type=PER_1X16, swiglu_limit=10.0)],
        "the experts are in nvfp4_w",
    ),
    "and so is an exclusion": (
        f"qwen3-30b-attention-only-fp8.json {VLLM}",
        [sizes(2048, 768, 128, 8, q_dtype_w=BF16)],
        "E=128,N=768,device_name=<card>.json",
    ),
    "a draft layer in another format": (
        "qwen38-next-nvfp4-mtp-fp8.json --backend triton",
        [sizes(2560, 640, 512, 10, q_type=PER_1X16)],
        "the MTP layer's",
    ),
    "ModelOpt's other name for block FP8": (
        f"qwen38-next-block-scales.json {VLLM}",
        [sizes(2560, 640, 512, 10, q_dtype_w=FP8, q_type=PER_1X128)],
        "",
    ),
    "SGLang pins DeepSeek-V4.1 to FP8": (
        f"deepseek-v41-flash.json --tp 4 {SGLANG_ON_AITER} --tokens 16,512",
        [sizes(5120, 640, 384, 6, q_dtype_a=FP8, swiglu_limit=10.0)] * 2,
        "",
    ),
    "vLLM pins Quark's weights to FP8": (
        f"qwen3-30b-quark-mxfp4-w.json --tp 2 {VLLM_ON_AITER} --tokens 16,512",
        [sizes(2048, 512, 128, 8, q_dtype_a=FP8)] * 2,
        "",
    ),
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4=1": (
        f"deepseek-v41-flash.json --tp 4 {VLLM_ON_AITER}",
        [sizes(5120, 640, 384, 6, q_dtype_a=FP4, gate_mode="separated")],
        "",
    ),
    "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1": (
        f"deepseek-fp8.json --tp 8 {VLLM_ON_AITER}",
        [sizes(7168, 256, 257, 9)],
        "",
    ),
    "SGLANG_USE_AITER_MOE_GU_ITLV=0": (
        f"gpt-oss-120b.json --tp 8 {SGLANG_ON_AITER} --tokens 16,512",
        [sizes(3072, 512, 128, 4, q_dtype_a=a, gate_mode="separated") for a in (BF16, FP4)],
        "",
    ),
    "SGLANG_DSV4_FP4_DEQUANT=1": (
        f"deepseek-v4-flash.json --tp 4 {SGLANG_ON_AITER}",
        [sizes(4096, 512, 256, 6, q_dtype_w=FP8, q_type=PER_1X128)],
        "",
    ),
    "SGLang keeps SiLU in MXFP8 from AITER": (
        f"glm5-mxfp8.json --tp 8 {SGLANG_ON_AITER}",
        [{"act_type": SILU}],
        "warning: SGLang reads no AITER row",
    ),
    "and SiTU in 16 bits": (
        f"ernie55-bf16.json --tp 4 {SGLANG_ON_AITER}",
        [sizes(2048, 512, 512, 10)],
        "warning: SGLang reads no AITER row",
    ),
    "Ergo's code fixes its activation": (
        f"ergo.json {VLLM}",
        [sizes(2048, 1024, 128, 8, act_type=RELU2, use_g1u1=0)],
        "",
    ),
    "ZAYA1 gives gate and up together": (
        f"zaya1-74b-megatron.json --tp 8 {SGLANG_ON_AITER}",
        [sizes(4096, 512, 24, 1)],
        "",
    ),
    "a log of the draft model alone": (
        "v41-draft-only.log deepseek-v41-flash.json --backend aiter --device gfx950",
        [sizes(5120, 640, 128, 3, q_dtype_a=FP8, swiglu_limit=10.0)],
        "is deepseek-v41-flash.json at tp 4",
    ),
}


@pytest.mark.parametrize("name", KEYS)
def test_the_key_is_the_one_that_the_server_asks_for(moetune, monkeypatch, name):
    if "=" in name:
        monkeypatch.setenv(*name.split("="))
    arguments, expected, words = KEYS[name]
    ran = moetune(f"shapes --tokens 16 {arguments}")
    assert ran.status == 0, ran.err
    rows = list(csv.DictReader(io.StringIO(ran.out)))
    assert len(rows) == len(expected)
    for row, columns in zip(rows, expected, strict=True):
        assert {name: row[name] for name in columns} == {k: str(v) for k, v in columns.items()}
    assert words in ran.err
    assert "--quant " not in ran.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"deepseek-v4-flash.json --tp 2 {VLLM}", ["lacks mxfp4_a8", "aiter or triton takes it"]),
        (f"glm5-nvfp4.json {VLLM}", ["lacks nvfp4_w", "--backend triton takes it"]),
        ("qwen3-30b-int8.json --backend triton", ["lacks int8_token", "vllm or sglang takes it"]),
        ("qwen3-235b-fp8.json --tp 8 --backend aiter", ["give --engine vllm or sglang"]),
        (f"qwen35-awq.json --tp 8 {PLUGIN}", ["--backend vllm tunes"]),
        ("deepseek-fp8.json --backend vllm --engine sglang", ["use --backend sglang"]),
        ("deepseek-fp8.json --backend sglang --engine vllm", ["use --backend vllm"]),
        (f"gpt-oss.json {SGLANGS_PLUGIN}", ["only 16-bit and FP8 experts"]),
        (f"gemma4-26b.json {VLLM_ON_AITER}", ["vLLM reads no AITER row", "gelu_tanh"]),
        ("deepseek-fp8.json --engine atom", ["engine: 'atom' is not one of vllm, sglang, none"]),
    ],
)
def test_a_refusal_names_the_format_and_who_takes_it(moetune, arguments, words):
    ran = moetune(f"shapes {arguments}")
    assert (ran.status, ran.out) == (2, "")
    assert [each for each in words if each not in ran.err] == []
    assert "--quant " not in ran.err


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (
            "check E=128,N=768,device_name=NVIDIA_H200,dtype=bf16.json",
            1,
            "never asks for dtype=bf16",
        ),
        ("check tuned_grouped_fmoe.csv", 2, "grouped"),
        ("import all-candidates.csv", 0, "the earlier row is slower"),
        ("check pair-a.csv pair-b.csv", 0, "pair-a.csv"),
        ("import bad-time-cell.csv", 0, "#DIV/0!"),
        ("check nvfp4", 0, "so it is not audited\nerrors: 0, warnings: 1"),
        ("import nvfp4", 2, "only vLLM's NVFP4 emulation kernel reads this file"),
        ("check tuned-folder", 0, "skipped: tuned-folder/NVIDIA_H200_SHRINK.json"),
        ("import tuned-folder", 0, "skipped: tuned-folder/headdim=64"),
        ("check rocm-options", 1, "so the launch raises"),
        ("check old-card-name", 0, "vLLM knows this card as AMD_Instinct_MI300X"),
        ("check old-card-name", 0, "vLLM knows this card as AMD_Instinct_MI308X"),
    ],
)
def test_a_tables_fault_is_named(moetune, command, status, words):
    ran = moetune(command)
    assert ran.status == status
    assert words in ran.out + ran.err


@pytest.mark.engines
def test_ten_of_the_files_that_vllm_ships_have_errors_and_all_in_their_names(moetune):
    vllm = distribution("vllm")
    if not vllm.version.startswith("0.36."):
        pytest.skip("these counts are vLLM 0.36's")
    folder = vllm.locate_file("vllm/model_executor/layers/fused_moe/configs")
    errors = [line for line in moetune("check", folder).out.splitlines() if ": error: " in line]
    assert (len(list(folder.glob("*.json"))), len(errors)) == (383, 10)
    assert all(".json:1: error: vLLM never asks for" in line for line in errors)


def test_a_sweep_tunes_the_rest_of_a_list_and_exits_with_1(moetune, tmp_path):
    header = "token,model_dim,inter_dim,expert,topk,quant"
    (tmp_path / "list.csv").write_text(f"{header}\n1,64,32,4,2,int8_w\n1,64,32,4,2,bf16\n")
    ran = moetune("sweep list.csv --backend cpu --budget 2 --json")
    assert (ran.status, [winner["quant"] for winner in ran.json()["winners"]]) == (1, ["bf16"])
    assert "left out list.csv: line 2: " in ran.err


def test_vllms_files_are_compared_without_the_sizes_that_they_lack(moetune, tmp_path):
    entry = (tmp_path / "E=128,N=768,device_name=NVIDIA_H200,dtype=bf16.json").read_text()
    for folder, text in (
        ("old", entry),
        ("new", entry.replace('"num_stages": 3', '"num_stages": 4')),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "E=128,N=768,device_name=NVIDIA_H200.json").write_text(text)
    (change,) = moetune("diff old new --json").json()
    assert [change[name] for name in ("change", "expert", "model_dim")] == ["changed", 128, None]
    moetune("import old")
    call = "--token 9 --model-dim 2048 --inter-dim 768 --expert 128 --topk 8"
    assert moetune(f"best {call} --device NVIDIA_H200 --json").json()["params"]["num_stages"] == 3
