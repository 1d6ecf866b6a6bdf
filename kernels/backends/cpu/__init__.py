"""A blocked MoE and router in plain torch: the backend for a machine with no GPU."""

from moetune.kernels.backends.protocol import Dialect


class CpuDialect(Dialect):
    name = "cpu"
    runner_path = "moetune.kernels.backends.cpu.runner:CpuRunner"
    quants = ("bf16", "fp16", "fp8_block", "fp8_token", "mxfp4", "mxfp4_w")
    activations = (*Dialect.activations, "relu2")
    kinds = ("moe", "router")
    needs_gpu = False
    compiles = False


DIALECT = CpuDialect()
