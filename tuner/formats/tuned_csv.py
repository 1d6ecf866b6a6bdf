"""`tuned_fmoe.csv` and `tuned_router.csv` for moetune's own kernels, and the cells of a row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from moetune.db import Winner
from moetune.kernels import shapes
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import OWN_FMOE_HEADER, OWN_KERNEL_PREFIX, ROUTER_HEADER
from moetune.tuner.best import row_key
from moetune.tuner.formats.protocol import Export, ExportRequest
from moetune.tuner.sources.tables import read_table

Row = Mapping[str, Any]

# As AITER's tuner counts them for `bw`: fp4 is one byte, like every dtype that is not named.
_BYTES = {shapes.BF16: 2, shapes.FP16: 2, shapes.INT4: 0.5}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_fmoe(request: ExportRequest) -> Export:
    content, warnings = _own_table(request, OWN_FMOE_HEADER, fmoe_cells)
    install = (
        "moetune.kernels.runtime.fused_moe reads this table; AITER cannot. "
        "Install it with: export MOETUNE_CONFIG_FMOE={path}"
    )
    return Export({"tuned_fmoe.csv": content}, install, warnings)


def write_router(request: ExportRequest) -> Export:
    content, warnings = _own_table(request, ROUTER_HEADER, _common_cells)
    install = (
        "moetune.kernels.runtime.grounded_top2 and route read this table. "
        "Install it with: export MOETUNE_CONFIG_ROUTER={path}"
    )
    return Export({"tuned_router.csv": content}, install, warnings)


def fmoe_cells(winner: Winner) -> dict[str, Any]:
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


def csv_bytes(rows: Iterable[Row], header: Sequence[str]) -> bytes:
    """Rows as CSV, in which a spreadsheet finds no formula. A missing cell is blank."""
    import pandas as pd  # Slow to import, and most commands never get here.

    cells = [[inert(row.get(name)) for name in header] for row in rows]
    frame = pd.DataFrame(cells, columns=list(header), dtype=object)
    return frame.to_csv(index=False, lineterminator="\n").encode(errors="replace")


def inert(cell: object) -> object:
    """The cell, after an apostrophe if a spreadsheet would take it for a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return cell
    try:
        float(cell.removesuffix("%"))
    except ValueError:
        return f"'{cell}"
    return cell


def _own_table(
    request: ExportRequest, header: Sequence[str], cells: Callable[[Winner], Row]
) -> tuple[bytes, tuple[str, ...]]:
    """One row per key: the newest winner's, else that of the first merged table to have one."""
    newest: dict[tuple[Any, ...], Winner] = {}
    warnings = []
    for winner in request.winners:
        kept = newest.setdefault(row_key(winner)[1:], winner).target.device.name
        if kept != winner.target.device.name:
            warnings.append(
                f"a table cannot tell {kept} from {winner.target.device.name}; where both are "
                "tuned, the newest is written. Choose one with the device filter"
            )
    rows = {key: cells(winner) for key, winner in newest.items()}
    for name, content in request.merge:
        for key, row in _merged_rows(name, content, request.filters.kind, header):
            rows.setdefault(key, row)
    # Layer by layer, and by token count within each.
    order = sorted(rows, key=lambda key: (key[:2], key[3:], key[2]))
    return csv_bytes(map(rows.__getitem__, order), header), tuple(dict.fromkeys(warnings))


def _merged_rows(
    name: str, content: bytes, kind: str | None, header: Sequence[str]
) -> Iterable[tuple[tuple[Any, ...], Row]]:
    rows, faults = read_table(content, name).tuned_rows()
    if faults:
        raise faults[0]
    for row in rows:
        if row.shape.kind != kind or not row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX):
            reason = f"only {kind} rows for moetune's own kernels can join this table"
            raise InputError(reason, line=row.line, source=name)
        cells = {column: row.cells.get(column) or 0 for column in header}
        cells |= {**row.shape.key(), "gfx": row.gfx, "kernelName2": row.candidate.kernel_name2}
        yield (row.gfx, row.cu_num, *row.shape.key().values()), cells


def _common_cells(winner: Winner) -> dict[str, Any]:
    device = winner.target.device
    return {
        "gfx": device.arch,
        "cu_num": device.cu_num,
        **winner.shape.key(),
        **winner.candidate.columns(),
        "use_non_temporal_load": int(winner.candidate.use_non_temporal_load),
        "us": round(winner.us or 0.0, 4),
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
