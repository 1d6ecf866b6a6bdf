"""The installed SGLang's Triton MoE, with a config of its own for each of its two GEMMs."""

from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.json_configs.dialect import ConfigDialect
from moetune.kernels.engines.sglang.backend.activations import activation_arguments
from moetune.kernels.engines.sglang.file_names import LEAST_BLOCK, file_name, finer_block
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS


class SglangDialect(ConfigDialect):
    name = "sglang"
    runner_path = "moetune.kernels.engines.sglang.backend.runner:SglangRunner"
    environment = ("SGLANG_MOE_",)
    engines = ("sglang",)
    file_name = staticmethod(file_name)

    def formats(self) -> list[Format]:
        from moetune.kernels.engines.sglang.backend.files import SglangFormat

        return [SglangFormat()]

    def refusal(self, shape: Shape) -> str | None:
        if isinstance(shape, MoeShape) and activation_arguments(shape) is None:
            gate = "a gated" if shape.use_g1u1 else "an ungated"
            constants = (
                "" if shape.act == ACTIVATIONS[shape.activation] else " with these constants"
            )
            return f"SGLang's Triton kernel lacks {gate} {shape.activation}{constants}"
        return super().refusal(shape)

    def width_refusal(self, shape: MoeShape) -> str | None:
        is_split = shape.quant_block > finer_block(shape) >= LEAST_BLOCK
        if is_split and shape.model_dim % shape.quant_block == 0:
            return None
        return super().width_refusal(shape)


DIALECT = SglangDialect()
