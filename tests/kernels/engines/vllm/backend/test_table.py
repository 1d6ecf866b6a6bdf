"""vLLM's JSON files as tuned tables: audited, imported, and answered from by `best`."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from moetune.db import Origin, Selection
from moetune.kernels.backends import read_tuned, read_tuned_files
from moetune.kernels.backends.json_configs.configs import config_of
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound
from moetune.tuner.formats.audit import audit
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from moetune.tuner.sources import read_sources
from moetune.tuner.sweep import table_rows
from moetune.tuner.verify.workloads import workload
from tests.kernels.engines.vllm.backend.test_export import (
    H100,
    LAYER,
    NAME,
    UNTUNED,
    WINNER,
    config,
    served,
    store,
)
from tests.tuner.sources.samples import CASES

TABLE = {"1": config(16), "64": config(32, group=8), "512": config(128, group=32)}
TOKENS = [*range(1, 100), 255, 288, 289, 512, 513, 768, 769, 4096, 100_000]


def written(table=TABLE):
    return json.dumps(table, indent=4).encode()


def best(database, token, filters=None, **columns):
    call = {**LAYER.sizes(), "token": token, **columns}
    return find_best(database, filters or Selection(), call)


def findings(name, content):
    return [(found.line, found.level, found.message) for found in audit(name, content)]


def test_a_sound_file_has_no_findings_wherever_it_lies():
    assert findings(f"tuned/{NAME}", written({"triton_version": "3.6.0", **TABLE})) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("E=8,N=64,device_name=NVIDIA_H200,dtype=bf16.json", "never asks for dtype=bf16"),
        (
            "E=8,N=64,device_name=NVIDIA_H200,dtype=int8_w8a8.json",
            "no dtype for bf16, fp16 and int8",
        ),
        (
            "E=8,N=64,device_name=NVIDIA_H200_NVL.json",
            "spell it E=8,N=64,device_name=NVIDIA_H200.json",
        ),
        ("E=8,N=64,device_name=NVIDIA H20.json", "spell it E=8,N=64,device_name=NVIDIA_H20.json"),
        ("E=08,N=64,device_name=X.json", "spell it E=8,"),
        ("E=8,N=64,device_name=X,block_shape=[128,128].json", "only the names of block FP8"),
        ("E=8,N=64,device_name=X,dtype=fp8_w8a8,block_shape=[0,128].json", "block_shape"),
        ("E=8,N=64,device_name=X_down.json", "a _down file"),
        ("E=8,N=64.json", "finds a file by its name"),
        ("tuned.json", "finds a file by its name"),
    ],
)
def test_a_name_that_the_loader_never_asks_for_is_an_error(database, name, cause):
    ((line, level, message),) = findings(name, written())
    assert (line, level) == (1, "error")
    assert cause in message
    with pytest.raises(InputError, match="vLLM"):
        import_table(database, name, written())


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"notes": config(16)}, "'notes' is no token count"),
        ({"8": [16, 64]}, "is not an object"),
        ({"8": {"BLOCK_SIZE_M": 16}}, "lacks BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M"),
        ({"8": {**config(16), "us": 12}}, "has 'us', which this kernel does not take"),
        ({"8": {**config(16), "kpack": 2}}, "has 'kpack'"),
        ({"8": config(48)}, "BLOCK_SIZE_M 48, where Triton needs a power of two"),
        ({"8": config("16")}, "where a whole number"),
    ],
)
def test_an_entry_that_vllm_raises_on_is_found_by_line_and_spoils_no_other(entry, cause):
    content = written({"1": config(16), **entry})
    ((line, level, message),) = findings(NAME, content)
    assert (line, level) == (10, "error")
    assert cause in message
    rows, faults = read_tuned(content, NAME).tuned_rows()
    assert ([row.line for row in rows], [fault.line for fault in faults]) == ([2], [10])


@pytest.mark.parametrize(
    ("name", "content", "level", "cause"),
    [
        (NAME, written()[:-9], "error", "not valid JSON"),
        (NAME, b"[]", "error", "not a JSON object"),
        (NAME, b"\xef\xbb\xbf" + written(), "error", "byte-order mark"),
        (NAME, b"{}", "warning", "no entry"),
        (NAME, written().replace(b'"64"', b'"1"'), "warning", "comes again on line 10"),
        (NAME, written({"1": {**config(256), "num_stages": 5}}), "error", "shared memory"),
        (
            NAME.replace(".json", ",dtype=int4_w4a16.json"),
            written({"1": config(16)}),
            "error",
            "SPLIT_K",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_faults(name, content, level, cause):
    ((_, found_level, message),) = findings(name, content)
    assert found_level == level
    assert cause in message


@pytest.mark.engines
def test_the_errors_in_vllms_own_files_are_the_names_that_it_cannot_ask_for():
    folder = Path(find_spec("vllm").origin).parent / "model_executor/layers/fused_moe/configs"
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    wrong = {f.file for name in files for f in audit(name, files[name]) if f.level == "error"}
    dead = ("dtype=bf16", "dtype=float8", "dtype=int8_w8a8", "MI325X,block_shape")
    assert wrong == {name for name in files if any(part in name for part in dead)}
    assert len(files) > 300 > len(wrong) > 0
    for name in files.keys() - wrong:
        rows, faults = read_tuned(files[name], name).tuned_rows()
        assert "flydsl" in name or "nvfp4_emulation" in name or (rows and not faults), name


def test_an_import_serves_every_layer_that_asks_for_its_file(database):
    import_table(database, f"old/{NAME}", written({"3": config(64)}))
    import_table(database, NAME, written())
    for token in TOKENS:
        assert config_of(best(database, token).candidate) == served(TABLE, token)
    other = best(database, 70, Selection(device="sm_90"), model_dim=4096, topk=2, quant="fp16")
    assert (other.origin, other.shape.token, other.shape.model_dim) == (Origin.IMPORTED, 64, 4096)
    for columns in ({"quant": "fp8_token"}, {"inter_dim": 384}):
        with pytest.raises(NothingFound):
            best(database, 64, **columns)


def test_an_import_is_exported_as_it_came(database):
    down = "E=8,N=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128]_down.json"
    files = {NAME: dict(reversed(TABLE.items())), down: {"512": {"USE_TMA": False}}}
    for name, table in files.items():
        import_table(database, name, written(table))
    exported = export(database, "vllm", Selection()).files
    assert exported == {name: written(table) + b"\n" for name, table in files.items()}
    assert best(database, 288).shape.token == 512  # On a tie, vLLM takes the earlier key.


@pytest.mark.parametrize("imports", [False, True])
def test_best_agrees_with_the_exported_file_at_every_token_count(database, imports):
    store(database, LAYER.with_token(16), WINNER)
    store(database, LAYER.with_token(256), UNTUNED.at(256))
    if imports:
        import_table(database, NAME, written())
    table = json.loads(export(database, "vllm", Selection()).files[NAME])
    answers = {token: best(database, token) for token in TOKENS}
    for token, answer in answers.items():
        assert config_of(answer.candidate) == served(table, token), token
    assert (answers[18].origin, answers[18].shape.token, answers[18].us) == (
        Origin.MEASURED,
        16,
        90,
    )
    far = answers[4096]
    assert far.us is None
    assert (far.origin, far.is_default) == (
        (Origin.IMPORTED, False) if imports else (Origin.UNTUNED, True)
    )


def test_a_merged_file_keeps_the_counts_that_were_not_swept(database):
    store(database, LAYER.with_token(16), WINNER)
    table = json.loads(export(database, None, Selection(), merge=[(NAME, written())]).files[NAME])
    expected = [TABLE["1"], WINNER, TABLE["64"], TABLE["512"]]
    assert [served(table, token) for token in (1, 16, 64, 4096)] == expected


def test_a_folder_gives_each_shape_its_nearest_entry_to_try_and_to_beat():
    other_card = NAME.replace("H100_80GB_HBM3", "H200")
    folder = read_tuned_files({NAME: written(), other_card: written({"1": WINNER})}, "tuned")
    shapes = [LAYER.with_token(48), replace(LAYER, token=4096, topk=4).with_quant("int8_token")]
    targets = dict.fromkeys([*shapes, LAYER.with_quant("fp8_token")], H100)
    tried = table_rows.requested_rows(table_rows.read_tries([folder], print), targets, print)
    assert {shape: list(map(config_of, each)) for shape, each in tried.items()} == {
        shapes[0]: [TABLE["64"], WINNER],
        shapes[1]: [TABLE["512"], WINNER],
    }
    serving = table_rows.serving_rows(table_rows.read_baseline(folder), targets)
    assert {shape: config_of(each.candidate) for shape, each in serving.items()} == {
        shapes[0]: TABLE["64"],
        shapes[1]: TABLE["512"],
    }


def test_an_entry_is_run_on_the_models_layer_or_the_last_swept_one_or_a_guess():
    (_, row, _), _ = read_tuned(written(), NAME).tuned_rows()
    notices = []
    guessed = workload(row.shape, DIALECT, (), None, notices.append)
    assert guessed == replace(LAYER, token=64, model_dim=4096)
    assert "assuming a hidden size of 4096" in notices[0]
    swept = replace(LAYER, model_dim=1024, ep=2)
    assert workload(row.shape, DIALECT, [swept], None, print) == swept.with_token(64)
    model = read_sources([CASES / "qwen3-30b-int8.json"], print)
    modelled = workload(row.shape, DIALECT, [swept], model, print)
    assert modelled == LAYER.with_token(64).with_quant("int8_token")
    with pytest.raises(InputError, match="does not match the model"):
        workload(row.shape, DIALECT, (), read_sources([CASES / "gpt-oss.json"], print), print)


@pytest.mark.parametrize(
    ("card", "raises"),
    [("NVIDIA_GeForce_RTX_5090", True), ("Tesla_T4", True), ("AMD_Radeon_R9700", False)],
)
def test_rocms_launch_options_raise_on_every_nvidia_card(card, raises):
    content = written({"1": {**config(16), "waves_per_eu": 2}})
    found = findings(f"E=8,N=128,device_name={card}.json", content)
    assert ["has 'waves_per_eu'" in message for *_, message in found] == [True] * raises


@pytest.mark.parametrize(
    ("card", "known_as"),
    [
        ("AMD_Instinct_MI300X_OAM", "AMD_Instinct_MI300X"),
        ("AMD_Instinct_MI300X_VF", "AMD_Instinct_MI300X"),
        ("AMD_Instinct_MI308X_OAM", "AMD_Instinct_MI308X"),
        ("AMD_Instinct_MI325_OAM", "AMD_Instinct_MI325X"),
        ("AMD_Radeon_RX_7900_XTX", "AMD_Radeon_RX7900XTX"),
        ("AMD_Radeon_AI_PRO_R9700", "AMD_Radeon_R9700"),
        ("Radeon_8060S_Graphics", "AMD_Radeon_8060S"),
        ("AMD_Instinct_MI300X_HF", None),
        ("AMD_Instinct_MI355_OAM", None),
    ],
)
def test_a_card_that_vllm_names_itself_is_known_by_that_name_alone(card, known_as):
    found = findings(f"E=8,N=128,device_name={card}.json", written())
    assert found == ([(1, "warning", f"vLLM knows this card as {known_as}")] if known_as else [])
