"""A folder of tables, as a deployment keeps one."""

import json
from pathlib import Path

import pytest

OTHER_KERNELS = (
    "NVIDIA_H200_SHRINK.json",
    "NVIDIA_H200_EXPAND_TRUE.json",
    "NVIDIA_H200_FUSED_MOE_LORA_W13_EXPAND.json",
    "headdim=64,dstate=128,device_name=NVIDIA_H200,cache_dtype=float32.json",
)


@pytest.mark.parametrize("command", ["check", "import"])
def test_the_files_of_vllms_other_kernels_are_named_as_skipped(moetune, command):
    (folder := Path("tuned")).mkdir()
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    (folder / "E=8,N=128,device_name=NVIDIA_H200.json").write_text(json.dumps({"1": tiles}))
    for name in OTHER_KERNELS:
        (folder / name).write_text(json.dumps({"128": {"num_warps": 4}}))
    ran = moetune(command, "tuned")
    assert ran.status == 0
    assert [name for name in OTHER_KERNELS if f"skipped: tuned/{name}" not in ran.err] == []
