"""One timer per GPU, across all the processes and users of a machine."""

import fcntl
import os
import re
from pathlib import Path

from moetune.kernels.errors import MoetuneError

# Not the temporary directory, which differs between users and jobs.
DEFAULT_FOLDER = "/tmp"


class GpuLock:
    """An OS lock, which ends with its process however that ends."""

    def __init__(self, gpu: str) -> None:
        folder = Path(os.environ.get("MOETUNE_LOCK_DIR") or DEFAULT_FOLDER)
        self._path = folder / f"moetune-gpu-{re.sub(r'[^A-Za-z0-9-]', '_', gpu)}.lock"
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        if self._descriptor is None:
            descriptor = self._open()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._descriptor = descriptor
        return True

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        # Read-only, and created only if missing, so that another user's file serves as well.
        flags = os.O_RDONLY | os.O_NOFOLLOW
        try:
            try:
                descriptor = os.open(self._path, flags | os.O_CREAT | os.O_EXCL)
            except FileExistsError:
                return os.open(self._path, flags)
            os.fchmod(descriptor, 0o644)
            return descriptor
        except OSError as error:
            reason = f"{error.strerror}; MOETUNE_LOCK_DIR names another folder"
            raise MoetuneError(f"cannot lock {self._path}: {reason}") from error
