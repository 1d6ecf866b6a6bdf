"""The installed vLLM's Triton MoE, measured through its `fused_experts`."""

from collections.abc import Collection

from moetune.kernels import buckets
from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.json_configs.configs import TOKENS, is_grouped
from moetune.kernels.backends.json_configs.logs import ConfigLines
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.backends.protocol import Dialect, Runner, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.engines import NAMINGS
from moetune.kernels.engines.vllm import ENGINE
from moetune.kernels.engines.vllm.file_names import NAMING, device_name, file_name
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import TableRow

MOST_EXPERTS = 992


class VllmDialect(Dialect):
    name = "vllm"
    can_be_deterministic = True
    runner_path = "moetune.kernels.engines.vllm.backend.runner:VllmRunner"
    quants = (
        "bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor",
        "int8_token", "int4_w", "int8_w",
    )  # fmt: skip
    other_blocks = True
    sparse_columns = ("zero_points",)
    activations = (*Dialect.activations, "relu2")
    environment = ("VLLM_TUNED_",)
    engines = ("vllm",)
    columns_not_in_file_name = ("model_dim", "topk")
    default_tokens = TOKENS
    compiles = "by_stage"

    def runner(self, settings: Settings) -> Runner:
        if not ENGINE.is_installed():
            raise BackendUnavailable("vllm is not installed")
        return super().runner(settings)

    def formats(self) -> list[Format]:
        from moetune.kernels.engines.vllm.backend.files import VllmFormat

        return [VllmFormat()]

    def log_lines(self) -> LogLines:
        return ConfigLines(NAMING, NAMINGS)

    def table_key(self, shape: Shape) -> Shape:
        if not isinstance(shape, MoeShape) or shape.quant not in self.quants:
            return shape
        return file_name(shape, "").layer().with_token(shape.token)

    def is_for(self, row: TableRow, device: Device) -> bool:
        return device_name(row.device_name) == device_name(device.name)

    def candidate_of(self, row: TableRow) -> Candidate | None:
        return row.candidate if row.candidate.kernel_name1 else None

    def bucket(self, token: int) -> int:
        return token

    def serving_bucket(self, token: int, tuned: Collection[int]) -> int | None:
        return buckets.nearest_bucket(token, tuned)

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        """The Triton backend pads no width; only the FP8 flavour follows the device."""
        return shape.with_fp8_of(arch) if isinstance(shape, MoeShape) and arch else shape

    def refusal(self, shape: Shape) -> str | None:
        if isinstance(shape, MoeShape):
            if shape.activation == "swiglu" and not shape.use_g1u1:
                return "the vllm backend lacks an ungated swiglu"
            if shape.activation == "relu2" and shape.use_g1u1:
                return "the vllm backend lacks a gated relu2"
            if is_grouped(shape) and shape.doweight_stage1 and shape.topk > 1:
                return "vLLM weights a layer's input by the router only at top-k 1"
            if shape.global_experts > MOST_EXPERTS:
                return f"vLLM sorts at most {MOST_EXPERTS} experts, not {shape.global_experts}"
        return super().refusal(shape)


DIALECT = VllmDialect()
