"""Workers as child processes of this one."""

import os
import socket

from moetune.tuner.measure.compile_pool import CompilePools, usable_cores
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.pools.base import Pool, Slot
from moetune.tuner.pools.gpus import described, visible_gpus


class LocalPool(Pool):
    """One worker for each visible GPU. They share the machine's cores for compiling."""

    def __init__(self) -> None:
        super().__init__()
        self._gpus = visible_gpus(os.environ)
        self._compile_pools = CompilePools(usable_cores())

    def slots(self, gpu: bool) -> list[Slot]:
        return [Slot(f"GPU {name}", name) for name in self._gpus] if gpu else [Slot("the CPU")]

    def _open(self, slot: Slot) -> DeviceSession:
        return DeviceSession(described(slot.gpu, socket.gethostname()), self._compile_pools)
