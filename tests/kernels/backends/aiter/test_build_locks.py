import os
import signal
import subprocess
import sys
import time

import pytest

from tests.kernels.backends.aiter.machine import CHECKOUT, is_august, needs_aiter

PLAIN_BATON = """
import os


class FileBaton:
    def __init__(self, path):
        self.lock_file_path = path

    def try_acquire(self):
        os.close(os.open(self.lock_file_path, os.O_CREAT | os.O_EXCL))
        return True

    def release(self):
        os.remove(self.lock_file_path)
"""
BUILDER = """
import sys
from pathlib import Path
from moetune.kernels.backends.aiter.build_locks import guard_build_locks

guard_build_locks(Path(sys.argv[1]))
from file_baton import FileBaton

finished, unfinished = (FileBaton(str(Path(sys.argv[2], name))) for name in ("a lock", "b lock"))
assert finished.try_acquire() and unfinished.try_acquire()
finished.release()
print("building", flush=True)
input()
"""


@pytest.mark.parametrize("baton", ["plain", pytest.param("aiter's", marks=needs_aiter)])
def test_a_killed_build_takes_its_own_lock_with_it_and_no_other(tmp_path, baton):
    package = tmp_path if baton == "plain" else CHECKOUT / "aiter"
    (tmp_path / "jit/utils").mkdir(parents=True)
    (tmp_path / "jit/utils/file_baton.py").write_text(PLAIN_BATON)
    command = [sys.executable, "-B", "-c", BUILDER, package, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as builder:
        assert builder.stdout.readline() == b"building\n"
        assert [path.name for path in tmp_path.glob("* lock")] == ["b lock"]
        (tmp_path / "a lock").touch()  # another process has begun that build
        os.killpg(builder.pid, signal.SIGKILL)

    if baton != "plain" and is_august():
        # It breaks a dead lock and builds again, but takes a missing one for a finished build.
        time.sleep(0.5)
        assert (tmp_path / "b lock").exists()
        return
    deadline = time.monotonic() + 10
    while (tmp_path / "b lock").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert [path.name for path in tmp_path.glob("* lock")] == ["a lock"]
