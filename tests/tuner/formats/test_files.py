import errno
import io
import zipfile

import pytest

from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.tuner.formats import files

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
