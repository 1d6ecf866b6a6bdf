"""The manual's examples, run as they are written against a server."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moetune.db import Selection
from tests.api.servers import MOETUNE, served
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, environment
from tests.tuner.stock import store_sweep

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")

MANUAL = Path(__file__).parents[2] / "docs"
MODEL = {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 10,
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (MANUAL / page).read_text(), re.DOTALL)


def run(command, folder, variables):
    ran = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_weekly_guide_ends_where_it_began(tmp_path, monkeypatch):
    """The first week's server lacks the fastest kernel, so the second finds a gain."""
    first, *weekly = blocks("weekly.md", "sh")
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    for name, value in environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    given = {"MODEL": "config.json", "BACKEND": "simulated", "ENGINE": "none", "TP": "1"}
    for script, faults in ((first, {"k0": "invalid"}), ("".join(weekly), {})):
        simulated = {"kernels": 2, "faults": faults, "software": f"week={len(faults)}"}
        monkeypatch.setenv("MOETUNE_SIMULATED", json.dumps(simulated))
        with served(tmp_path / "db", token="secret", measuring=True) as url:
            command = f'moetune() {{ {shlex.join(MOETUNE)} "$@"; }}\n{script}'
            variables = {**given, "MOETUNE_URL": url, "MOETUNE_TOKEN": "secret"}
            printed = run(["sh", "-ec", command], tmp_path, variables)

    def text(name):
        return (tmp_path / name).read_text()

    assert re.search(r"changed +Simulated GPU +1 token,.* k1 .* k0 ", printed)
    assert "| config.json | 16 | 10 | 1.210 | 1.160 | 0.050 |" in text("report.md")
    assert "--baseline label:prod" in text("report.md")
    assert ",k0," in text("tuned_fmoe.csv")
    assert text("rolled_back.csv") == text("deployed.csv") != text("tuned_fmoe.csv")


def test_the_services_script_and_the_clients_example_use_their_own_sweeps(
    database, pool, tmp_path
):
    (script,), (program,) = blocks("service.md", "sh"), blocks("service.md", "python")
    program += "import sys; assert 'torch' not in sys.modules"
    with served(database.path, pool=pool, measuring=True) as url:
        run([sys.executable, "-c", program], tmp_path, {"MOETUNE_URL": url})
        earlier = store_sweep(database)
        winner = json.loads(run(["sh", "-ec", script], tmp_path, {"MOETUNE_URL": url}))
    assert winner["sweep"] == earlier + 1
    assert winner["kernelName1"] in (tmp_path / "demo.csv").read_text()
    assert database.winners.find(Selection(label="prod", kind="moe"))[0].sweep_id == 1
