"""Removes AITER's build locks when the process that holds them dies.

A lock is a file that its holder deletes. A worker that is killed for a timeout never does,
and older versions of AITER then wait for it for ever, in the user's server too.
"""

import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from moetune.kernels.backends.aiter.installed import load_file

# The watcher outlives its parent's process tree. Its input ends without a line only if the
# holder has died.
_WATCHER = 'exec 3<&0; (read -r released <&3 || rm -f -- "$0") &'


@cache
def guard_build_locks(package: Path) -> None:
    """Gives each lock a watcher. Call it before importing AITER, whose import may build."""
    source = package / "jit/utils/file_baton.py"
    if not source.is_file():
        return
    baton_class = load_file("file_baton", source).FileBaton  # AITER imports it by this name.
    # A version that breaks dead locks itself takes a lock that vanishes for a finished build.
    if not hasattr(baton_class, "_is_stale"):
        _guard(baton_class)


def _guard(baton_class: Any) -> None:
    try_acquire, release = baton_class.try_acquire, baton_class.release

    def try_acquire_watched(baton: Any) -> bool:
        acquired = try_acquire(baton)
        if acquired:
            baton.watcher = subprocess.Popen(
                ["sh", "-c", _WATCHER, baton.lock_file_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            baton.watcher.wait()
        return acquired

    def release_watched(baton: Any) -> None:
        if watcher := vars(baton).pop("watcher", None):
            watcher.communicate(b"\n")
        release(baton)

    baton_class.try_acquire, baton_class.release = try_acquire_watched, release_watched
