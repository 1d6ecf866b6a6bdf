"""Workers as child processes of this one."""

import os

from moetune.tuner.measure.compilers import SharedCompilers, usable_cores
from moetune.tuner.measure.station import Station
from moetune.tuner.pools.base import Pool, Slot
from moetune.tuner.pools.gpus import showing_only, visible_gpus


class LocalPool(Pool):
    """One worker for each visible GPU. They share the remaining cores for compiling."""

    def __init__(self) -> None:
        super().__init__()
        self._gpus = visible_gpus(os.environ)
        cores = usable_cores()
        self._compilers = SharedCompilers(max(cores - max(len(self._gpus), 1), cores // 2))

    def slots(self, gpu: bool) -> list[Slot]:
        return [Slot(f"GPU {name}", name) for name in self._gpus] if gpu else [Slot("the CPU")]

    def _open(self, slot: Slot) -> Station:
        return Station(showing_only(slot.gpu), self._compilers)
