"""A blocked MoE and router in plain torch: the backend for a machine with no GPU."""

from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.cpu import variants
from moetune.kernels.shapes import ACTIVATION_COLUMNS
from moetune.kernels.specs import ACTIVATIONS, KERNEL_FORMATS
from moetune.kernels.table import TableRow


class CpuDialect(Dialect):
    name = "cpu"
    can_be_deterministic = True
    runner_path = "moetune.kernels.backends.cpu.runner:CpuRunner"
    quants = tuple(name for name in KERNEL_FORMATS if name != "mxfp4_a8")
    other_blocks = True
    sparse_columns = ("zero_points", *ACTIVATION_COLUMNS)
    activations = tuple(ACTIVATIONS)
    kinds = ("moe", "router")
    needs_gpu = False
    compiles = False

    def formats(self) -> list[Format]:
        from moetune.kernels.backends.runtime_table import RuntimeTable

        return [RuntimeTable(self, kind) for kind in self.kinds]

    def owns(self, row: TableRow) -> bool:
        return row.gfx == "cpu"

    def in_fixed_order(self, candidate: Candidate) -> Candidate:
        try:
            return variants.without_atomics(candidate)
        except InvalidCandidate:  # Routers have no atomics, and the runner refuses other names.
            return candidate


DIALECT = CpuDialect()
