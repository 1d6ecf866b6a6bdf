import csv
import os
import re
import subprocess
import sys
from pathlib import Path

GUIDE = (Path(__file__).parents[1] / "docs/own-kernel.md").read_text()


def test_the_guides_backend_is_tuned_by_the_guides_commands(tmp_path):
    walkthrough = GUIDE.partition("\n## ")[0]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", walkthrough, re.DOTALL))
    (tmp_path / "rocket.py").write_text(blocks["python"])
    # What installing the package would write.
    (installed := tmp_path / "rocket-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: rocket\nVersion: 0\n")
    entry_points = blocks["toml"].replace("project.entry-points.", "").replace('"', "")
    (installed / "entry_points.txt").write_text(entry_points)
    script = f'moetune() {{ "{sys.executable}" -m moetune.api.cli "$@"; }}\n{blocks["sh"]}'
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": paths}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=variables, check=True)

    (row,) = csv.DictReader((tmp_path / "rocket.csv").read_text().splitlines())
    assert row["kernelName1"] == "rocket_moe"
    assert row["block_m"] in ("1", "4", "16", "64")
    assert float(row["us"]) > 0
