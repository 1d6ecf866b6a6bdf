"""The `moetune` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from moetune.api import installed_version
from moetune.api.cli import (
    bench,
    diff,
    machine,
    promotions,
    results,
    shapes,
    streams,
    sweeps,
    tables,
    verify,
)
from moetune.api.cli.help import Commands, GroupedOptions, examples
from moetune.api.cli.options import flattened
from moetune.api.cli.terminal import notice
from moetune.kernels.errors import InputError, MoetuneError

app = typer.Typer(
    cls=Commands,
    epilog=examples(
        "sweep demo                         # a first sweep, on any machine",
        "sweep MODEL --tp 8 -o tuned/       # tune a model, on a machine with a GPU",
        "sweep --help                       # a command's options",
    ),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 99},
)
COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Tune": {
        "doctor": machine.examine_machine,
        "shapes": shapes.print_shapes,
        "sweep": sweeps.run_sweep,
        "resume": sweeps.resume_sweep,
        "cancel": sweeps.cancel_sweep,
    },
    "Look at results": {
        "sweeps": sweeps.list_sweeps,
        "show": sweeps.show_sweep,
        "report": sweeps.print_report,
        "best": results.print_best,
        "diff": diff.print_diff,
    },
    "Deploy": {
        "bench": bench.run_bench,
        "export": results.export_results,
        "promote": promotions.promote,
        "rollback": promotions.roll_back,
        "withdraw": promotions.withdraw,
        "restore": promotions.restore,
        "labels": promotions.list_labels,
        "history": promotions.print_history,
    },
    "Work with existing tables": {
        "import": tables.import_tables,
        "imports": tables.list_imports,
        "check": tables.check_tables,
        "verify": verify.verify_table,
    },
    "Run a service": {"serve": machine.serve, "backup": machine.back_up_database},
}
EXAMPLES = {
    "shapes": examples("shapes Qwen/Qwen3-30B-A3B --tp 2 --engine vllm", "shapes server.log"),
    "sweep": examples(
        "sweep demo",
        "sweep config.json --tp 8 --backend aiter -o tuned_fmoe.csv",
        "sweep server.log --baseline deployed.csv --min-gain 2",
    ),
    "best": examples("best --token 16 --model-dim 256 --inter-dim 128 --expert 8 --topk 2"),
    "diff": examples("diff label:prod sweep:2", "diff old.csv new.csv --measure"),
    "export": examples("export --label prod -o tuned_fmoe.csv", "export --format trials"),
    "bench": examples(
        "bench MODEL --engine vllm",
        "bench MODEL sweep:2 --engine sglang -- --tp 8",
        'bench MODEL --engine vllm --against "--moe-backend humming"',
    ),
    "promote": examples(
        "promote 2 --to prod --dry-run", "promote import:1 2 --to prod --note 'week 1'"
    ),
    "rollback": examples("rollback prod", "rollback prod --to 3"),
    "withdraw": examples("withdraw 2", "withdraw import:1 --token 16 --expert 256"),
}
for title, commands in COMMANDS.items():
    for name, command in commands.items():
        cls = GroupedOptions if name in ("shapes", "sweep", "export") else None
        register = app.command(name, cls=cls, epilog=EXAMPLES.get(name), rich_help_panel=title)
        register(flattened(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moetune {installed_version()}")
        raise typer.Exit


@app.callback()
def _moetune(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune fused Mixture-of-Experts kernels, and write the tables that engines read."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Exit with 1 for a failure, a fault or nothing found; 2 for bad input."""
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
