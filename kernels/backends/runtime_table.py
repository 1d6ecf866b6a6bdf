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
        "moetune.kernels.runtime.grounded_top2 and route read this table. "
        "Install it with: export MOETUNE_CONFIG_ROUTER={path}"
    ),
}
MIXED = "AITER's kernel names are mixed with moetune's, and neither engine can launch the other's"


class RuntimeTable(PlainTable):
    def __init__(self, dialect: Dialect, kind: str) -> None:
        super().__init__(dialect, kind)
        self.install, self.kernels = INSTALL[kind], "moetune's own kernels"
        if dialect.needs_gpu and kind == MoeShape.kind:
            switches = (
                f"{engine.plugin_variable}=1 makes {engine.title} serve with these kernels. "
                for engine in serving_engines().values()
                if engine.plugin_variable
            )
            self.install = "".join(switches) + self.install

    def owns(self, row: TableRow) -> bool:
        return row.shape.kind == RouterShape.kind or is_own(row.candidate.kernel_name1)

    def takes(self, row: TableRow) -> bool:
        return super().takes(row) and is_own(row.candidate.kernel_name1)

    def audit(self, file: TableFile) -> Iterator[Fault]:
        yield from super().audit(file)
        for row in file.csv.tuned_rows()[0]:
            one_kernel = runs_in_one_stage(row) or row.shape.kind == RouterShape.kind
            yield from cell_faults(row, one_kernel=one_kernel, flags={})
            if not all(map(is_own, names := kernel_names(row))):
                yield error(row.line, MIXED)
            elif names:
                yield from _launch_faults(row)


def _launch_faults(row: TableRow) -> Iterator[Fault]:
    """What the runtime would refuse when a call first reaches the row."""
    on_cpu = row.candidate.kernel_name1.startswith(cpu.PREFIX)
    try:
        if isinstance(row.shape, MoeShape):
            if not is_blank(row.candidate.kernel_name2):
                (cpu.parse_moe if on_cpu else MoePlan.of)(row.candidate)
        elif on_cpu:
            cpu.parse_router(row.candidate)
        else:
            RouterPlan.of(row.candidate, row.shape)
    except InvalidCandidate as fault:
        yield error(row.line, str(fault))
