"""Runs a command, and ends every process that it started once the command or stdin ends.

    python keeper.py COMMAND...

The bench holds the other end of stdin, so this works even if the bench is killed outright.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# The time that a server has to remove its sockets and shared memory.
GRACE_S = 5.0
POLL_S = 0.02


def main(command: list[str]) -> int:
    """The command's exit status, or 128 plus the signal that ended it."""
    # Orphans become our children, so one that has left its process group is still found.
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    with suppress(KeyboardInterrupt):
        while server.poll() is None and not select.select([0], [], [], 5 * POLL_S)[0]:
            pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(GRACE_S)
    server.kill()
    status = server.wait()
    _kill_descendants()
    return status if status >= 0 else 128 - status


def _kill_descendants() -> None:
    """Returns once all have gone, since only then is their GPU memory free."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_S)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
