"""A folder of tables, as a deployment keeps one."""

import json
import zipfile
from pathlib import Path

import pytest

from moetune.db import Database
from moetune.kernels.backends.formats import Export
from moetune.kernels.engines.sglang.file_names import down_file
from moetune.tuner.formats import files
from tests.kernels.engines.sglang.backend import stored as sglang
from tests.tuner.stock import VLLM_FILE, store_vllm_sweep

TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
OTHER_KERNELS = (
    "NVIDIA_H200_SHRINK.json",
    "NVIDIA_H200_EXPAND_TRUE.json",
    "NVIDIA_H200_FUSED_MOE_LORA_W13_EXPAND.json",
    "headdim=64,dstate=128,device_name=NVIDIA_H200,cache_dtype=float32.json",
)


@pytest.mark.parametrize("command", ["check", "import"])
def test_the_files_of_vllms_other_kernels_are_named_as_skipped(moetune, command):
    (folder := Path("tuned")).mkdir()
    (folder / "E=8,N=128,device_name=NVIDIA_H200.json").write_text(json.dumps({"1": TILES}))
    for name in OTHER_KERNELS:
        (folder / name).write_text(json.dumps({"128": {"num_warps": 4}}))
    ran = moetune(command, "tuned")
    assert ran.status == 0
    assert [name for name in OTHER_KERNELS if f"skipped: tuned/{name}" not in ran.err] == []


def test_an_export_sets_aside_what_its_own_database_no_longer_serves(moetune):
    names = [f"E=8,N={width},device_name=NVIDIA_H200.json" for width in (128, 256, 512)]
    for name, db in zip(names, ("moetune.db", "moetune.db", "other.db"), strict=True):
        Path(name).write_text(json.dumps({"1": TILES}))
        assert moetune("import", name, "--db", db).status == 0
        assert moetune("export -o deployed/ --db", db).status == 0

    def deployed():
        return sorted(path.name for path in Path("deployed").glob("*.json"))

    assert deployed() == names
    moetune("withdraw import:2")
    assert f"{names[1]}.kept-1" in moetune("export -o deployed/").err
    assert deployed() == [names[0], names[2]]
    moetune("withdraw import:1")
    assert moetune("export -o deployed/").status == 1
    assert deployed() == [names[2]]
    assert moetune("check deployed").status == 0


@pytest.mark.parametrize("output", ["tuned/", "tuned.zip"])
def test_a_sweep_keeps_the_other_entries_of_the_file_that_it_replaces(moetune, output):
    with Database("moetune.db") as database:
        store_vllm_sweep(database)
    old = {"16": TILES, "2048": {**TILES, "BLOCK_SIZE_M": 128}}
    export = Export({VLLM_FILE: json.dumps(old).encode()}, "", folder=True)
    files.save(export, Path(output))

    assert moetune("resume 1 -o", output).status == 0
    place = zipfile.Path(output) if output.endswith(".zip") else Path(output)
    new = json.loads((place / VLLM_FILE).read_text())
    assert (new["16"]["BLOCK_SIZE_N"], new["2048"]) == (128, old["2048"])


def test_an_sglang_folder_is_compared_with_a_label_and_withdrawn_by_its_files_card(moetune):
    (folder := Path("deployed/configs/triton_3_8_0")).mkdir(parents=True)
    for name, width in ((sglang.NAME, 64), (down_file(sglang.NAME), 128)):
        entries = {token: sglang.entry(16, BLOCK_SIZE_N=width) for token in (1, 64)}
        (folder / name).write_text(json.dumps(entries))
    assert moetune("import deployed").status == moetune("promote import:1 --to prod").status == 0
    assert moetune("diff deployed label:prod --json").json() == []
    assert moetune("withdraw import:1 --device NVIDIA_H100_80GB_HBM3 --token 1").status == 0
    assert [each["change"] for each in moetune("diff deployed label:prod --json").json()] == [
        "removed"
    ]
