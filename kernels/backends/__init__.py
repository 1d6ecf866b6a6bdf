"""The backends, by name. Each package's `DIALECT` leads to its runner."""

from functools import cache
from importlib import import_module
from typing import Any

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
    if name not in _plugins():
        raise InputError(
            f"{name!r} is not one of {', '.join([*BACKENDS, *_plugins()])}", "backend"
        )
    return _plugins()[name].load()


def dialect_of(row: TableRow) -> Dialect:
    """The backend whose kernels a tuned table's row names."""
    if row.gfx == "cpu":
        return dialect("cpu")
    own = row.shape.kind == RouterShape.kind or row.gfx.startswith("sm_")
    own |= row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX)
    return dialect("triton" if own else "aiter")


@cache
def _plugins() -> dict[str, Any]:
    """Other packages' dialects, from the entry-point group `moetune.backends`."""
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="moetune.backends")}
