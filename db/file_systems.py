"""What the file system under a database can be trusted with.

Two hosts cannot share the index of a write-ahead log (WAL), which lives in shared memory. A
rollback journal needs only file locks, so it is safe wherever those reach every host.
"""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

_WITH_SHARED_LOCKS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "wekafs", "panfs"}
    | {"fuse.glusterfs", "fuse.ceph-fuse"}
)
# On these a lock holds for one host only, at least as they are set up by default.
_WITH_LOCAL_LOCKS = frozenset(
    {"afs", "beegfs", "fuse.sshfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone"}
)
_LOCAL_LOCK_OPTIONS = frozenset(
    {"nolock", "nobrl", "noflock", "localflock"}
    | {"local_lock=all", "local_lock=flock", "local_lock=posix"}
)


class NetworkMount(NamedTuple):
    kind: str
    shares_locks: bool


def network_mount(path: Path) -> NetworkMount | None:
    """The network file system that holds a resolved path, or None for a local one."""
    try:
        mounts = {Path(each.mountpoint): each for each in psutil.disk_partitions(all=True)}
    except OSError:
        return None
    mount = next((mounts[place] for place in (path, *path.parents) if place in mounts), None)
    if mount is None or mount.fstype not in _WITH_SHARED_LOCKS | _WITH_LOCAL_LOCKS:
        return None
    keeps_locks_local = _LOCAL_LOCK_OPTIONS.intersection(getattr(mount, "opts", "").split(","))
    return NetworkMount(mount.fstype, mount.fstype in _WITH_SHARED_LOCKS and not keeps_locks_local)


def why_read_only(path: Path, mount: NetworkMount | None) -> str | None:
    """Why a database at `path` must not be written, if it must not."""
    if mount and not mount.shares_locks:
        return (
            f"it is on a network file system ({mount.kind}) whose locks do not reach other hosts. "
            "Give --db a path on a local disk, and reach it from other hosts with --server"
        )
    if path.is_file() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        return "it or its folder is read-only"
    return None
