"""`best` and `export`: what has been tuned, as an answer or as a file."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any

from typer import Option

from moetune.api.cli import options, outputs
from moetune.api.cli.connection import Connection
from moetune.api.cli.summary import print_winners
from moetune.api.cli.terminal import notice, print_json
from moetune.kernels.errors import InputError
from moetune.kernels.matches import CALL_COLUMNS
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import ROUTER_COLUMNS
from moetune.tuner.formats.catalog import file_names
from moetune.tuner.formats.table_files import read_tables

FORMAT_HELP = f"One of {', '.join(file_names(plugins=False))}. [default: the backend's own]"
Column = Annotated[str | None, Option(metavar="VALUE", help="Only shapes with this column.")]
Patched = Annotated[
    bool, Option("--patched", help="The best for an engine with moetune's patches, not for stock.")
]
# An option for each column of a shape that is not a size.
_COLUMNS = dict.fromkeys(
    n for n in CALL_COLUMNS + ROUTER_COLUMNS if n not in MoeShape.SIZE_COLUMNS
)
ColumnOptions: Any = make_dataclass("ColumnOptions", [(name, Column, None) for name in _COLUMNS])


@dataclass(frozen=True)
class FilterOptions:
    backend: options.BackendFilter = None
    device: options.Device = None
    cu_num: Annotated[
        int | None, Option(metavar="N", help="Only devices with this many CUs or SMs.")
    ] = None
    sweep: Annotated[int | None, Option(metavar="ID", help="Only this sweep's results.")] = None
    label: options.LabelFilter = None
    software: Annotated[
        str | None, Option(metavar="S", help="Only this software, as `best --json` spells it.")
    ] = None


def print_best(
    token: Annotated[int, Option(metavar="N", help="The call's token count.")],
    model_dim: Annotated[int, Option(metavar="N", help="The hidden size.")],
    expert: Annotated[int, Option(metavar="N", help="The experts on one rank.")],
    inter_dim: Annotated[int | None, Option(metavar="N", help="An expert's width.")] = None,
    topk: Annotated[int | None, Option(metavar="N", help="Experts per token.")] = None,
    router: Annotated[bool, Option("--router", help="Ask for a router size.")] = False,
    *,
    filters: FilterOptions,
    quant: options.Quant = None,
    columns: ColumnOptions,
    patched: Patched = False,
    json: options.Json = False,
    connection: Connection,
) -> None:
    """Print the winner that serves a call."""
    given = locals() | vars(columns)
    from moetune.api.schema.filters import Filters

    for name in ("inter_dim", "topk"):
        if given[name] is None and not router:
            raise InputError("give --inter-dim and --topk, or --router", name)
    call = {name: given[name] for name in (*CALL_COLUMNS, *ROUTER_COLUMNS, "quant")}
    selection = Filters.model_construct(**vars(filters)).selection("router" if router else "moe")
    with connection.open() as operations:
        winner = operations.best(selection, call, patched)
    if json:
        print_json(winner)
    else:
        where = winner.device_name or winner.device
        notice(f"{winner.origin.value} for {winner.backend} on {where}")
        print_winners([winner])


def export_results(
    format_name: Annotated[str | None, Option("--format", metavar="F", help=FORMAT_HELP)] = None,
    *,
    filters: FilterOptions,
    merge: Annotated[
        list[str] | None,
        Option(metavar="TABLE", help="Add this table's rows for other keys. May be repeated."),
    ] = None,
    patched: Patched = False,
    no_shipped: Annotated[
        bool, Option("--no-shipped", help="Leave out the rows that came with the engine.")
    ] = False,
    output: Annotated[
        str | None,
        Option(
            "-o",
            "--output",
            metavar="PATH",
            help="A file, a folder or NAME.zip. [default: stdout]",
        ),
    ] = None,
    connection: Connection,
) -> None:
    """Write winners as an engine reads them, or trials for study."""
    from moetune.api.schema.filters import Filters

    place = outputs.destination(None if output == "-" else output, connection.db)
    tables = read_tables(merge or ())
    selection = Filters.model_construct(**vars(filters)).selection()
    with connection.open() as operations:
        outputs.write_export(
            operations,
            format_name,
            selection,
            place,
            merge=tables,
            patched=patched,
            shipped=not no_shipped,
        )
