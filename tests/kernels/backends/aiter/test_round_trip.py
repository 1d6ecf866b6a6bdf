"""Import and export of the tables that AITER ships leaves every launch as it was."""

from pathlib import Path

import pytest

from moetune.db import Database
from moetune.tuner.formats.imports import import_table
from tests.kernels.backends.aiter.machine import ARCHITECTURES, CHECKOUT, is_august, needs_aiter
from tests.kernels.backends.aiter.probe import probe, read_cells
from tests.kernels.backends.aiter.tables import exported

SHARED = Path(__file__).parents[5] / "shared/data/aiter_tables"


def tuned_tables(folder):
    return sorted(path for path in folder.rglob("*tuned_fmoe*.csv") if "untuned" not in path.name)


def round_trip(content, database_path):
    with Database(database_path) as database:
        report = import_table(database, "table.csv", content)
        rows, written = exported(database)
    return report, rows, written.files["tuned_fmoe.csv"]


@pytest.mark.skipif(not SHARED.is_dir(), reason="AITER's tables are not beside the checkout")
@pytest.mark.parametrize("path", tuned_tables(SHARED), ids=lambda path: path.name)
def test_every_cell_is_kept_in_order(path, tmp_path):
    report, rows, content = round_trip(path.read_bytes(), tmp_path / "first.db")
    assert not report.skipped
    for before, after in zip(read_cells(path), rows, strict=True):
        assert {name: after.get(name, "") for name in before} == before
        assert after["gfx"] == ARCHITECTURES[int(before["cu_num"])]
    assert round_trip(content, tmp_path / "second.db")[2] == content


@needs_aiter
@pytest.mark.parametrize("cu_num", ARCHITECTURES)
def test_aiter_launches_the_same_from_the_export(cu_num, tmp_path):
    """For the shared tables of this commit, and for all those that come with it."""
    shared = [path for path in tuned_tables(SHARED) if ("2026-03" in path.name) != is_august()]
    shared = [path for path in shared if not path.name.startswith("later")]
    questions = []
    for index, path in enumerate([*shared, *tuned_tables(CHECKOUT / "aiter/configs")]):
        if not read_cells(path, cu_num):
            continue
        report, _, content = round_trip(path.read_bytes(), tmp_path / f"{index}.db")
        export, shapes = tmp_path / f"{index}.csv", tmp_path / f"{index}-shapes.csv"
        export.write_bytes(content)
        damaged = {fault.line for fault in report.skipped}
        assert len(damaged) <= 1  # 856b644b's main table has a row whose cells have shifted
        lines = enumerate(path.read_text().splitlines(keepends=True), 1)
        shapes.write_text("".join(line for number, line in lines if number not in damaged))
        questions += [(path, shapes), (export, shapes)]
    if not questions:
        pytest.skip(f"this AITER ships no row for {cu_num} CUs")
    answers = probe(questions, cu_num)
    for (path, _), before, after in zip(questions[::2], answers[::2], answers[1::2], strict=True):
        assert any(launch["found_row"] for launch in before), path
        assert after == before, path
