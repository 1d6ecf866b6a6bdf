import errno
import io
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.table.writing import replacing
from moetune.tuner.formats import files, manifest

TABLE = Export({"tuned_fmoe.csv": b"new"}, "")
FOLDER = Export({"b.json": b"2", "a.json": b"1"}, "", folder=True)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def filling_the_disk():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "table.csv"
    path.write_bytes(b"old")
    with pytest.raises(MoetuneError, match="No space left"):
        files.save(Export({"table.csv": filling_the_disk()}, ""), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_link_stays_a_link_and_its_file_keeps_its_mode(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(0o640)
    link.symlink_to(real)
    files.save(TABLE, link)
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_table_goes_into_a_folder_under_its_own_name(tmp_path):
    assert files.save(TABLE, tmp_path).read_bytes() == b"new"
    assert (tmp_path / "tuned_fmoe.csv").exists()


def test_files_that_are_found_by_name_need_a_folder(tmp_path):
    folder = files.save(FOLDER, tmp_path / "new" / "configs")
    assert sorted(path.name for path in folder.iterdir()) == ["a.json", "b.json"]
    with pytest.raises(InputError, match="give a folder"):
        files.save(FOLDER, tmp_path / "configs.json")


def test_an_archive_holds_no_date():
    entries = zipfile.ZipFile(io.BytesIO(files.zipped(FOLDER))).infolist()
    assert [(entry.filename, entry.date_time[0]) for entry in entries] == [
        ("a.json", 1980),
        ("b.json", 1980),
    ]


def test_no_file_name_leads_out_of_the_folder(tmp_path):
    with pytest.raises(MoetuneError, match="no plain name"):
        files.save(Export({"../a.json": b"1"}, "", folder=True), tmp_path / "configs")
    assert not list(tmp_path.iterdir())


def test_the_next_write_removes_a_killed_writers_draft_and_no_live_one(tmp_path):
    script = (
        "import os, pathlib, sys; from moetune.kernels.table.writing import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.csv"], check=False)
    (abandoned,) = tmp_path.iterdir()
    (old := tmp_path / ".moetune-of-another-host.tmp").touch()
    (recent := tmp_path / ".moetune-of-a-third-host.tmp").touch()
    os.utime(old, (0, 0))
    with replacing(tmp_path / "b.csv") as live:
        written = files.save(TABLE, tmp_path)
        assert set(tmp_path.iterdir()) == {live, recent, written}
    assert not abandoned.exists()


def export_into(folder, selection, *names):
    said = []
    files.save(Export(dict.fromkeys(names, b"{}"), "", folder=True), folder)
    manifest.record(folder, selection, names, said.append)
    return said


def names_in(folder):
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return found - {manifest.MANIFEST}


def test_only_a_selections_own_stale_files_are_set_aside(tmp_path):
    nested = "configs/triton_3_8_0/b.json"
    export_into(tmp_path, "prod", "a.json", nested, "edited.json", "taken.json", "deleted.json")
    export_into(tmp_path, "staging", "theirs.json", "taken.json")
    (tmp_path / "mine.json").touch()
    (tmp_path / "edited.json").write_text("{ }")
    (tmp_path / "deleted.json").unlink()
    others = {"theirs.json", "taken.json", "mine.json", "edited.json"}

    set_aside, left = export_into(tmp_path, "prod", "a.json")
    assert names_in(tmp_path) == {"a.json", f"{nested}.kept-1", *others}
    assert "b.json.kept-1" in set_aside
    assert "has been edited" in left
    export_into(tmp_path, "prod")
    assert names_in(tmp_path) == {"a.json.kept-1", f"{nested}.kept-1", *others}


@pytest.mark.parametrize("name", ["../outside", "{outside}"])
def test_a_manifest_reaches_nothing_outside_its_folder(tmp_path, name):
    (outside := tmp_path / "outside").write_bytes(b"{}")
    export_into(folder := tmp_path / "tuned", "prod", "a.json")
    listing = folder / manifest.MANIFEST
    listing.write_text(listing.read_text().replace("a.json", name.format(outside=outside)))
    export_into(folder, "prod")
    assert outside.exists()


def test_a_damaged_manifest_is_reported_and_written_anew(tmp_path):
    (tmp_path / manifest.MANIFEST).write_text("[1")
    assert "is damaged" in export_into(tmp_path, "prod", "a.json")[0]
    assert "set aside" in export_into(tmp_path, "prod")[0]


def test_a_second_table_lies_beside_the_first_and_is_emptied_when_it_has_no_rows(tmp_path):
    path, second = tmp_path / "r1.csv", tmp_path / "r1_second.csv"
    without = replace(TABLE, spare_files={"second.csv": "header"})
    files.save(without, path)
    assert not second.exists()
    files.save(replace(TABLE, files={**TABLE.files, "second.csv": b"rows"}), path)
    assert second.read_bytes() == b"rows"
    files.save(without, path)
    assert second.read_bytes() == b"header"
