"""Each kind of table: how a server is given it, and how its log proves that it was used."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from moetune.kernels import backends
from moetune.kernels.backends.aiter import export as aiter_export
from moetune.kernels.backends.aiter import limits as aiter_limits
from moetune.kernels.backends.aiter import logs as aiter_logs
from moetune.kernels.backends.formats import place_beside
from moetune.kernels.backends.triton.logs import table_note
from moetune.kernels.engines import ENGINES, Engine
from moetune.kernels.engines.common.server import Server
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, counted
from moetune.kernels.table import ROUTER_FILE_NAME, TABLE_VARIABLES, TableRow
from moetune.kernels.table.text import read_document

AITER_TABLE_VARIABLES = "AITER_CONFIG_FMOE"  # The prefix of them all.
MOST_EVIDENCE = 6

_PLUGIN_LINE = re.compile(r"moetune: (?:serving|leaving|running) .*")
_SERVED = re.compile(r"serving \d+ of \d+ MoE layers .* token counts tuned=(\w+)")


class Use(NamedTuple):
    """Whether a server used its table, and what shows that."""

    is_used: bool
    evidence: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """What one server has that the others lack. This base class is the stock engine."""

    name: str = "stock"
    variables: Mapping[str, str] = field(default_factory=dict)

    def use(self, log: str, stock_log: str) -> Use:
        """`stock_log` is that of a stock server that has had the same requests, or is empty."""
        return Use(is_used=True)


@dataclass(frozen=True, kw_only=True)
class PluginTable(Table):
    """moetune's own kernels. `note` is how the plug-in names the table, if there is one."""

    note: str | None = None

    def use(self, log: str, stock_log: str) -> Use:
        lines = list(dict.fromkeys(_PLUGIN_LINE.findall(log)))
        served = [found for line in lines if (found := _SERVED.search(line))]
        if self.note:
            served = [each for each in served if each[1] != "none" and self.note in each.string]
        # A result is pasted into public places, where this machine's folders mean nothing.
        evidence = [re.sub(r"table .*/(?=.* sha256=)", "table ", line) for line in lines]
        if not lines:
            evidence = ["The plug-in logged nothing. Is moetune installed beside the engine?"]
        elif not served and self.note:
            evidence.insert(0, "No layer has a row in the table, on this GPU.")
        return Use(bool(served), evidence[:MOST_EVIDENCE])


@dataclass(frozen=True, kw_only=True)
class ConfigFolder(Table):
    """JSON configs for the engine's Triton kernel. `files` leaves out copies of its own."""

    files: frozenset[str]
    server: Server

    def use(self, log: str, stock_log: str) -> Use:
        hits = sorted(set(map(os.path.realpath, self.server.config_hit.findall(log))))
        if read := [Path(hit).name for hit in hits if hit in self.files]:
            return Use(True, [f"The server read {name}" for name in read[:MOST_EVIDENCE]])
        asked = sorted(set(re.findall(r"E=\d+,N=\d+,device_name=[^/\n]*?\.json", log)))
        if asked:
            lacking = [f"The table has no {name}" for name in asked[:MOST_EVIDENCE]]
            return Use(False, lacking)
        switch = self.server.triton_switch
        return Use(False, [f"The server looked for no MoE config. Does it need {switch}?"])


@dataclass(frozen=True, kw_only=True)
class AiterTable(Table):
    rows: Sequence[TableRow]
    server: Server

    def use(self, log: str, stock_log: str) -> Use:
        """An export holds AITER's own rows too, so a hit counts only if stock ran another."""
        ours = {(*row.shape.key().values(), row.candidate.kernel_name1) for row in self.rows}
        stock = aiter_logs.served_rows(stock_log.encode())
        served = [
            (shape, kernels)
            for shape, kernels in aiter_logs.served_rows(log.encode()).items()
            if (*shape.key().values(), kernels[0]) in ours
        ]
        if new := sorted(
            {shape.token for shape, kernels in served if stock.get(shape) != kernels}
        ):
            return Use(True, [f"AITER ran the table's rows for {','.join(map(str, new))} tokens."])
        if served:
            said = f"AITER ran {counted(len(served), 'row')} of the table, and stock ran the same."
        elif aiter_logs.AiterLines().occur_in(log.encode()):
            said = "The table has no row for any key that AITER looked up."
        else:
            said = (
                f"AITER looked up no MoE layer. Does the server need {self.server.aiter_switch}?"
            )
        return Use(False, [said])


def is_table_variable(variable: str, engine: Engine, server: Server) -> bool:
    """Whether a variable gives the server a table, which would make stock no longer stock."""
    own = (engine.plugin_variable, server.config_variable, *TABLE_VARIABLES.values())
    return variable in own or variable.startswith(AITER_TABLE_VARIABLES)


def shipped_rows(engine: Engine) -> Table:
    return PluginTable("moetune", _plugin_switch(engine))


def table_of(
    name: str,
    place: Path,
    files: Mapping[str, bytes],
    engine: Engine,
    server: Server,
    scratch: Path,
) -> Table:
    """The table at `place`, which holds the `files`, by their absolute paths."""
    rows = dict(_moe_rows(files))
    if not rows:
        raise InputError("has no row for a MoE layer", source=name)
    files = {path: files[path] for path in rows}
    owners = {backends.dialect_of(row).name for each in rows.values() for row in each}
    if len(owners) > 1:
        raise InputError(f"mixes the rows of {' and '.join(sorted(owners))}", source=name)
    (backend,) = owners
    if backend == "aiter":
        return _aiter_table(name, place, files, server)
    if backend == "triton":
        if len(files) > 1:
            raise InputError("holds several tables, and the plug-in reads one", source=name)
        (path,) = files
        variables = {**_plugin_switch(engine), TABLE_VARIABLES["moe"]: path}
        # A sweep writes the rows for the model's gate beside its MoE table.
        if (gates := Path(path).with_name(ROUTER_FILE_NAME)).is_file():
            variables[TABLE_VARIABLES["router"]] = str(gates)
        return PluginTable(name, variables, note=table_note(path))
    # Only its folder tells whose a JSON file is.
    if backend == engine.name or (backend in ENGINES and place.is_file()):
        return _config_folder(name, place, files, server, scratch)
    raise InputError(
        f"is for the {backend} backend, which {engine.title} does not run", source=name
    )


def _moe_rows(files: Mapping[str, bytes]) -> Iterator[tuple[str, list[TableRow]]]:
    for path, content in files.items():
        rows, damaged = backends.read_tuned(content, path).tuned_rows()
        if damaged and not rows:
            raise damaged[0]
        if moe := [row for row in rows if isinstance(row.shape, MoeShape)]:
            yield path, moe


def _plugin_switch(engine: Engine) -> dict[str, str]:
    """Not `strict`: a layer that the plug-in declines is a finding, and no reason to stop."""
    if engine.plugin_variable is None:
        raise InputError(f"moetune has no plug-in for {engine.title}, so give a table for it")
    return {engine.plugin_variable: "1"}


def _aiter_table(name: str, place: Path, files: Mapping[str, bytes], server: Server) -> Table:
    """An export to one file puts the rows of clamped layers in a second file beside it."""
    clamped = place_beside(str(place), aiter_export.FILE_NAME, aiter_limits.FILE_NAME)
    if place.is_file() and Path(clamped).is_file():
        files = {**files, clamped: read_document(clamped)}
    variables = aiter_export.server_variables(files)
    if len(variables) < len(files):
        raise InputError("holds several tables; name the one that AITER should read", source=name)
    rows = [row for _, each in _moe_rows(files) for row in each]
    return AiterTable(name, variables, rows=rows, server=server)


def _config_folder(
    name: str, place: Path, files: Mapping[str, bytes], server: Server, scratch: Path
) -> Table:
    paths = list(files)
    if not (place / server.config_subfolder.partition("/")[0]).is_dir():
        place, folder = scratch, scratch / server.config_subfolder
        folder.mkdir(parents=True, exist_ok=True)
        paths = [str(folder / Path(path).name) for path in files]
        for path, content in zip(paths, files.values(), strict=True):
            Path(path).write_bytes(content)
    own = frozenset(map(os.path.realpath, paths))
    return ConfigFolder(name, {server.config_variable: str(place)}, files=own, server=server)
