"""What `-o` does: check the place before any work, then write there and say how to install."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moetune.api.cli import streams
from moetune.api.cli.options import located
from moetune.api.cli.terminal import notice
from moetune.kernels import backends
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import counted
from moetune.kernels.table import ROUTER_FILE_NAME
from moetune.tuner.formats import files
from moetune.tuner.formats.table_files import NamedContent, read_tables

if TYPE_CHECKING:
    from moetune.api.schema.sweeps import PlanView, SweepView
    from moetune.api.service.connecting import Operations
    from moetune.db import Selection
    from moetune.kernels.backends.formats import Export

MOST_NAMED = 12


@dataclass(frozen=True)
class Output:
    """Where `-o` writes, and the tables of `--merge`.

    `is_folder` holds for one that exists, and for a name that ends in a slash.
    """

    path: Path
    is_folder: bool
    merge: Sequence[NamedContent] = ()

    @property
    def unfit_backends(self) -> tuple[str, ...]:
        """The backends that `auto` must skip, as they write a folder and this names a CSV."""
        is_csv = self.path.suffix.lower() == ".csv" and not self.is_folder
        return tuple(each.name for each in backends.dialects() if is_csv and each.writes_folder)


def destination(output: str | None, db: Path, merge: Sequence[str] = ()) -> Output | None:
    """The place that `-o` names, if it can be written. Nothing is created yet."""
    if output is None:
        if merge:
            raise InputError("adds rows to the table that -o writes, so give -o too", "merge")
        return None
    if output in ("", "-"):
        raise InputError("give a path; `moetune export` writes to stdout", "-o")
    is_database = located(Path(output)) == db
    place = Path(output).expanduser()
    files.check_destination(place)
    if is_database:
        raise InputError("is the database; write the export elsewhere", source=output)
    if output.endswith("/") and place.exists() and not place.is_dir():
        raise InputError("is a file, not a folder", source=output)
    return Output(place, output.endswith("/") or place.is_dir(), read_tables(merge))


def check_for_plan(output: Output, plan: PlanView) -> None:
    """Refuse, before any GPU time is spent, what the sweep's export would refuse."""
    from moetune.tuner.formats.export import check_merge

    dialect = backends.dialect(plan.backend)
    files.check_destination(output.path, folder=dialect.writes_folder and not output.is_folder)
    kinds = {shape.kind: shape.backend for shape in plan.shapes}
    if output.path.name == ROUTER_FILE_NAME and "moe" in kinds:
        raise InputError(f"{ROUTER_FILE_NAME} is for the routers; name the MoE table", "-o")
    for table in output.merge:
        kind = _kind(table) if len(kinds) > 1 else next(iter(kinds))
        check_merge(kinds[kind], kind, table)
    for kind, place in _places(output, kinds):
        _rows_to_keep(place, kinds[kind], kind)


def write_sweep(operations: Operations, sweep: SweepView, output: Output) -> None:
    """Write a sweep's MoE winners in their backend's format, and its routers beside them."""
    from moetune.db import Selection

    selection = Selection(sweep_id=sweep.id)
    kinds = {winner.kind: winner.backend for winner in sweep.winners}
    places = _places(output, kinds)
    if "router" in kinds and "router" not in dict(places):
        notice(f"For the routers: moetune export --format router --sweep {sweep.id}")
    for kind, place in places:
        export = partial(
            operations.export,
            "router" if kind == "router" else None,
            selection,
            patched=any(winner.patched for winner in sweep.winners if winner.kind == kind),
        )
        merge = [table for table in output.merge if _kind(table) == kind]
        # Only the export itself tells which of a folder's files it replaces.
        is_by_name = kind == "moe" and backends.dialect(kinds[kind]).writes_folder
        names = export(merge=merge).files if is_by_name else ()
        written = export(merge=[*merge, *_rows_to_keep(place, kinds[kind], kind, names)])
        _say_warnings(written)
        saved = files.save(written, place.path, in_folder=place.is_folder, notice=notice)
        _say_written(written, place, saved)


def write_export(
    operations: Operations,
    format_name: str | None,
    selection: Selection,
    output: Output | None,
    **options: Any,
) -> None:
    """Save an export, or print it, and say who reads it and how to install it."""
    from moetune.api.service.saving import export_to

    if output is None:
        _print(operations.export(format_name, selection, **options))
        return
    written, saved = export_to(
        operations,
        format_name,
        selection,
        output.path,
        in_folder=output.is_folder,
        notice=notice,
        **options,
    )
    _say_written(written, output, saved)


def _places(output: Output, kinds: Mapping[str, str]) -> list[tuple[str, Output]]:
    """Where each kind of shape is written, given each kind's backend."""
    routers = _router_places(output, kinds.get("moe")) if "router" in kinds else []
    # The routers go first, since an engine whose defaults won everywhere has no table to write.
    return [("router", place) for place in routers] + [("moe", output)] * ("moe" in kinds)


def _rows_to_keep(
    place: Output, backend: str, kind: str, names: Collection[str] = ()
) -> list[NamedContent]:
    """The tables that lie at `place` already. Raises InputError if one cannot be merged."""
    from moetune.tuner.formats.export import check_merge
    from moetune.tuner.formats.old_tables import old_tables
    from moetune.tuner.results.ambiguity import format_of

    if (table_format := format_of(backend, kind, None)) is None:
        return []
    try:
        tables = old_tables(place.path, table_format, in_folder=place.is_folder, names=names)
        for table in tables:
            check_merge(backend, kind, table)
    except InputError as error:
        reason = f"cannot keep the rows that are there ({error}); move the file, or name another"
        raise InputError(reason, "-o") from None
    return tables


def _kind(table: NamedContent) -> str:
    name, content = table
    rows, _ = backends.read_tuned(content, name).tuned_rows()
    return rows[0].shape.kind if rows else "moe"


def _router_places(output: Output, moe_backend: str | None) -> list[Output]:
    if files.is_stream(output.path):
        return [] if moe_backend else [output]
    if output.is_folder and not (moe_backend and backends.dialect(moe_backend).writes_folder):
        return [output]
    beside = Output(output.path.parent / ROUTER_FILE_NAME, is_folder=False)
    # With no MoE rows the name is free for the routers too, unless it is an MoE table's name.
    is_free = not moe_backend and "fmoe" not in output.path.name and output.path != beside.path
    return [beside, output] if is_free else [beside]


def _say_written(written: Export, output: Output, place: Path) -> None:
    names = list(written.files)
    if files.is_stream(place):
        _say_what_is_left(written)
    elif not (written.folder or place != output.path):
        names = [str(place), *(written.place_of(name, str(place)) for name in names[1:])]
        notice(f"Wrote {' and '.join(names)}")
    else:
        listed = ", ".join(names) if 0 < len(names) <= MOST_NAMED else counted(len(names), "file")
        notice(f"Wrote {output.path}: {listed}")
    notice(written.install_line(str(place.absolute()), shlex.quote))


def _print(written: Export) -> None:
    _say_warnings(written)
    if written.folder and len(written.files) != 1:
        raise InputError(f"this export has {len(written.files)} files; give a folder with -o")
    name, content = next(iter(written.files.items()))
    streams.print_bytes(files.pieces(content))
    if written.folder:
        notice(f"Save it in a folder under exactly this name: {name}")
    _say_what_is_left(written)
    notice(written.install_line("/path/to/" + ("folder" if written.folder else name)))


def _say_what_is_left(written: Export) -> None:
    for name in list(written.files)[1:]:
        notice(f"The rest is in {name}: give -o a file, or --format {Path(name).stem}")


def _say_warnings(written: Export) -> None:
    for warning in written.warnings:
        notice(f"warning: {warning}")
