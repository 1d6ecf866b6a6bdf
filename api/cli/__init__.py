"""The `moetune` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from moetune.api.cli import diff, machine, promotions, results, shapes, streams, sweeps, tables
from moetune.api.cli.terminal import notice
from moetune.kernels.errors import InputError, MoetuneError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 99},
)
app.command("shapes")(shapes.print_shapes)
app.command("sweep")(sweeps.run_sweep)
app.command("sweeps")(sweeps.list_sweeps)
app.command("show")(sweeps.show_sweep)
app.command("report")(sweeps.print_report)
app.command("resume")(sweeps.resume_sweep)
app.command("cancel")(sweeps.cancel_sweep)
app.command("diff")(diff.print_diff)
app.command("promote")(promotions.promote_sweep)
app.command("withdraw")(promotions.withdraw)
app.command("restore")(promotions.restore)
app.command("history")(promotions.print_history)
app.command("best")(results.print_best)
app.command("export")(results.export_results)
app.command("import")(tables.import_tables)
app.command("imports")(tables.list_imports)
app.command("backup")(results.back_up_database)
app.command("check")(tables.check_tables)
app.command("verify")(tables.verify_table)
app.command("doctor")(machine.examine_machine)
app.command("serve")(machine.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        from moetune.api.version import installed_version

        print(f"moetune {installed_version()}")
        raise typer.Exit


@app.callback()
def _moetune(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune fused Mixture-of-Experts kernels, and write the tables that engines read.

    To try it on any machine: moetune sweep demo -o tuned_fmoe.csv
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 for a failure, a fault or nothing found, and 2 for bad input."""
    with streams.safe_streams():
        try:
            try:
                app(arguments, prog_name="moetune")
            except SystemExit:
                streams.require_printed()
                raise
        except (MoetuneError, OSError) as error:
            notice(f"error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)
