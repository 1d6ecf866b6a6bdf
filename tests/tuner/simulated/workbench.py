"""Sweeps on the simulated backend, in this process or through the command line."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from moetune.db import Database, Selection
from moetune.kernels.shapes import MoeShape
from moetune.tuner import sweep
from moetune.tuner.sweep.options import SweepOptions
from moetune.tuner.sweep.planning import as_sources
from moetune.tuner.sweep.request import SweepRequest

PLUGIN_FOLDER = Path(__file__).parent
ROOT = PLUGIN_FOLDER.parents[2]
PATIENCE_S = 60


def layer(*tokens, model_dim=64):
    return tuple(MoeShape(token, model_dim, 32, 8, 2) for token in tokens)


def environment(folder, gpus=1):
    """What makes a process see the backend and its GPUs, and keeps its locks in `folder`."""
    paths = [str(PLUGIN_FOLDER), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "MOETUNE_LOCK_DIR": str(folder),
    }


def eventually(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)
    return value


def alive(process):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@dataclass(frozen=True, kw_only=True)
class ScriptedRequest(SweepRequest):
    """A request that also gives the simulated runners their script."""

    script: dict

    def runner_settings(self, backend):
        return {**self.script, **super().runner_settings(backend)}


class Workbench:
    """A database and a journal of the workers' calls, in one folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.database = Database(self.folder / "moetune.db")
        self.notices = []
        self._journal = self.folder / "journal"
        self._journal.touch()

    def plan(self, pool, shapes, script=None, **options):
        settings = {"journal": str(self._journal), **(script or {})}
        tables = {name: options.pop(name) for name in ("tries", "baseline") if name in options}
        if options.get("budget", 0) is None:
            options["budget"] = "all"
        parsed = SweepOptions.parse({"backend": "simulated", **options})
        request = ScriptedRequest(as_sources(shapes), parsed, **tables, script=settings)
        return sweep.plan(request, pool, self.notices.append)

    def run(self, pool, plan):
        return sweep.run(self.database, plan, pool, self.notices.append)

    def sweep(self, pool, shapes, script=None, **options):
        return self.run(pool, self.plan(pool, shapes, script, **options))

    def resume(self, pool, sweep_id):
        return sweep.resume(self.database, sweep_id, pool, self.notices.append)

    @contextmanager
    def sweeping(self, pool, shapes, script=None, **options):
        """The future of a sweep in another thread, which is cancelled if it outlasts the block."""
        earlier = len(self.database.sweeps.newest_first())
        with ThreadPoolExecutor(1) as thread:
            ending = thread.submit(self.sweep, pool, shapes, script, **options)
            eventually(lambda: ending.done() or self.database.sweeps.newest_first()[earlier:])
            try:
                yield ending
            finally:
                if not ending.done():
                    sweep.cancel(self.database, earlier + 1)

    def scripted(self, script):
        """The variable from which workers take a script that no sweep's settings bring."""
        return {"MOETUNE_SIMULATED": json.dumps({"journal": str(self._journal), **(script or {})})}

    def start(self, *arguments, script=None, gpus=1, **popen):
        """The `moetune` command on this database, with its output in the folder."""
        variables = {
            **os.environ,
            **environment(self.folder, gpus),
            "MOETUNE_DB": str(self.database.path),
            **self.scripted(script),
        }
        command = [sys.executable, "-m", "moetune.api.cli", *map(str, arguments)]
        with (self.folder / "output").open("a") as output:
            streams = {"stdout": output, "stderr": output, **popen}
            return subprocess.Popen(command, env=variables, cwd=self.folder, **streams)

    def shapes_file(self, shapes):
        rows = [shapes[0].sizes(), *(shape.sizes().values() for shape in shapes)]
        path = self.folder / "shapes.csv"
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    def trials(self, sweep_id=None):
        return self.database.trials.page(Selection(sweep_id=sweep_id), limit=10**6)

    def outcomes(self):
        return {trial.candidate.kernel_name1: trial.outcome for trial in self.trials()}

    def winners(self, sweep_id=None, patched=False):
        found = self.database.winners.find(Selection(sweep_id=sweep_id), patched=patched)
        return {winner.shape: winner.candidate for winner in found}

    def calls(self, *names):
        lines = self._journal.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if not names or entry["call"] in names]
