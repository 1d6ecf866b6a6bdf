"""Stored winners as the plain values that a backend's formats take."""

from collections.abc import Sequence
from itertools import groupby

from moetune.db import Database, Origin, Selection, Winner
from moetune.kernels.backends.formats import ExportRequest, Measured


def export_request(
    database: Database,
    filters: Selection,
    winners: Sequence[Winner],
    imported: Sequence[Winner],
    shipped: bool,
) -> ExportRequest:
    """The winners, with the imported rows and the engine's shipped table to write beside them."""
    own = [winner for winner in winners if winner.origin is Origin.MEASURED]
    tables = groupby(imported, lambda row: row.import_id)
    sweeps = sorted({w.sweep_id for w in own if w.sweep_id is not None}, reverse=True)
    shipped_tables = filter(None, map(database.sweeps.shipped_table, sweeps if shipped else ()))
    architectures = frozenset(winner.target.device.arch for winner in own)
    return ExportRequest(
        winners=list(map(measured, own)),
        imports=[[row.row for row in table] for _, table in tables],
        shipped_table=next(shipped_tables, None),
        cu_num=filters.cu_num,
        architectures=architectures if filters.device else None,
    )


def measured(winner: Winner) -> Measured:
    return Measured(
        winner.shape,
        winner.candidate,
        winner.target.device,
        winner.us or 0.0,
        winner.stage_us,
        winner.error,
        winner.is_default,
        winner.layer_notes,
    )
