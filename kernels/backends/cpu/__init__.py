"""A blocked MoE and router in plain torch: the backend for a machine with no GPU."""

from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.cpu import variants
from moetune.kernels.table import TableRow


class CpuDialect(Dialect):
    name = "cpu"
    can_be_deterministic = True
    runner_path = "moetune.kernels.backends.cpu.runner:CpuRunner"
    quants = (
        *("bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor"),
        *("mxfp4", "mxfp4_w", "nvfp4_w", "int4_w"),
    )
    other_blocks = True
    sparse_columns = ("zero_points",)
    activations = (*Dialect.activations, "relu2")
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
            return variants.in_fixed_order(candidate)
        except InvalidCandidate:  # A router has no twin, and the runner refuses anything else.
            return candidate


DIALECT = CpuDialect()
