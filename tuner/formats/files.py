"""Puts an export on disk, whole or not at all, or packs it into one archive."""

import io
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from moetune.kernels.backends.formats import COPIES, Content, Export, own_files
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.table.writing import replacing
from moetune.tuner.formats import kept_copies


def pieces(content: Content) -> Iterable[bytes]:
    return [content] if isinstance(content, bytes) else content


def zipped(export: Export) -> bytes:
    """The files in an archive that holds no date, so that equal files give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(export.files):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, b"".join(pieces(export.files[name])))
    return buffer.getvalue()


def as_one_file(export: Export) -> Content:
    return zipped(export) if export.folder else next(iter(export.files.values()))


def save(
    export: Export,
    path: Path,
    *,
    in_folder: bool = False,
    notice: Callable[[str], None] = lambda _: None,
) -> Path:
    """Write to a file, a folder or a `.zip`. Returns where the engine must be pointed.

    A table that would lose keys is kept beside its replacement, and `notice` is told where.
    """
    for name in export.files:
        if not stays_inside(name):
            raise MoetuneError(f"the export names a file {name!r}, which is no plain name")
    in_folder = in_folder or path.is_dir()
    contents: dict[Path, Content]
    old_copies: set[Path] = set()
    if is_archive(path, in_folder=in_folder):
        contents, place = {path: zipped(export)}, path.with_suffix("")
    elif export.folder:
        check_destination(path, folder=not in_folder)
        _make_folder(path)  # An export with no files still needs a place to point the engine at.
        contents, place = {path / name: content for name, content in export.files.items()}, path
        old_copies = _engines_own_files(path) if COPIES in export.files else set()
    else:
        place = path / next(iter(export.files)) if in_folder else path
        contents = _tables_at(export, place)
    for file, content in contents.items():
        if said := _replace(file, content, is_table=export.is_table, keep=file not in old_copies):
            notice(said)
    for stale in old_copies - contents.keys():  # It could hide the tuned file of its name.
        with suppress(OSError):
            stale.unlink()
    return place


def is_archive(path: Path, *, in_folder: bool) -> bool:
    return path.suffix == ".zip" and not in_folder


def check_destination(path: Path, *, folder: bool = False) -> None:
    """Refuse a place that cannot be written, before any work is spent on what goes there."""
    try:
        names_a_file = not path.is_dir() and (path.exists() or path.suffix in (".csv", ".json"))
        if folder and names_a_file and path.suffix != ".zip":
            reason = "the engine finds these files by their names, so give a folder or NAME.zip"
            raise InputError(reason, source=str(path))
        if is_stream(path) or (path.is_dir() and os.access(path, os.W_OK)):
            return
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot be written: {nearest} is not a folder", source=str(path))
        if path.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError("cannot be written: permission denied", source=str(path))
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", source=str(path)) from None


def is_stream(path: Path) -> bool:
    """Whether the path is a device or a pipe, such as /dev/stdout, which a rename destroys."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _tables_at(export: Export, place: Path) -> dict[Path, Content]:
    """An export's first table at `place`, and its others beside that, unless it is a stream."""
    (_, first), *others = export.files.items()
    contents = {place: first}
    if not is_stream(place):
        for name, text in export.spare_files.items():
            if (spare := Path(export.place_of(name, str(place)))).exists():
                contents[spare] = text.encode()
        contents |= {Path(export.place_of(name, str(place))): each for name, each in others}
    return contents


def _engines_own_files(folder: Path) -> set[Path]:
    """An earlier export's unchanged copies of the engine's files, and its list of them."""
    paths = [folder / COPIES, *(folder / COPIES).parent.glob("*/*.json")]
    try:
        found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError:
        return set()
    return {folder / name for name in found.keys() - own_files(found)}


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MoetuneError(f"cannot write {path}: {error.strerror}") from error


def stays_inside(name: str) -> bool:
    """Whether a name such as `configs/a.json` leads to a file within its folder."""
    return all(part not in ("", ".", "..") for part in name.split("/"))


def _replace(path: Path, content: Content, *, is_table: bool, keep: bool) -> str | None:
    """Write one file atomically. Returns a notice if a copy of the old file was kept."""
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                stream.writelines(pieces(content))
            return None
        target, said = path.resolve(), None
        if isinstance(content, bytes) and _holds(target, content):
            return None
        with replacing(target) as draft:
            with draft.open("wb") as file:
                file.writelines(pieces(content))
            if target.exists():
                shutil.copymode(target, draft)
                if keep and (loss := kept_copies.loss(target, draft, is_table=is_table)):
                    said = f"The old {path} {loss}, so it is kept as {kept_copies.keep(target)}"
    except OSError as error:
        raise MoetuneError(f"cannot write {path}: {error.strerror}") from error
    return said


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
