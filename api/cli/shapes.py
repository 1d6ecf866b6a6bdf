"""`shapes`: what a source asks to be tuned."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from moetune.api.cli import options
from moetune.api.cli.terminal import notice
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import RouterShape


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
        tp=tp,
        ep=ep,
        tokens=reading.parse_tokens(tokens),
        quant=quant,
        fuse_shared=fuse_shared,
        with_router=with_router,
        engine=engine,
        redundant_experts=redundant_experts,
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


def _named(backend: str | None) -> Dialect | None:
    return None if backend in (None, "auto") else backends.dialect(str(backend))
