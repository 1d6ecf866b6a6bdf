"""The fused MoE layer in Triton. `layer` launches one call, and `plans` says which may run.

`families` has the GEMM kernels, `device` the device code that they share, and `tuning` the search
space and the default. Whatever `plans` imports must stay free of torch and Triton.
"""
