"""What `-o` does: check the place before any work, then write there and say how to install."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from moetune.api.cli.options import located
from moetune.api.cli.terminal import notice
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError

if TYPE_CHECKING:
    from moetune.db import Database, Winner
    from moetune.kernels.backends.formats import Export
    from moetune.tuner.sweep import Plan

ROUTER_TABLE = "tuned_router.csv"


def destination(output: str | None, db: Path) -> Path | None:
    """The place that `-o` names, if it can be written. A final slash asks for a folder."""
    from moetune.tuner.results.files import check_destination

    if output is None:
        return None
    if output in ("", "-"):
        raise InputError("give a path; `moetune export` writes to stdout", "-o")
    is_database = located(Path(output)) == db
    place = Path(output).expanduser()
    check_destination(place)
    if is_database:
        raise InputError("is the database; write the export elsewhere", source=output)
    if output.endswith("/"):
        if place.exists() and not place.is_dir():
            raise InputError("is a file, not a folder", source=output)
        place.mkdir(parents=True, exist_ok=True)
    return place


def check_for_plan(output: Path, plan: Plan) -> None:
    from moetune.tuner.results.files import check_destination

    check_destination(output, folder=dialect(plan.backend).writes_folder)
    if output.name == ROUTER_TABLE and any(shape.kind == "moe" for shape in plan.targets):
        raise InputError(f"{ROUTER_TABLE} is for the routers; name the MoE table", "-o")


def write_sweep(
    database: Database, sweep_id: int, winners: Sequence[Winner], output: Path
) -> None:
    """A sweep's MoE winners in their backend's own format, and its routers beside them."""
    from moetune.db import Selection
    from moetune.tuner.results.export import export

    this_sweep = Selection(sweep_id=sweep_id)
    moe = [winner for winner in winners if winner.shape.kind == "moe"]
    # The routers go first, since an engine whose defaults won everywhere has no table to write.
    if len(moe) < len(winners):
        places = _router_places(output, moe[0].target.backend if moe else None)
        for place in places:
            deliver(export(database, "router", this_sweep), place)
        if not places:
            notice(f"For the routers: moetune export --format router --sweep {sweep_id}")
    if moe:
        patched = any(winner.patched for winner in moe)
        deliver(export(database, None, this_sweep, patched=patched), output)


def _router_places(output: Path, moe_backend: str | None) -> list[Path]:
    from moetune.tuner.results.files import is_stream

    if is_stream(output):
        return [] if moe_backend else [output]
    if output.is_dir() and not (moe_backend and dialect(moe_backend).writes_folder):
        return [output / ROUTER_TABLE]
    beside = output.parent / ROUTER_TABLE
    # With no MoE rows the name is free for the routers too, unless it is an MoE table's name.
    is_free = not moe_backend and "fmoe" not in output.name and output != beside
    return [beside, output] if is_free else [beside]


def deliver(written: Export, output: Path | None) -> None:
    """Save an export, or print it, and say who reads it and how to install it."""
    from moetune.tuner.results import files

    for warning in written.warnings:
        notice(f"warning: {warning}")
    if output:
        place = files.save(written, output)
        inside = f": {', '.join(written.files)}" if written.folder or place != output else ""
        notice(f"Wrote {output}{inside}")
        notice(written.install_line(shlex.quote(str(place.absolute()))))
        return
    if len(written.files) > 1:
        raise InputError(f"this export has {len(written.files)} files; give a folder with -o")
    ((name, content),) = written.files.items()
    sys.stdout.buffer.writelines(files.pieces(content))
    sys.stdout.buffer.flush()
    if written.folder:
        notice(f"Save it in a folder under exactly this name: {name}")
    notice(written.install_line("/path/to/" + ("folder" if written.folder else name)))
