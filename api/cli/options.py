"""The arguments and options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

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
Quant = Annotated[str | None, Option(metavar="Q", help=f"One of {', '.join(FORMATS)}.")]
WithRouter = Annotated[bool, Option("--with-router", help="Add each MoE shape's router.")]
BackendFilter = Annotated[str | None, Option(metavar="B", help=f"One of {', '.join(BACKENDS)}.")]
Device = Annotated[
    str | None,
    Option(metavar="D", help="An architecture (gfx950, sm_90, cpu) or a device's name."),
]
LabelFilter = Annotated[str | None, Option(metavar="L", help="Only this label's sweeps.")]


@dataclass(frozen=True)
class Shapes:
    """The options that turn a source into shapes."""

    tp: Annotated[int | None, Option(metavar="N", help="The model's tensor-parallel size.")] = None
    ep: Annotated[int | None, Option(metavar="N", help="The model's expert-parallel size.")] = None
    redundant_experts: Annotated[
        int | None,
        Option(metavar="N", help="Copies of experts that the server adds, as for EPLB."),
    ] = None
    tokens: Annotated[
        str | None, Option(metavar="LIST", help="Token counts, such as 1,16,128, or all.")
    ] = None
    quant: Quant = None
    swiglu_limit: Annotated[
        float | None,
        Option(metavar="X", help="SiLU's clamp, where the source does not give it. 0 is none."),
    ] = None
    fuse_shared: Annotated[
        bool | None,
        Option(
            "--fuse-shared/--no-fuse-shared",
            help="Count shared experts among the routed ones. By default, as the engine does.",
            show_default=False,
        ),
    ] = None
    with_router: WithRouter = False
    engine: Annotated[
        str | None,
        Option(
            metavar="|".join(ENGINE_NAMES),
            help="The server that will call the kernels. "
            "It pads widths and picks activation types.",
        ),
    ] = None


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: a parameter that is a dataclass gives way to its fields."""
    records: dict[str, Any] = {}
    flat: list[Parameter] = []
    for name, parameter in signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            records[name] = parameter.annotation
            flat += signature(records[name], eval_str=True).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def call(**given: Any) -> None:
        for name, record in records.items():
            given[name] = record(*(given.pop(field.name) for field in fields(record)))
        command(**given)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat]
    call.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return call
