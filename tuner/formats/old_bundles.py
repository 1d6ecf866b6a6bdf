"""Reads version 1 of a bundle, from before releases, as the present version."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from moetune.db.arrivals import Row, Section
from moetune.kernels.errors import InputError
from moetune.tuner.formats import bundle_rows

TABLES = {
    **{name: row for name, row in bundle_rows.TABLES.items() if name not in ("benches", "labels")},
    "verdicts": bundle_rows.FirstVerdict,
    "decisions": bundle_rows.FirstDecision,
    "events": bundle_rows.FirstEvent,
}
# A check named these values of its shape, as a JSON list.
_KEY_COLUMNS = (
    "token model_dim inter_dim expert topk act_type dtype "
    "q_dtype_a q_dtype_w q_type use_g1u1 doweight_stage1 grounded"
)


def upgraded(sections: Iterable[Section]) -> Iterator[Section]:
    shapes: dict[str, int] = {}
    starts: dict[int, float] = {}

    def check(row: Row) -> Row:
        if row["key"] not in shapes or row["sweep_id"] not in starts:
            raise InputError("a check has an unknown key or sweep_id")
        place = {"shape_id": shapes[row["key"]], "run": starts[row["sweep_id"]]}
        return {**row, **place, "withdrawn": False}

    for table, rows in sections:
        if table == "shapes":
            rows = list(rows)
            shapes = {_key(row["fields"]): row["id"] for row in rows}
        elif table == "sweeps":
            rows = list(rows)
            starts = {row["id"]: row["created_at"] for row in rows}
        elif table == "verdicts":
            rows = map(check, rows)
        elif table == "decisions":
            added = {"kept_for": None, "withdrawn": False}
            rows = ({**row, **added, "id": number} for number, row in enumerate(rows, 1))
        yield table, rows


def _key(columns: dict[str, Any]) -> str:
    key = [columns.get(name) for name in _KEY_COLUMNS.split()]
    return json.dumps(key, separators=(",", ":"))
