"""How long `moetune shapes` takes on a 200 MB server log, and how much memory.

    python -m tests.bench.log_reading

The peer is what people write instead: a Python loop that searches each line for the same words.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tuner.sources.samples import aiter_hit, aiter_miss

MEGABYTE = 10**6
SIZE = 200 * MEGABYTE
TOKENS = [2**power for power in range(14)]
PREFIX = "\x1b[1;36m(Worker_TP1 pid=412)\x1b[0;0m "
NOISE = "\x1b[32mINFO\x1b[0m 11-02 09:14:51 [loggers.py:127] Avg throughput: 812.4 tokens/s\n"
PEER = """
import re, sys
found = set()
for line in open(sys.argv[1], errors="replace"):
    found.update(re.findall(r"using [12]stage default for [(]([^)]*)", line))
print("keys", *found, sep="\\n")
"""


def logs():
    """A stretch of each kind of log, which is repeated up to the size."""
    lookups = [PREFIX + aiter_miss(token) for token in TOKENS] + [PREFIX + aiter_hit(16, 257)]
    usual = [line for lookup in lookups for line in [lookup, *[PREFIX + NOISE] * 500]]
    return {
        "coloured lines": "".join(usual),
        "in JSON wrappers": "".join(json.dumps({"log": line}) + "\n" for line in usual),
        "only MoE lines": "".join(lookups),
        "no newline": "".join(usual).replace("\n", " "),
    }


def write(path, stretch):
    with path.open("wb") as file:
        while file.tell() < SIZE:
            file.write(stretch.encode())


def measure(*arguments):
    """Seconds, CPU seconds and peak megabytes of a Python process, which must find every key."""
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as child:
        _header, *rows = child.stdout.readlines()
        _, status, usage = os.wait4(child.pid, 0)
    assert (status, len(rows)) == (0, len(TOKENS))
    seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / MEGABYTE
    return f"{seconds:5.1f} s {usage.ru_utime + usage.ru_stime:5.1f} s CPU {megabytes:4.0f} MB"


def main():
    print(f"{'200 MB of':<18}{'moetune shapes':<32}a loop over lines")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "server.log"
        for name, stretch in logs().items():
            write(path, stretch)
            ours = measure("-m", "moetune", "shapes", path)
            print(f"{name:<18}{ours:<32}{measure('-c', PEER, path)}", flush=True)


if __name__ == "__main__":
    main()
