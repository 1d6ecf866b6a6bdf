"""A backend whose GPUs, kernels and faults are all pretended, in real worker processes.

Any index in CUDA_VISIBLE_DEVICES is a GPU. A sweep's settings, or the JSON in
MOETUNE_SIMULATED, fill in the fields of `Script`.
"""

import ctypes
import json
import os
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from moetune.kernels.backends.protocol import Dialect, Runner
from moetune.kernels.candidates import Candidate, Group, Option, Space
from moetune.kernels.errors import InputError, InvalidCandidate, WrongResult
from moetune.kernels.results import Device, Timing
from moetune.kernels.specs import FORMATS

BLOCK_M = 16
DEFAULT = Candidate("default", block_m=BLOCK_M)
PATCHED = Candidate("patched", block_m=BLOCK_M)
PEER = Candidate("peer")


@dataclass(frozen=True)
class Script:
    """Kernel `k0` is the fastest, `k1` the next, and the default is slower than ten of them."""

    kernels: int = 6
    faults: dict = field(default_factory=dict)  # by kernel name, or by token count for all
    trial_s: float = 0.0
    compile_s: float = 0.0
    busy_gpus: list = field(default_factory=list)
    gpu_names: dict = field(default_factory=dict)
    software: str = "simulator=1"
    patched: bool = False
    peer: bool = False
    holds: bool = False
    import_until_compiled: int = 0  # `device` answers once the journal has so many compiles
    gpus_in_step: int = 0  # `hold` answers once so many GPUs have been given a shape
    journal: str = ""


def kernel(index):
    return Candidate(f"k{index}", block_m=BLOCK_M)


class SimulatedRunner(Runner):
    def __init__(self, settings):
        super().__init__(settings)
        self.script = Script(**json.loads(os.environ.get("MOETUNE_SIMULATED", "{}")) | settings)
        self.gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self.poisoned = self.scribbled_on = False

    def device(self):
        wanted = self.script.import_until_compiled if self.gpu else 0
        while wanted and Path(self.script.journal).read_text().count("\n") < wanted:
            time.sleep(0.02)
        return self._hardware()

    def _hardware(self):
        name = self.script.gpu_names.get(self.gpu, "Simulated GPU")
        uuid = os.environ.get("SIMULATED_NODE", "") + self.gpu
        return Device("sim", 8, name, self.script.software, memory_bytes=2**30, uuid=uuid)

    def space(self, shape):
        if self.script.faults.get(str(shape.token)) == "unlisted":
            raise InputError("no kernel takes this shape")
        names = [f"k{index}" for index in range(self.script.kernels)]
        options = tuple(Option(name, {"tile": int(name[1:]) + 1}, name) for name in names)
        groups = [Group("stock", BLOCK_M, (options,))]
        if self.script.patched:
            extra = Option("patched", {"tile": 1}, "patched")
            groups.append(Group("patched", BLOCK_M, ((extra,),), stock=False))
        return Space(tuple(groups), DEFAULT, peer=PEER if self.script.peer else None)

    def _await_other_gpus(self):
        folder = Path(self.script.journal).parent
        (folder / f"{self._hardware().uuid}.ready").touch()
        while len(list(folder.glob("*.ready"))) < self.script.gpus_in_step:
            time.sleep(0.02)

    def memory_needed(self, shape):
        return shape.expert * shape.model_dim

    def hold(self, shapes):
        if self.script.gpus_in_step:
            self._await_other_gpus()
        return self.script.holds

    def early_compiles(self, shapes):
        return (
            [(self._hardware(), shapes[0], kernel(0))] if self.script.import_until_compiled else []
        )

    def shipped_table(self):
        return "the shipped table"

    def layer_notes(self, layer):
        return f"notes on {layer.model_dim}"

    def foreign_load(self):
        return "another process keeps it 90% busy" if self.gpu in self.script.busy_gpus else None

    def compile(self, device, shape, candidate, stage=None):
        with self._journalled(f"compile {stage}" if stage else "compile", shape, candidate):
            time.sleep(self.script.compile_s)
        if self._fault(shape, candidate).endswith(" compiling"):
            _act(self._fault(shape, candidate).removesuffix(" compiling"))

    def check(self, shape, candidate, *, thorough=False):
        fault = self._fault(shape, candidate)
        with self._journalled("check", shape, candidate):
            time.sleep(0 if thorough else self.script.trial_s)
        if self.poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if self.scribbled_on or (thorough and fault == "wrong as a winner"):
            _act("wrong")
        _act(fault)
        return 0.001

    def time(self, shape, candidate, count):
        fault, name = self._fault(shape, candidate), candidate.kernel_name1
        with self._journalled("time", shape, candidate):
            us = {"default": 150, "patched": 80, "peer": 120}.get(name) or 100 + 5 * int(name[1:])
        if candidate == PEER:  # It is never checked.
            _act(fault)
        self._count += count
        if self._count >= 3:  # The harm shows only once the culprit's own trial is over.
            self.poisoned |= fault == "poison"
            self.scribbled_on |= fault == "scribble"
        return [Timing(us + shape.token)] * count

    def _fault(self, shape, candidate):
        if candidate != getattr(self, "_last", None):
            self._last, self._count = candidate, 0
        faults = self.script.faults
        return faults.get(candidate.kernel_name1) or faults.get(str(shape.token), "")

    @contextmanager
    def _journalled(self, call, shape, candidate):
        start = time.time()
        yield
        if self.script.journal:
            entry = {
                "call": call,
                "kernel": candidate.kernel_name1,
                "token": shape.token,
                "model_dim": shape.model_dim,
                "gpu": self._hardware().uuid,
                "pid": os.getpid(),
                "start": start,
                "end": time.time(),
            }
            with Path(self.script.journal).open("a") as journal:
                journal.write(json.dumps(entry) + "\n")


def _act(fault):
    if fault == "wrong":
        raise WrongResult("relative error 100%")
    if fault == "invalid":
        raise InvalidCandidate("out of shared memory")
    if fault == "raise":
        raise RuntimeError("CUDA error: misaligned address")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "slow":
        time.sleep(0.3)
    if fault == "hang":
        ctypes.PyDLL(None).sleep(600)  # holding the GIL, as a stuck driver call may


class SimulatedDialect(Dialect):
    name = "simulated"
    runner_path = f"{__name__}:SimulatedRunner"
    quants = tuple(FORMATS)
    run_timeout_s = 1.0
    compile_timeout_s = 1.5

    def owns(self, row):
        return row.gfx == "sim"


DIALECT = SimulatedDialect()
