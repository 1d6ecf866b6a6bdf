"""Prompts, a server's arguments, and a checkpoint's files."""

import json

import pytest

from moetune.kernels.engines.sglang.server import SERVER as SGLANG
from moetune.kernels.engines.vllm.server import SERVER as VLLM
from moetune.kernels.errors import InputError
from moetune.tuner.bench import checkpoint
from moetune.tuner.bench.prompts import Prompts, read_prompts, stand_in_tokens
from moetune.tuner.bench.request import without_secrets

MESSAGES = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Grüße"}]}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "One two\r\n\r\nGrüße\r\n"),
        ("p.json", json.dumps(["One two", {"text": "Grüße"}])),
        ("p.JSONL", f'{{"prompt": "One two"}}\r\n{json.dumps(MESSAGES)}\r\n'),
    ],
)
def test_prompts_read_alike_however_they_were_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ["One two", "Grüße"]


@pytest.mark.parametrize(("line", "said"), [("{", "line 3: is not valid"), ("{}", "no `prompt`")])
def test_a_damaged_prompt_is_named(tmp_path, line, said):
    (tmp_path / "p.jsonl").write_text(f'"sound"\n\n{line}\n')
    with pytest.raises(InputError, match=said):
        read_prompts(tmp_path / "p.jsonl")


def test_the_built_in_prompts_fill_a_large_batch_with_no_two_alike():
    prompts = Prompts([stand_in_tokens(text) for text in read_prompts(None)])
    batch = prompts.draw(128, seed="1")
    assert len(set(map(tuple, batch))) == 128
    assert batch == prompts.draw(128, seed="1") != prompts.draw(128, seed="2")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "--api-key a b --max-num-batched-tokens 8",
            "--api-key *** *** --max-num-batched-tokens 8",
        ),
        ("--hf_token=a --tokenizer t", "--hf_token=*** --tokenizer t"),
        ('--extra-config {"secret_key":"a"} -tp 2', "--extra-config *** -tp 2"),
        ("--endpoint=https://ada:a@host/", "--endpoint=***"),
        ("--api-key a -tp 2", "--api-key *** -tp 2"),
    ],
)
def test_secrets_are_hidden(given, shown):
    assert without_secrets(given.split()) == shown.split()


@pytest.mark.parametrize(
    ("server", "arguments", "count"),
    [
        (VLLM, "", 1),
        (VLLM, "-tp 4 --tensor_parallel_size=2 -dp 3 -ep", 6),
        (VLLM, "--config server.yaml", None),
        (SGLANG, "--tp 8 --dp 8 --enable-dp-attention", 8),
        (SGLANG, "--tp 2 --dp 2", 4),
    ],
)
def test_a_servers_gpus_are_counted(server, arguments, count):
    assert server.gpu_count(arguments.split()) == count


def test_weights_that_lie_in_a_folder_twice_count_once(tmp_path):
    for name in ("a.safetensors", "consolidated.safetensors"):
        (tmp_path / name).write_bytes(bytes(100))
    index = {"weight_map": {"w1": "a.safetensors", "w2": "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert checkpoint.weight_bytes(str(tmp_path)) == 100
    assert checkpoint.weight_bytes(str(tmp_path / "absent")) == 0
