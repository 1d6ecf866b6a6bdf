"""moetune's own Triton kernels, for NVIDIA and AMD GPUs."""

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import MoeShape, Shape


class TritonDialect(Dialect):
    name = "triton"
    runner_path = "moetune.kernels.backends.triton.runner:TritonRunner"
    kinds = ("moe", "router")
    activations = ("silu", "gelu", "swiglu", "relu2")
    quants = ("bf16", "fp16", "fp8_block", "fp8_token", "mxfp4", "mxfp4_w")
    compiles_stages = True

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        if isinstance(shape, MoeShape) and arch is not None:
            shape = shape.with_fp8_of(arch)
        return super().engine_shape(shape, arch)


DIALECT = TritonDialect()
