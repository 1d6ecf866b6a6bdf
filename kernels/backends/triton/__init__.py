"""moetune's own Triton kernels, for NVIDIA and AMD GPUs."""

from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.shapes import ACTIVATION_COLUMNS, MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS, KERNEL_FORMATS
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow


class TritonDialect(Dialect):
    name = "triton"
    can_be_deterministic = True
    runner_path = "moetune.kernels.backends.triton.runner:TritonRunner"
    kinds = ("moe", "router")
    has_gates = True
    activations = tuple(ACTIVATIONS)
    quants = tuple(KERNEL_FORMATS)
    other_blocks = True
    sparse_columns = ("zero_points", *ACTIVATION_COLUMNS)
    compiles = "by_stage"
    environment = ("MOETUNE_CONFIG_",)

    def formats(self) -> list[Format]:
        from moetune.kernels.backends.runtime_table import RuntimeTable

        return [RuntimeTable(self, kind) for kind in self.kinds]

    def log_lines(self) -> LogLines:
        from moetune.kernels.backends.triton.logs import PluginLines

        return PluginLines()

    def owns(self, row: TableRow) -> bool:
        is_named = row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX)
        return is_named or row.gfx.startswith("sm_") or not isinstance(row.shape, MoeShape)

    def in_fixed_order(self, candidate: Candidate) -> Candidate:
        try:
            plan = MoePlan.of(candidate)
        except InvalidCandidate:  # A router has no twin, and the runner refuses anything else.
            return candidate
        return candidate if (twin := plan.in_fixed_order()) == plan else twin.candidate()

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        # Our MXFP8 activations are E4M3 on every chip, as the MX standard has them.
        if isinstance(shape, MoeShape) and arch is not None and shape.quant != "mxfp4_a8":
            shape = shape.with_fp8_of(arch)
        return super().engine_shape(shape, arch)


DIALECT = TritonDialect()
