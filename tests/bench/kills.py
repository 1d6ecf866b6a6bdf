"""Seeded `kill -9`s of a server, its workers and a Ray node: `python -m tests.bench.kills`.

A real `moetune serve --ray` sweeps simulated GPUs on a two-node cluster, in a network
namespace of its own. With `--local` there is no Ray, and no node to kill.
"""

import argparse
import json
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from tests.tuner.pools import ray_cluster
from tests.tuner.simulated.workbench import Workbench, alive, eventually, layer

SCRIPT = {"kernels": 200, "trial_s": 0.05}
SWEEP = {"backend": "simulated", "budget": 30}
LONGEST_PAUSE_S = 2.0
LONGEST_WAIT_S = 180


class Server:
    def __init__(self, rig, options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._rig, self._options = rig, options
        self._http = build_opener(ProxyHandler({}))
        self.start()

    def start(self):
        arguments = ("serve", "--port", self._port, *self._options)
        self.process = self._rig.start(*arguments, script=SCRIPT, gpus=2)
        eventually(self._answers)

    def ask(self, path, body=None):
        content = body and json.dumps(body).encode()
        url = f"http://127.0.0.1:{self._port}{path}"
        with self._http.open(Request(url, content, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)

    def sweeps(self):
        return self.ask("/v1/sweeps?progress=false")

    def unfinished(self):
        return [each for each in self.sweeps() if each["status"] in ("queued", "running")]

    def keep_busy(self):
        while len(self.unfinished()) < 2:
            shapes = layer(1, 4, 16, 64, model_dim=64 * (1 + len(self.sweeps())))
            self.ask("/v1/sweeps", {**SWEEP, "shapes": [shape.sizes() for shape in shapes]})

    def trials(self):
        """By id, each trial's sweep, token count and kernel."""
        found = {}
        for sweep in self.sweeps():
            after = 0
            while after is not None:
                page = self.ask(f"/v1/sweeps/{sweep['id']}/trials?after={after}")
                for trial in page["trials"]:
                    found[trial["id"]] = (sweep["id"], trial["token"], trial["kernelName1"])
                after = page["next"]
        return found

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _answers(self):
        with suppress(OSError):
            return self.ask("/healthz")


def next_worker(rig):
    """The next worker to check a candidate."""
    earlier = len(rig.calls("check"))
    return eventually(lambda: rig.calls("check")[earlier:], LONGEST_WAIT_S)[-1]["pid"]


def strike(victim, rig, server, nodes):
    if victim == "server":
        server.process.kill()
        server.process.wait()
        server.start()
    elif victim == "node":
        nodes.kill_second()
        nodes.replace_second()
    else:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(next_worker(rig)).kill()


def run(kills, seed, local):
    chance, shown, processes = random.Random(seed), {}, set()
    kinds = ["server", "worker"] + ["node"] * (not local)
    victims = chance.sample([kinds[turn % len(kinds)] for turn in range(kills)], kills)
    with ExitStack() as stack:
        rig = Workbench(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(rig.scripted(SCRIPT))  # for the nodes
        nodes = None if local else stack.enter_context(ray_cluster.two_nodes(rig.folder))
        server = Server(rig, () if local else ("--ray", nodes.address))
        stack.callback(server.stop)
        for victim in victims:
            server.keep_busy()
            next_worker(rig)
            time.sleep(chance.uniform(0, LONGEST_PAUSE_S))
            shown |= server.trials()
            processes.update(psutil.Process().children(recursive=True))
            strike(victim, rig, server, nodes)
            print(f"killed a {victim} after {len(shown)} trials", file=sys.stderr)
        eventually(lambda: not server.unfinished(), LONGEST_WAIT_S)
        stored, sweeps = server.trials(), server.sweeps()
    with suppress(AssertionError):
        eventually(lambda: not any(map(alive, processes)), patience_s=10)

    faults = {
        "shown, then lost": len(shown.items() - stored.items()),
        "stored twice": len(stored) - len(set(stored.values())),
        "blamed on a candidate": sum(sweep["failed_trials"] for sweep in sweeps),
        "orphan processes": sum(map(alive, processes)),
        "unfinished sweeps": sum(sweep["done_shapes"] < sweep["shapes"] for sweep in sweeps),
    }
    print(f"{dict(Counter(victims))}: {len(sweeps)} sweeps, {len(stored)} trials")
    for name, count in faults.items():
        print(f"{name}: {count}")
    return int(any(faults.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--local", action="store_true")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.local or options.isolated:
        return run(options.kills, options.seed, options.local)
    if not ray_cluster.can_isolate():
        return "Ray needs a network namespace to stay on loopback; try --local"
    return ray_cluster.run_isolated("-m", __spec__.name, *sys.argv[1:], "--isolated").returncode


if __name__ == "__main__":
    sys.exit(main())
