"""`shapes`, and the reading of sources that `sweep` shares with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moetune.api.cli import options
from moetune.api.cli.terminal import notice
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import RouterShape

if TYPE_CHECKING:
    from moetune.api.launch import ShapesFor
    from moetune.tuner.sources import ShapeOptions


def print_shapes(
    sources: options.Sources,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = None,
    tokens: options.Tokens = None,
    quant: options.Quant = None,
    fuse_shared: options.FuseShared = False,
    with_router: options.WithRouter = False,
    engine: options.Engine = None,
    backend: Annotated[
        str | None, Option(metavar="B", help="Print the keys that this backend looks up.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="ARCH", help="The architecture, where keys depend on it.")
    ] = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Print a source's shapes as CSV. Needs no GPU."""
    from moetune.tuner import sources as reading

    dialect = _named(backend)
    wanted = reading.ShapeOptions(
        *(tp, ep, reading.parse_tokens(tokens), quant),
        *(fuse_shared, with_router, engine, redundant_experts),
    )
    read = reading.read_sources(sources, notice, dialect)
    if dialect is None:
        shapes = read.shapes(wanted, None, notice, device)
    else:
        keys = read.keys(wanted, dialect, device, notice)
        # As in a sweep, another backend takes the routers that this one leaves.
        other = next(each for each in backends.dialects() if RouterShape.kind in each.kinds)
        shapes = keys.shapes + reading.engine_shapes(keys.routers, other, device, notice)
    print(reading.shapes_csv(shapes), end="")


def open_sources(
    sources: Sequence[str], wanted: ShapeOptions, backend: str | None
) -> tuple[ShapesFor, dict[str, Any]]:
    """The sources' shapes, and the settings that their runner needs."""
    from moetune.api.notices import once_each
    from moetune.tuner.sources import read_sources

    read, say = read_sources(sources, notice, _named(backend)), once_each(notice)
    if read.own_inputs:
        read.shapes(wanted, None, say)  # A bad option is the first thing to name.
    settings = read.own_inputs()[1] if read.own_inputs else {}
    return lambda dialect: read.shapes(wanted, dialect, say), dict(settings)


def _named(backend: str | None) -> Dialect | None:
    return None if backend in (None, "auto") else backends.dialect(str(backend))
