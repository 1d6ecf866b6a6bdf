"""Small AITER tables, and a way to read an export."""

import csv
import io

from moetune.db import Selection
from moetune.kernels.shapes import MoeShape
from moetune.tuner.formats.export import export

SHAPE = MoeShape(16, 7168, 256, 257, 9)
CK1, CK2 = (f"moe_ck2stages_gemm{n}_256x32x64x128_1x4_TypeCast_v1" for n in (1, 2))
ONE_STAGE = "_ZN5aiter47fmoe_bf16_blockscaleBf16_g1u1_vs_pf2_silu_32x128E"


def row(**changes):
    """The cells of AITER's oldest header. None takes a column away."""
    cells = {
        "cu_num": 256,
        **SHAPE.key(),
        "block_m": 32,
        "ksplit": 0,
        "us1": 6.5,
        "kernelName1": CK1,
        "err1": "0.0%",
        "us2": 3.5,
        "kernelName2": CK2,
        "err2": "1.3%",
        "us": 10.0,
        "run_1stage": 0,
        "tflops": 1.5,
        "bw": 2.5,
        **changes,
    }
    return {column: cell for column, cell in cells.items() if cell is not None}


def table(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def exported(database, filters=None, **options):
    """The rows of the export, and the export itself."""
    written = export(database, "tuned_fmoe", filters or Selection(), **options)
    text = written.files["tuned_fmoe.csv"].decode()
    return list(csv.DictReader(io.StringIO(text))), written


def column(rows, name):
    return [row[name] for row in rows]
