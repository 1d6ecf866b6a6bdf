"""The backends, by name. Each package's `DIALECT` leads to its runner."""

from functools import cache
from importlib import import_module

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import RouterShape
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow

BACKENDS = {
    "aiter": "moetune.kernels.backends.aiter",
    "vllm": "moetune.kernels.backends.vllm",
    "triton": "moetune.kernels.backends.triton",
    "cpu": "moetune.kernels.backends.cpu",
    "replay": "moetune.kernels.backends.replay",
}
AUTO_ORDER = ("aiter", "vllm", "triton", "cpu")


def dialect(name: str) -> Dialect:
    if name in BACKENDS:
        return import_module(BACKENDS[name]).DIALECT
    return _plugin(name)


def dialect_of(row: TableRow) -> Dialect:
    """The backend whose kernels a tuned table's row names."""
    if row.gfx == "cpu":
        return dialect("cpu")
    own = row.shape.kind == RouterShape.kind or row.gfx.startswith("sm_")
    own |= row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX)
    return dialect("triton" if own else "aiter")


@cache
def _plugin(name: str) -> Dialect:
    """Another package's dialect, from the entry-point group `moetune.backends`."""
    from importlib.metadata import entry_points

    plugins = {entry.name: entry for entry in entry_points(group="moetune.backends")}
    if name not in plugins:
        raise InputError(f"{name!r} is not one of {', '.join([*BACKENDS, *plugins])}", "backend")
    return plugins[name].load()
