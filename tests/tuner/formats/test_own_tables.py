"""Importing the tables that moetune itself writes."""

from pathlib import Path

import pytest

from moetune.db import Selection
from moetune.kernels import runtime
from moetune.kernels.table import read_table
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best

SHIPPED = Path(runtime.__file__).with_name("shipped")
HEADER, ROW = (SHIPPED / "tuned_fmoe.csv").read_text().splitlines()[:2]
CPU_KERNELS = {
    "kernelName1": "moetune_cpu_moe1_loop_n128",
    "kernelName2": "moetune_cpu_moe2_loop_n128_reduce",
}


def row(**changes):
    return ",".join(
        map(str, (dict(zip(HEADER.split(","), ROW.split(","), strict=True)) | changes).values())
    )


def cells_by_key(content):
    rows, _ = read_table(content).tuned_rows()
    return {each.lookup_key(): each.cells for each in rows}


@pytest.mark.parametrize(
    ("name", "format_name"), [("tuned_fmoe.csv", "tuned_fmoe"), ("tuned_router.csv", "router")]
)
def test_a_table_comes_back_cell_for_cell_and_answers_lookups(database, name, format_name):
    content = (SHIPPED / name).read_bytes()
    imported = import_table(database, name, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    assert (imported.skipped, imported.errors) == ((), ())

    written = export(database, format_name, Selection(backend="triton"))
    assert cells_by_key(written.files[name]) == cells_by_key(content)
    first = read_table(content).tuned_rows()[0][0]
    found = find_best(database, Selection(kind=first.shape.kind), first.shape.key())
    assert found.candidate == first.candidate


def test_a_row_that_could_never_serve_is_skipped_by_line(database):
    rows = [
        row(),
        row(us=1),
        row(token=3),
        row(token=2**14, kernelName1="moetune_moe1_misspelt"),
        row(token=2**13, kernelName2=""),
        row(gfx="cpu", cu_num=0, **CPU_KERNELS),
    ]
    imported = import_table(database, "mine.csv", "\n".join([HEADER, *rows]))
    assert (imported.rows, [fault.line for fault in imported.skipped]) == (1, [3, 4, 5, 6, 7])
    assert export(database, None, Selection()).files["tuned_fmoe.csv"].decode().split() == [
        HEADER,
        ROW,
    ]


def test_a_table_for_the_cpu_is_the_cpu_backends(database):
    import_table(database, "demo.csv", f"{HEADER}\n{row(gfx='cpu', cu_num=0, **CPU_KERNELS)}")
    assert [each.backend for each in database.imports.newest_first()] == ["cpu"]
