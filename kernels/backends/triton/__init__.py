"""moetune's own Triton kernels, for NVIDIA and AMD GPUs."""

from moetune.kernels.backends.protocol import Dialect


class TritonDialect(Dialect):
    name = "triton"
    runner_path = "moetune.kernels.backends.triton.runner:TritonRunner"
    kinds = ("moe", "router")
    activations = ("silu", "gelu", "swiglu", "relu2")
    quants = ("bf16", "fp16", "fp8_block", "fp8_token", "mxfp4", "mxfp4_w")


DIALECT = TritonDialect()
