"""`shapes`: what a source asks to be tuned."""

from typing import Annotated, Any

from typer import Option

from moetune.api.cli import options
from moetune.api.cli.terminal import notice
from moetune.kernels import backends
from moetune.kernels.shapes import RouterShape


def print_shapes(
    sources: options.Sources,
    *,
    given: options.Shapes,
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

    dialect = None if backend is None or backend == "auto" else backends.dialect(backend)
    values: dict[str, Any] = {**vars(given), "tokens": reading.parse_tokens(given.tokens)}
    wanted = reading.ShapeOptions(**values)
    read = reading.read_sources(sources, notice, dialect)
    if dialect is None:
        shapes = read.shapes(wanted, None, notice, device)
    else:
        keys = read.keys(wanted, dialect, device, notice)
        # As in a sweep, another backend takes the routers that this one leaves.
        other = next(each for each in backends.dialects() if RouterShape.kind in each.kinds)
        shapes = keys.shapes + reading.engine_shapes(keys.routers, other, device, notice)
    print(reading.shapes_csv(shapes, read.unknown(wanted)), end="")
