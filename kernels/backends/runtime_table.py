"""The tables that `moetune.kernels.runtime` reads, for the `triton` and `cpu` backends."""

from collections.abc import Iterator

from moetune.kernels.backends.engines import serving_engines
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.plain_table import PlainTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.cpu import variants as cpu
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.router.variants import RouterPlan
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault, error
from moetune.kernels.table.row_audit import (
    NAME_COLUMNS,
    cell_faults,
    is_blank,
    is_own,
    kernel_names,
    runs_in_one_stage,
)

INSTALL = {
    MoeShape.kind: (
        "moetune.kernels.runtime.fused_moe reads this table; AITER cannot. "
        "Install it with: export MOETUNE_CONFIG_FMOE={path}"
    ),
    RouterShape.kind: (
        "moetune.kernels.runtime.grounded_top2 and route read this table, and the vLLM plug-in "
        "its gates. "
        "Install it with: export MOETUNE_CONFIG_ROUTER={path}"
    ),
}
MIXED = "AITER's kernel names are mixed with moetune's, and neither engine can launch the other's"


class RuntimeTable(PlainTable):
    def __init__(self, dialect: Dialect, kind: str) -> None:
        super().__init__(dialect, kind)
        self.install, self.kernels = INSTALL[kind], "moetune's own kernels"
        self._is_for_gpus = dialect.needs_gpu
        if dialect.needs_gpu and kind == MoeShape.kind:
            switches = (
                f"{engine.plugin_variable}=1 makes {engine.title} serve with these kernels. "
                for engine in serving_engines().values()
                if engine.plugin_variable
            )
            self.install = "".join(switches) + self.install

    def recognises(self, file: TableFile) -> bool:
        """A table that has any row for a GPU is the GPU backend's."""
        return super().recognises(file) and (
            self._is_for_gpus or all(map(self.dialect.owns, file.csv.tuned_rows()[0]))
        )

    def owns(self, row: TableRow) -> bool:
        return row.shape.kind == RouterShape.kind or is_own(row.candidate.kernel_name1)

    def takes(self, row: TableRow) -> bool:
        return super().takes(row) and is_own(row.candidate.kernel_name1)

    def audit(self, file: TableFile) -> Iterator[Fault]:
        yield from super().audit(file)
        for row in file.csv.tuned_rows()[0]:
            one_kernel = runs_in_one_stage(row) or row.shape.kind == RouterShape.kind
            yield from cell_faults(row, one_kernel=one_kernel, flags={})
            if reason := _launch_fault(row):
                yield error(row.line, reason)

    def why_unlaunchable(self, row: TableRow) -> str | None:
        needed = NAME_COLUMNS[: 1 if row.shape.kind == RouterShape.kind else 2]
        blank = (name for name in needed if is_blank(row.cells.get(name, "")))
        return next((f"{name} is blank" for name in blank), None) or _launch_fault(row)

    def why_not_imported(self, row: TableRow) -> str | None:
        if self._is_for_gpus and row.gfx == "cpu":
            return "is for the CPU, and the table's other rows are for GPUs"
        return super().why_not_imported(row)


def _launch_fault(row: TableRow) -> str | None:
    """What the runtime would refuse when a call first reaches a row with no blank name."""
    if not all(map(is_own, names := kernel_names(row))):
        return MIXED
    on_cpu = row.candidate.kernel_name1.startswith(cpu.PREFIX)
    try:
        if isinstance(row.shape, MoeShape):
            if not is_blank(row.candidate.kernel_name2):
                (cpu.parse_moe if on_cpu else MoePlan.of)(row.candidate)
        elif on_cpu:
            cpu.parse_router(row.candidate)
        elif names:
            RouterPlan.of(row.candidate, row.shape)
    except InvalidCandidate as fault:
        return str(fault)
    return None
