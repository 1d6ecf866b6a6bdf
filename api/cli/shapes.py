"""`shapes`, and the reading of sources that `sweep` shares with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moetune.api.cli import options
from moetune.api.cli.terminal import notice
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape

if TYPE_CHECKING:
    from moetune.api.launch import ShapesFor
    from moetune.tuner.sources import ShapeOptions


def print_shapes(
    sources: options.Sources,
    tp: options.Tp = None,
    ep: options.Ep = None,
    tokens: options.Tokens = None,
    quant: options.Quant = None,
    fuse_shared: options.FuseShared = False,
    with_router: options.WithRouter = False,
    backend: Annotated[
        str | None, Option(metavar="B", help="Print the keys that this backend looks up.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="ARCH", help="The architecture, where keys depend on it.")
    ] = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Print a source's shapes as CSV. Needs no GPU."""
    from moetune.tuner.sources import ShapeOptions, parse_tokens, shapes_csv

    dialect = None if backend in (None, "auto") else backends.dialect(str(backend))
    wanted = ShapeOptions(tp, ep, parse_tokens(tokens), quant, fuse_shared, with_router)
    shapes_for, _ = open_sources(sources, wanted, backend)
    shapes = list(shapes_for(dialect))
    if dialect:
        shapes = _keys(shapes, dialect, device)
    print(shapes_csv(shapes), end="")


def open_sources(
    sources: Sequence[str], wanted: ShapeOptions, backend: str | None
) -> tuple[ShapesFor, dict[str, Any]]:
    """The sources' shapes, and the settings that their runner needs."""
    from moetune.api.notices import once_each
    from moetune.tuner.sources import read_sources

    if backend == "replay":
        return _recorded(sources, wanted)
    read, say = read_sources(sources, notice), once_each(notice)
    return lambda dialect: read.shapes(wanted, dialect, say), {}


def _recorded(paths: Sequence[str], wanted: ShapeOptions) -> tuple[ShapesFor, dict[str, Any]]:
    from moetune.kernels.backends.replay.landscape import replay_inputs

    for option in fields(wanted):
        if option.name != "tokens" and getattr(wanted, option.name):
            raise InputError("cannot change the shapes of a recorded landscape", option.name)
    recorded, settings = replay_inputs(paths)
    tokens = {shape.token for shape in recorded}
    chosen = set(wanted.tokens) if isinstance(wanted.tokens, tuple) else tokens
    if missing := sorted(chosen - tokens):
        raise InputError(f"{missing} are not among the recorded {sorted(tokens)}", "tokens")
    return lambda _: [shape for shape in recorded if shape.token in chosen], dict(settings)


def _keys(shapes: Sequence[Shape], dialect: Dialect, arch: str | None) -> list[Shape]:
    """As in a sweep, our own kernels take the routers that an engine's backend leaves."""
    from moetune.tuner.sources import engine_shapes

    own = [shape for shape in shapes if shape.kind in dialect.kinds]
    routers = [shape for shape in shapes if shape.kind not in dialect.kinds]
    keys = engine_shapes(own, dialect, arch, notice)
    return keys + engine_shapes(routers, backends.dialect("triton"), arch, notice)
