"""Runs in a child process, where Triton compiles for an AMD GPU and the emulator executes."""

import torch

from moetune.kernels.backends.triton.runner import TritonRunner
from moetune.kernels.results import Device
from tests.support.emulator.kernel import executed
from tests.support.emulator.triton_driver import triton_on_emulator


class EmulatedRunner(TritonRunner):
    torch_device = "cpu"

    def device(self):
        return Device(self.settings["arch"], 256, "emulated", f"torch={torch.__version__}")


def checked(arch, shape, candidate, thorough=False):
    """The error under a sweep's own check, and the matrix instructions that were executed."""
    executed.clear()
    with triton_on_emulator(arch):
        error = EmulatedRunner({"arch": arch}).check(shape, candidate, thorough=thorough)
    return error, {name for name in executed if "MFMA" in name}
