"""Shape lists and tuned tables in CSV: their columns, and the one reader of them."""

from moetune.kernels.table.reader import Record, Table, read_rows, read_table
from moetune.kernels.table.rows import (
    FMOE_HEADER,
    LIMIT_TAG,
    MOE_COLUMNS,
    OWN_FMOE_HEADER,
    OWN_KERNEL_PREFIX,
    PARAMS_COLUMN,
    ROUTER_COLUMNS,
    ROUTER_HEADER,
    TUNED_COLUMNS,
    Cells,
    TableRow,
    flag,
    parse_row,
    parse_shape,
    shape_kind,
    whole_number,
)

__all__ = [
    "FMOE_HEADER",
    "LIMIT_TAG",
    "MOE_COLUMNS",
    "OWN_FMOE_HEADER",
    "OWN_KERNEL_PREFIX",
    "PARAMS_COLUMN",
    "ROUTER_COLUMNS",
    "ROUTER_HEADER",
    "TUNED_COLUMNS",
    "Cells",
    "Record",
    "Table",
    "TableRow",
    "flag",
    "parse_row",
    "parse_shape",
    "read_rows",
    "read_table",
    "shape_kind",
    "whole_number",
]
