"""A lock that lets one process at a time, of any user, time kernels on a GPU."""

import fcntl
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Device

# Not the temporary directory, which differs between users and jobs.
DEFAULT_FOLDER = "/tmp"
NOTE_BYTES = 4096


class GpuLock:
    """An OS lock on one GPU, which ends with its process however that ends.

    The lock is named by the GPU's UUID, which only a worker can tell. So its holder also keeps
    a note under the GPU's `place`, such as a host and an index, from which others learn that
    the GPU is being timed without starting anything on it.
    """

    def __init__(self, place: str) -> None:
        self._folder = Path(os.environ.get("MOETUNE_LOCK_DIR") or DEFAULT_FOLDER)
        self._note_prefix = f"moetune-timing-{_file_name(place)}."
        self._descriptor: int | None = None
        self._note: tuple[int, str] | None = None

    def try_acquire(self, name: str, device: Device) -> bool:
        if self._descriptor is None:
            descriptor = self._open(self._folder / f"moetune-gpu-{_file_name(name)}.lock")
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._descriptor = descriptor
            with suppress(OSError):  # The lock is what matters, and it needs no disk space.
                self._write_note(device)
        return True

    def release(self) -> None:
        descriptor, note, self._descriptor, self._note = self._descriptor, self._note, None, None
        if note is not None:
            Path(note[1]).unlink(missing_ok=True)
            os.close(note[0])
        if descriptor is not None:
            os.close(descriptor)

    def timed_by_another(self) -> Device | None:
        """The GPU, without its software, if another holder's note says that it is being timed."""
        for path in self._folder.glob(f"{self._note_prefix}*") if self._note is None else ():
            with suppress(OSError, TypeError, ValueError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    content = os.read(descriptor, NOTE_BYTES)
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if content:  # Its holder was killed. An empty one is being written.
                        path.unlink()
                except BlockingIOError:
                    arch, cu_num, name = json.loads(content)
                    return Device(str(arch), int(cu_num), str(name), software="")
                finally:
                    os.close(descriptor)
        return None

    def _write_note(self, device: Device) -> None:
        self._note = descriptor, _ = tempfile.mkstemp(prefix=self._note_prefix, dir=self._folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, json.dumps([device.arch, device.cu_num, device.name]).encode())
        os.fchmod(descriptor, 0o644)

    def _open(self, path: Path) -> int:
        # Read-only, and created only if missing, so that another user's file serves as well.
        flags = os.O_RDONLY | os.O_NOFOLLOW
        try:
            try:
                descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            except FileExistsError:
                return os.open(path, flags)
            os.fchmod(descriptor, 0o644)
            return descriptor
        except OSError as error:
            reason = f"{error.strerror}; MOETUNE_LOCK_DIR names another folder"
            raise MoetuneError(f"cannot lock {path}: {reason}") from error


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]", "_", text)
