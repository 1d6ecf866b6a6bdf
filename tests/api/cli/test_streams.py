"""Commands whose stdout or stderr is closed, full, or has lost its reader."""

import os
import subprocess

import pytest

from tests.api.servers import MOETUNE
from tests.tuner.simulated.workbench import environment
from tests.tuner.stock import store_sweep

SWEEP = "sweep shapes.csv --backend simulated -o out.csv"


@pytest.fixture
def shell(tmp_path):
    """Runs a command with a shell's redirections. Its stdin is a pipe that nobody reads."""
    (tmp_path / "shapes.csv").write_text("token,model_dim,inter_dim,expert,topk\n1,64,32,8,2\n")

    def run(words):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "wb") as unread:
            return subprocess.run(
                ["sh", "-c", f'"$@" {words}', "sh", *MOETUNE],
                cwd=tmp_path,
                env={**os.environ, **environment(tmp_path), "MOETUNE_DB": "moetune.db"},
                stdin=unread,
                capture_output=True,
                text=True,
            )

    return run


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&0 2>&0", 0), ("<&- >&- 2>&-", 0), (">/dev/full", 1)]
)
def test_a_sweep_ends_done_and_writes_its_file(shell, database, tmp_path, redirection, status):
    ran = shell(f"{SWEEP} {redirection}")
    assert (ran.returncode, database.sweeps.get(1).status) == (status, "done")
    assert ",k0," in (tmp_path / "out.csv").read_text()
    assert ran.stderr.endswith("cannot write to stdout: No space left on device\n") == bool(status)


def test_an_export_neither_takes_in_its_messages_nor_vanishes(shell, database):
    store_sweep(database)
    assert len(shell("export 2>&-").stdout.splitlines()) == 2
    closed = shell("export >&-")
    assert closed.returncode == 1
    assert closed.stderr.endswith("error: stdout is closed; name a file with -o\n")
