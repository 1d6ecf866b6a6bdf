"""Records which export wrote each file of a folder, and sets aside those that no longer serve.

An engine loads whatever it finds in its folder, so a withdrawn file has to go. The folder may
also hold other exports' files and the user's own, which have to stay.
"""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path

from moetune.kernels.errors import MoetuneError
from moetune.kernels.table.writing import replacing
from moetune.tuner.formats import kept_copies
from moetune.tuner.formats.files import stays_inside

# It has no suffix, so that nothing takes it for a table.
MANIFEST = ".moetune-exports"

_Entries = dict[str, dict[str, str]]  # each file's `selection` and `sha256`, by its name


def record(
    folder: Path, selection: str, names: Collection[str], notice: Callable[[str], None]
) -> None:
    """Note the files that `selection` has just written, and set aside its earlier ones."""
    try:
        earlier = _read(folder, notice)
        entries = {n: each for n, each in earlier.items() if each["selection"] != selection}
        for name in sorted(earlier.keys() - entries.keys() - set(names)):
            _set_aside(folder / name, earlier[name]["sha256"], notice)
        for name in names:
            entries[name] = {"selection": selection, "sha256": _digest(folder / name)}
        if entries != earlier:
            with replacing(folder / MANIFEST) as draft:
                draft.write_text(json.dumps(entries, indent=1, sort_keys=True))
    except OSError as error:
        raise MoetuneError(f"cannot write to {folder}: {error.strerror}") from error


def _set_aside(path: Path, digest: str, notice: Callable[[str], None]) -> None:
    if not path.is_file():
        return
    if _digest(path) == digest:
        kept = kept_copies.keep(path)
        path.unlink()
        notice(f"{path} no longer serves, so it is set aside as {kept.name}")
    else:
        notice(f"warning: {path} no longer serves, but it has been edited, so it is left in place")


def _read(folder: Path, notice: Callable[[str], None]) -> _Entries:
    try:
        entries = json.loads((folder / MANIFEST).read_bytes())
        return {
            name: {field: each[field] for field in ("selection", "sha256")}
            for name, each in entries.items()
            if stays_inside(name)
        }
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError):
        notice(f"warning: {folder / MANIFEST} is damaged, so no earlier file is set aside")
        return {}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
