"""What the dialects of the engines' Triton kernels share. Imports no torch."""

from collections.abc import Collection
from typing import ClassVar

from moetune.kernels import buckets
from moetune.kernels.backends.engines import serving_engines
from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.backends.protocol import Dialect, Runner, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.results import Device
from moetune.kernels.shapes import ACTIVATION_COLUMNS, MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS
from moetune.kernels.table import TableRow


class ConfigDialect(Dialect):
    """A backend that is named after its engine, which reads a JSON file for each layer."""

    can_be_deterministic = True
    quants: ClassVar[tuple[str, ...]] = (
        "bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor",
        "int8_token", "int4_w", "int8_w",
    )  # fmt: skip
    other_blocks = True
    sparse_columns = ("zero_points", *ACTIVATION_COLUMNS)
    activations = tuple(ACTIVATIONS)
    columns_not_in_file_name = ("model_dim", "topk")
    default_tokens = TOKENS
    compiles = "by_stage"

    def file_name(self, shape: MoeShape, card: str) -> FileName:
        """The file that the engine asks for to run `shape` on the card of that name."""
        raise NotImplementedError

    def runner(self, settings: Settings) -> Runner:
        if not serving_engines()[self.name].is_installed():
            raise BackendUnavailable(f"{self.name} is not installed")
        return super().runner(settings)

    def table_key(self, shape: Shape) -> Shape:
        if not isinstance(shape, MoeShape) or shape.quant not in self.quants:
            return shape
        name = self.file_name(shape, "")
        return name.layer().with_token(shape.token) if name.quants else shape

    def is_for(self, row: TableRow, device: Device) -> bool:
        shape, cards = row.shape, (row.device_name, device.name)
        return isinstance(shape, MoeShape) and len({self.file_name(shape, c) for c in cards}) == 1

    def candidate_of(self, row: TableRow) -> Candidate | None:
        return row.candidate if row.candidate.kernel_name1 else None

    def bucket(self, token: int) -> int:
        return token

    def serving_bucket(self, token: int, tuned: Collection[int]) -> int | None:
        return buckets.nearest_bucket(token, tuned)

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        """These kernels pad no width; only the FP8 flavour follows the device."""
        return shape.with_fp8_of(arch) if isinstance(shape, MoeShape) and arch else shape
