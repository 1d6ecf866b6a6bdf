"""Runs in a child process, where Triton compiles and does not interpret."""

from moetune.kernels.backends.triton.runner import compiled_kernels
from moetune.kernels.moe import layer
from moetune.kernels.router import launch


def compiled(chip, shape, candidate):
    """Each kernel's assembly and shared memory, by name."""
    return {
        kernel.name: (kernel.asm["amdgcn" if chip.amd else "ptx"], kernel.metadata.shared)
        for kernel in compiled_kernels(chip, shape, candidate)
    }


def source_keys(step):
    """What each kernel's source adds to its cache key, taken forwards or backwards."""
    names = {**vars(layer), **vars(launch)}
    return {
        name: names[name].cache_key for name in list(names)[::step] if name.endswith("_kernel")
    }
