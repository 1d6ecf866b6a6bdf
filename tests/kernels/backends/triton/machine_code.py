"""Runs in a child process, where Triton compiles and does not interpret."""

from moetune.kernels.backends.triton.runner import compiled_kernels


def compiled(chip, shape, candidate):
    """Each kernel's assembly and shared memory, by name."""
    return {
        kernel.name: (kernel.asm["amdgcn" if chip.amd else "ptx"], kernel.metadata.shared)
        for kernel in compiled_kernels(chip, shape, candidate)
    }
