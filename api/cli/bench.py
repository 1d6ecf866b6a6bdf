"""`bench`: whether the user's own server is faster with a table, and answers the same."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice
from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import InputError, MoetuneError

if TYPE_CHECKING:
    from moetune.tuner.bench.results import Bench

TABLE_HELP = (
    "A file, a folder, sweep:ID or label:L. By default `shipped`: moetune's plug-in on its own "
    "rows. `stock` compares the engine with itself."
)


def run_bench(
    model: Annotated[str, Argument(metavar="MODEL", help="As the engine's server takes it.")],
    table: Annotated[str | None, Argument(metavar="TABLE", help=TABLE_HELP)] = None,
    arguments: Annotated[
        list[str] | None, Argument(metavar="-- SERVER ARGS", help="Given to every server.")
    ] = None,
    *,
    engine: Annotated[str, Option(metavar="|".join(ENGINES), help="The server to start.")],
    batch: Annotated[str, Option(metavar="LIST", help="The batch sizes to time.")] = "1,8,32,128",
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Your own: one a line, or .json or .jsonl.")
    ] = None,
    rounds: Annotated[
        int | None,
        Option(metavar="N", min=2, max=1000, help="By default, until the gains are within 2%."),
    ] = None,
    baseline: Annotated[
        str, Option(metavar="TABLE", help="The deployed table, to compare with.")
    ] = "stock",
    against: Annotated[
        list[str] | None,
        Option(metavar="ARGS", help="Add a stock server with these arguments. May be repeated."),
    ] = None,
    timeout: Annotated[
        int, Option(metavar="S", min=1, max=10**6, help="For a server's start, and each request.")
    ] = 1800,
    logs: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the servers' logs here.")
    ] = None,
    backend: options.BackendFilter = None,
    device: options.Device = None,
    json: options.Json = False,
    connection: Connection,
) -> None:
    """Time the real server with and without a table, and compare its answers."""
    from moetune.api.service.benching import SHIPPED, TableFinder
    from moetune.db import Selection
    from moetune.tuner.bench import request, run
    from moetune.tuner.bench.contest import Display
    from moetune.tuner.bench.prompts import read_prompts

    shared, extras = list(arguments or ()), [_split(text) for text in against or ()]
    if table is not None and table.startswith("-"):  # With no TABLE, it is the server's first.
        shared.insert(0, table)
        table = None
    if not model or model.startswith("-"):
        raise InputError("give the model before the server's arguments", "MODEL")
    for each in (shared, *extras):
        request.check_arguments(each)
    batches, texts = request.parse_batches(batch), read_prompts(prompts)
    installed, reference = request.installed_engine(engine), SHIPPED if table is None else table

    with terminal.stoppable(), tempfile.TemporaryDirectory(prefix="moetune-") as scratch:
        filters = Selection(backend, device)
        finder = TableFinder(installed, connection.open, filters, Path(scratch), notice)
        tried, deployed = finder.find(reference), finder.find(baseline)
        wanted = request.BenchRequest(
            model=model,
            engine=installed,
            table=tried,
            baseline=deployed,
            against=extras,
            arguments=shared,
            batches=batches,
            prompts=texts,
            rounds=rounds,
            timeout_s=timeout,
            logs=_log_folder(logs),
        )
        is_clean = False
        try:
            with terminal.status_display() as status:
                bench = run.run_bench(wanted, Path(scratch), Display(notice, status))
            is_clean = bench.verdict.passes and not any(each.failure for each in bench.entrants)
        finally:
            if logs is None and (is_clean or not any(wanted.logs.iterdir())):
                shutil.rmtree(wanted.logs, ignore_errors=True)
            elif not is_clean:
                notice(f"The servers' logs are in {wanted.logs}")
        _print(bench, json)
        if (sweep_id := finder.sweep_of(reference)) is not None:
            _store(bench, sweep_id, connection)
    if not bench.verdict.passes:
        raise Exit(1)


def _split(text: str) -> list[str]:
    """Words as a shell would split them. No shell ever sees them."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(str(error).lower(), "against") from None


def _log_folder(named: Path | None) -> Path:
    folder = options.located(named) if named else Path(tempfile.mkdtemp(prefix="moetune-bench-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot be a folder: {error.strerror}", source=str(named)) from None
    return folder


def _store(bench: Bench, sweep_id: int, connection: Connection) -> None:
    """A result that cannot be stored is saved in a file, since it took minutes of GPU time."""
    try:
        with connection.open() as operations:
            operations.add_bench(sweep_id, bench)
    except MoetuneError as error:
        descriptor, path = tempfile.mkstemp(prefix="moetune-bench-", suffix=".json")
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(bench.model_dump_json())
        later = f"POST {path} to /v1/sweeps/{sweep_id}/benches"
        raise MoetuneError(f"the bench was not stored: {error}. To store it, {later}") from error
    notice(f"Stored with sweep {sweep_id}.")


def _print(bench: Bench, as_json: bool) -> None:
    from moetune.api.service.bench_report import markdown

    if as_json:
        terminal.print_json(bench.model_dump(mode="json"))
    else:
        print(terminal.plain("\n".join(markdown(bench)).rstrip()), flush=True)
