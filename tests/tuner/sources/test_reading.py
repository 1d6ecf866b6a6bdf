"""Paths, pipes and model ids. The Hub is a mock on loopback."""

import gzip
import io
import json
import lzma
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.sources import PRESETS, ShapeOptions, read_sources, shapes_csv
from tests.tuner.sources.samples import DEEPSEEK, aiter_miss, layer, read, refusal

CONFIG = json.dumps(DEEPSEEK).encode()
NVIDIA_FP8 = json.dumps({"quantization": {"quant_algo": "FP8"}}).encode()
CONTENTS = {
    "table": shapes_csv(PRESETS["demo"]).encode(),
    "config": CONFIG,
    "log": aiter_miss().encode(),
    "objects": json.dumps([shape.columns() for shape in PRESETS["demo"]]).encode(),
}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files`: bytes, or a status and the Hub's code for it."""

    def do_HEAD(self):
        self.server.asked.add(self.path)
        found = self.server.files.get(self.path, (404, "EntryNotFound"))
        status, code = (200, None) if isinstance(found, bytes) else found
        body = found if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Used by every test here, so that no mistyped source can leave the machine."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {}, set()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def load(*sources, **options):
    return read_sources(sources, print).shapes(ShapeOptions(**options), None, print)


@pytest.mark.parametrize("kind", CONTENTS)
def test_content_tells_the_kinds_apart_whatever_the_name(kind, tmp_path, monkeypatch):
    content = CONTENTS[kind]
    (tmp_path / "plain").write_bytes(content)
    (tmp_path / "packed.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert load("plain") == load("packed.gz") == load("-") == read(content)


def test_sources_add_up_and_repeats_count_once(tmp_path):
    (tmp_path / "demo.csv").write_bytes(CONTENTS["table"])
    assert load("demo", "r1-mxfp4", "demo.csv") == [*PRESETS["demo"], *PRESETS["r1-mxfp4"]]


def test_a_log_is_read_beyond_the_limit_for_documents(tmp_path):
    (tmp_path / "out").write_bytes(b"." * MAX_DOCUMENT_BYTES + b"\n" * 99 + CONTENTS["log"])
    assert load("out") == read(CONTENTS["log"])


def test_a_folder_gives_its_config_and_nvidias_file_beside_it(tmp_path):
    (tmp_path / "config.json").write_bytes(CONFIG)
    (tmp_path / "hf_quant_config.json").write_bytes(NVIDIA_FP8)
    expected = [layer(DEEPSEEK, quant="fp8_tensor")]
    assert load(tmp_path, tokens=(1,)) == load("config.json", tokens=(1,)) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b" \n", "is empty"),
        ("a.json", b'{\n"hidden_size": 1,\n}', "line [23]: is not valid JSON"),
        ("a.json", b"[" * 100_000, "nested more than 64 deep"),
        ("a.json", b'{"a":' * 70 + b"1" + b"}" * 70, "nested more than 64 deep"),
        ("a.json", CONFIG + b" " * MAX_DOCUMENT_BYTES, "larger than 16 MB"),
        ("a.log.gz", gzip.compress(CONTENTS["log"])[:40], "cannot be read"),
        ("a.log.xz", lzma.compress(CONTENTS["log"]), "unpack it with xzcat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_named(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        load(name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("r1_mxfp4", "did you mean r1-mxfp4"),
        ("data/shapes.csv", "no such file"),
        ("x" * 5000, "no such file"),
        ("a\0b", "no such file"),
        (".", "has no config.json"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_mistyped_source_does_not_go_to_the_hub(source, cause, hub):
    with pytest.raises(InputError, match=cause):
        load(source)
    assert not hub.asked


def test_content_is_never_taken_for_a_path_or_a_model_id(hub, tmp_path):
    (tmp_path / "config.json").write_bytes(CONFIG)
    for name in ("config.json", "owner/moe"):
        assert "has no MoE line" in refusal(name)
        assert "must be a JSON object" in refusal(model=name)
    assert not hub.asked


@pytest.mark.parametrize("revision", ["main", "v2"])
def test_a_model_id_fetches_configs_and_nothing_else(revision, hub):
    folder = f"/owner/moe/resolve/{revision}/"
    hub.files[folder + "config.json"] = json.dumps({**DEEPSEEK, "auto_map": {"A": "m.A"}}).encode()
    assert load(f"owner/moe@{revision}".removesuffix("@main"), tokens=(1,)) == [layer(DEEPSEEK)]
    assert hub.asked == {folder + "config.json", folder + "hf_quant_config.json"}


def test_a_cached_config_serves_while_the_hub_is_down(hub):
    path = "/owner/moe/resolve/main/config.json"
    hub.files[path] = CONFIG
    online = load("owner/moe")
    hub.files[path] = (503, None)
    assert load("owner/moe") == online


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, "RepoNotFound"), "no model on the Hugging Face Hub"),
        ((403, "GatedRepo"), "is gated"),
        ((404, "RevisionNotFound"), "has no revision"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((404, None), "has no config.json"),
        ((403, None), "answers 403"),
        ((503, None), "cannot be reached; pass its config.json"),
        (b"<html>", "config.json: is not valid JSON"),
        (bytes(MAX_DOCUMENT_BYTES + 1), "larger than 16 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_hubs_refusals_are_explained(answer, cause, hub):
    hub.files["/owner/moe/resolve/main/config.json"] = answer
    with pytest.raises(InputError, match=f"^owner/moe: .*{cause}"):
        load("owner/moe")
