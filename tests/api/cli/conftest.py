import json
from dataclasses import dataclass

import pytest

from moetune.api.cli import main


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def moetune(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder. A string is split at its spaces."""
    monkeypatch.chdir(tmp_path)
    for name in ("MOETUNE_DB", "MOETUNE_TOKEN", "MOETUNE_URL"):
        monkeypatch.delenv(name, raising=False)

    def run(words, *more):
        with pytest.raises(SystemExit) as end:
            main([*words.split(), *map(str, more)])
        return Ran(end.value.code, *capsys.readouterr())

    return run
