"""The plain CSV of winners: the format of any backend that brings none of its own."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from moetune.kernels import shapes
from moetune.kernels.backends.formats import (
    Export,
    ExportRequest,
    Format,
    Importable,
    Measured,
    TableFile,
)
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table import (
    OWN_FMOE_HEADER,
    PARAMS_COLUMN,
    ROUTER_FILE_NAME,
    ROUTER_HEADER,
    TableRow,
)
from moetune.kernels.table.faults import Fault
from moetune.kernels.table.form_audit import form_faults
from moetune.kernels.table.row_audit import duplicate_keys, unreached_tokens
from moetune.kernels.table.writing import Row, csv_bytes

# As AITER's tuner counts them for `bw`: fp4 is one byte, like every dtype that is not named.
_BYTES = {shapes.BF16: 2, shapes.FP16: 2, shapes.INT4: 0.5}


class TableOwner(Protocol):
    """What a plain table needs of its backend's `Dialect`."""

    name: ClassVar[str]

    def owns(self, row: TableRow) -> bool: ...

    def bucket(self, token: int) -> int: ...


class PlainTable(Format):
    """One row a key, in the columns of `tuned_fmoe.csv` or `tuned_router.csv`.

    A last column holds the candidates' `params` as JSON, if any row has some.
    """

    takes_merge = True
    imports = True

    def __init__(self, dialect: TableOwner, kind: str) -> None:
        self.dialect, self.kind = dialect, kind
        is_router = kind == RouterShape.kind
        self.name = "router" if is_router else "tuned_fmoe"
        self.file_name = ROUTER_FILE_NAME if is_router else "tuned_fmoe.csv"
        self.header = ROUTER_HEADER if is_router else OWN_FMOE_HEADER
        self.kernels = f"the {dialect.name} backend's kernels"
        self.install = (
            f"{{path}} lists the {dialect.name} backend's winners. "
            "That backend names no engine which reads it, so there is nothing to install."
        )

    def write(self, request: ExportRequest) -> Export:
        rows: dict[tuple[Any, ...], Row] = {}
        for winner in request.winners:
            key = (winner.device.arch, winner.device.cu_num, *winner.shape.key().values())
            rows[key] = fmoe_cells(winner) if self.kind == MoeShape.kind else _common_cells(winner)
        for table in (*request.imports, *map(self._merged_rows, request.merge)):
            for row in filter(self.takes, table):
                rows.setdefault(row.lookup_key(), self._merged_cells(row))
        has_params = any(row[PARAMS_COLUMN] != "{}" for row in rows.values())
        header = [*self.header, PARAMS_COLUMN] if has_params else self.header
        content = csv_bytes(map(rows.__getitem__, sorted(rows, key=layer_order)), header)
        return Export({self.file_name: content}, self.install)

    def recognises(self, file: TableFile) -> bool:
        """Whether most rows name this backend's kernels. The first row breaks a tie."""
        try:
            rows, _ = file.csv.tuned_rows()
        except InputError:
            return False
        votes = [self.owns(row) for row in rows]
        return bool(votes) and 2 * sum(votes) + votes[0] > len(votes)

    def owns(self, row: TableRow) -> bool:
        return self.dialect.owns(row)

    def importable(self, file: TableFile) -> Importable:
        """The rows that can serve a call. Storing any other would put it into exports."""
        rows, skipped = file.csv.tuned_rows()
        dead = (*duplicate_keys(rows), *unreached_tokens(rows, self.dialect.bucket))
        reasons = {fault.line: fault.message for fault in dead}
        live = []
        for row in rows:
            if reason := reasons.get(row.line) or self.why_not_imported(row):
                skipped.append(InputError(reason, line=row.line, source=file.name))
            else:
                live.append(row)
        return Importable(live, skipped=sorted(skipped, key=lambda fault: fault.line or 0))

    def why_not_imported(self, row: TableRow) -> str | None:
        foreign = None if self.owns(row) else f"is no row for {self.kernels}"
        return self.why_unlaunchable(row) or foreign

    def audit(self, file: TableFile) -> Iterator[Fault]:
        rows, _ = file.csv.tuned_rows()
        yield from form_faults(file.csv, file.content)
        yield from duplicate_keys(rows)
        yield from unreached_tokens(rows, self.dialect.bucket)

    def takes(self, row: TableRow) -> bool:
        """Whether a merged table's row may join this one."""
        return row.shape.kind == self.kind

    def _merged_rows(self, file: TableFile) -> Iterable[TableRow]:
        rows, faults = file.csv.tuned_rows()
        if faults:
            raise faults[0]
        for row in rows:
            if not self.takes(row):
                reason = f"only {self.kind} rows for {self.kernels} can join this table"
                raise InputError(reason, line=row.line, source=file.name)
        return rows

    def _merged_cells(self, row: TableRow) -> Row:
        return {
            **{column: row.cells.get(column) or 0 for column in self.header},
            **row.shape.key(),
            "gfx": row.gfx,
            "kernelName2": row.candidate.kernel_name2,
            PARAMS_COLUMN: json.dumps(dict(row.candidate.params)),
        }


def layer_order(key: Sequence[Any]) -> tuple[Any, ...]:
    """Sorts lookup keys by device, then layer by layer, and by token count within each."""
    return key[:2], key[3:], key[2]


def fmoe_cells(winner: Measured) -> dict[str, Any]:
    """Every column of `tuned_fmoe.csv`. No number is blank: what was not measured is 0."""
    shape, params = winner.shape, dict(winner.candidate.params)
    assert isinstance(shape, MoeShape)
    cells = _common_cells(winner)
    us1, us2, *_ = (*winner.stage_us, 0, 0)
    one_stage = not winner.candidate.kernel_name2
    # The check is of the layer's output, so its error goes to the stage that writes it.
    error = f"{winner.error or 0:.1%}"
    tflops, bw = _throughput(shape, cells["us"])
    return {
        **cells,
        "us1": round(float(us1), 4),
        "err1": error if one_stage else "0.0%",
        "us2": round(float(us2), 4),
        "err2": "0.0%" if one_stage else error,
        "run_1stage": int(params.get("run_1stage", one_stage)),
        "xbf16": int(params.get("xbf16", 0)),
        "flat": int(params.get("flat", 0)),
        "tflops": tflops,
        "bw": bw,
    }


def _common_cells(winner: Measured) -> dict[str, Any]:
    device = winner.device
    return {
        "gfx": device.arch,
        "cu_num": device.cu_num,
        **winner.shape.key(),
        **winner.candidate.columns(),
        "use_non_temporal_load": int(winner.candidate.use_non_temporal_load),
        PARAMS_COLUMN: json.dumps(dict(winner.candidate.params)),
        "us": round(winner.us, 4),
    }


def _throughput(shape: MoeShape, us: float) -> tuple[float, float]:
    """TFLOP/s and GB/s by the formulas of AITER's tuner, which counts every expert as read."""
    if not us:
        return 0.0, 0.0
    weights = shape.model_dim * shape.inter_dim * (3 if shape.use_g1u1 else 2)
    in_and_out = _BYTES.get(shape.q_dtype_a, 1) + _BYTES[shape.dtype]
    moved = shape.token * shape.model_dim * in_and_out
    moved += shape.expert * weights * _BYTES.get(shape.q_dtype_w, 1)
    flops = 2 * shape.token * shape.topk * weights
    return round(flops / (us * 1e6), 2), round(moved / (us * 1e3), 2)
