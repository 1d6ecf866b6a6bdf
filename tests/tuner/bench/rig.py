"""Runs `moetune bench` in this process, against stand-in servers in processes of their own."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from moetune.api.cli import main
from moetune.kernels.backends.triton.logs import summary_line, table_note
from moetune.kernels.shapes import MoeShape
from moetune.tuner.bench import contest
from moetune.tuner.bench.client import ServerClient
from moetune.tuner.bench.results import Bench

STAND_INS = Path(__file__).with_name("stand_ins")
CONFIG_FILE = "E=8,N=256,device_name=Toy.json"
CONFIG = '{"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}}'
LAYER = MoeShape(1, 512, 256, 8, 2)


def serving_line(table=__file__, tuned=()):
    """What the plug-in logs when it serves every layer."""
    rows = {"tuned": tuned, "shipped": [], "untuned": [16]}
    return summary_line(LAYER, 4, 4, rows, [table_note(str(table))])


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def bench(self):
        assert self.out, self.err
        return Bench.model_validate_json(self.out)


class Rig:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(STAND_INS)
        for name in ("MOETUNE_DB", "MOETUNE_TOKEN", "MOETUNE_URL", "HIP_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        search_path = filter(None, [str(STAND_INS), os.environ.get("PYTHONPATH")])
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("STAND_IN_FOLDER", str(folder))
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr("tempfile.tempdir", str(folder))
        monkeypatch.setattr(contest, "POLL_S", 0.02)
        (folder / "prompts.txt").write_text("one two three four five six\nseven eight nine ten\n")

    def use_scripted_times(self):
        """A loaded machine would decide verdicts by chance, so events say when they are due."""
        real = ServerClient._arrivals

        def arrivals(client, request):
            stream = b"".join(piece for _, piece in real(client, request))
            parts = re.split(rb": at (\S+)\n", stream)[1:]
            return list(zip(map(float, parts[::2]), parts[1::2], strict=True))

        self._monkeypatch.setattr(ServerClient, "_arrivals", arrivals)

    def script(self, **scripts):
        """The plug-in serves, unless the script for `table` has another log."""
        scripts["table"] = {"log": serving_line(), **scripts.get("table", {})}
        self._monkeypatch.setenv("STAND_IN_SCRIPT", json.dumps(scripts))

    def command(self, *arguments):
        with pytest.raises(SystemExit) as end:
            main([*map(str, arguments)])
        return Ran(end.value.code, *self._capsys.readouterr())

    def bench(self, *arguments, engine="vllm", **scripts):
        """Later options override the quick ones here."""
        self.script(**scripts)
        quick = ["--batch", "1,8", "--rounds", "4", "--prompts", "prompts.txt", "--json"]
        return self.command("bench", "toy", "--engine", engine, *quick, *arguments)

    def journal(self, kind):
        path = self.folder / "journal"
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [entry for entry in entries if kind in entry]

    def survivors(self):
        pids = {entry["pid"] for entry in self.journal("started")}
        pids |= {entry["daemon"] for entry in self.journal("daemon")}
        return {pid for pid in pids if _is_alive(pid)}


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
