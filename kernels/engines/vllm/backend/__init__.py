"""The installed vLLM's Triton MoE, measured through its `fused_experts`."""

from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.json_configs.configs import is_grouped
from moetune.kernels.backends.json_configs.dialect import ConfigDialect
from moetune.kernels.backends.json_configs.logs import ConfigLines
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.engines import NAMINGS
from moetune.kernels.engines.vllm.allow_list import (
    CONSTANTS,
    STOCK_ACTIVATIONS,
    activation_arguments,
    activation_name,
)
from moetune.kernels.engines.vllm.file_names import NAMING, file_name
from moetune.kernels.shapes import MoeShape, Shape

MOST_EXPERTS = 992


class VllmDialect(ConfigDialect):
    name = "vllm"
    runner_path = "moetune.kernels.engines.vllm.backend.runner:VllmRunner"
    environment = ("VLLM_TUNED_",)
    engines = ("vllm",)
    file_name = staticmethod(file_name)

    def formats(self) -> list[Format]:
        from moetune.kernels.engines.vllm.backend.files import VllmFormat

        return [VllmFormat()]

    def log_lines(self) -> LogLines:
        """Every engine's lines about such files, so that a log is searched for them once."""
        return ConfigLines(NAMING, NAMINGS)

    def refusal(self, shape: Shape) -> str | None:
        if isinstance(shape, MoeShape):
            if shape.activation == "swiglu" and not shape.use_g1u1:
                return "the vllm backend lacks an ungated swiglu"
            if shape.activation == "relu2" and shape.use_g1u1:
                return "the vllm backend lacks a gated relu2"
            if (name := activation_name(shape)) not in STOCK_ACTIVATIONS:
                return f"vLLM has no activation {name}"
            for argument in activation_arguments(shape):
                if CONSTANTS[argument] not in STOCK_ACTIVATIONS[name].settable:
                    return f"vLLM's Triton MoE ignores {argument} under {name}"
            if is_grouped(shape) and shape.doweight_stage1 and shape.topk > 1:
                return "vLLM weights a layer's input by the router only at top-k 1"
            if shape.global_experts > MOST_EXPERTS:
                return f"vLLM sorts at most {MOST_EXPERTS} experts, not {shape.global_experts}"
        return super().refusal(shape)


DIALECT = VllmDialect()
