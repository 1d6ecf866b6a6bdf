"""Changes to a running AITER. Users apply them through `moetune.kernels.aiter_patch`."""
