"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moetune.kernels.backends import BACKENDS
from moetune.kernels.engines import ENGINE_NAMES
from moetune.kernels.errors import InputError
from moetune.kernels.specs import FORMATS

DEFAULT_DB = Path("moetune.db")


def located(path: Path) -> Path:
    """`path` with `~` and links followed."""
    try:
        place = path.expanduser().resolve()
        place.exists()
    except (RuntimeError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"is no usable path: {reason}", source=str(path)) from None
    return place


Db = Annotated[
    Path,
    Option("--db", envvar="MOETUNE_DB", metavar="PATH", callback=located, help="The database."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Measure on the GPUs of this Ray cluster.")
]
SweepId = Annotated[int, Argument(metavar="ID", help="As `moetune sweeps` lists it.")]
Tables = Annotated[list[str], Argument(metavar="TABLE", help="Tuned tables (- for stdin).")]

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="A shape CSV, a model's config.json or folder, a Hugging Face model id, "
        "a server log (- for stdin), or a preset: demo, r1-mxfp4.",
    ),
]
Tp = Annotated[int | None, Option(metavar="N", help="The model's tensor-parallel size.")]
Ep = Annotated[int | None, Option(metavar="N", help="The model's expert-parallel size.")]
Tokens = Annotated[
    str | None, Option(metavar="LIST", help="Token counts, such as 1,16,128, or all.")
]
Quant = Annotated[str | None, Option(metavar="Q", help=f"One of {', '.join(FORMATS)}.")]
FuseShared = Annotated[
    bool, Option("--fuse-shared", help="Count shared experts among the routed ones.")
]
Engine = Annotated[
    str | None,
    Option(
        metavar="|".join(ENGINE_NAMES),
        help="The server that will call the kernels. It pads widths and picks activation types.",
    ),
]
RedundantExperts = Annotated[
    int | None, Option(metavar="N", help="Copies of experts that the server adds, as for EPLB.")
]
WithRouter = Annotated[bool, Option("--with-router", help="Add each MoE shape's router.")]

BackendFilter = Annotated[str | None, Option(metavar="B", help=f"One of {', '.join(BACKENDS)}.")]
Device = Annotated[
    str | None,
    Option(metavar="D", help="An architecture (gfx950, sm_90, cpu) or a device's name."),
]
CuNum = Annotated[int | None, Option(metavar="N", help="Only devices with this many CUs or SMs.")]
SweepFilter = Annotated[int | None, Option(metavar="ID", help="Only this sweep's results.")]
LabelFilter = Annotated[str | None, Option(metavar="L", help="Only this label's sweeps.")]
Software = Annotated[
    str | None, Option(metavar="S", help="Only this software, as `best --json` spells it.")
]
