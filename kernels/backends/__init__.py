"""The backends, by name. Each package's `DIALECT` leads to its runner."""

from importlib import import_module

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError

BACKENDS = {
    "aiter": "moetune.kernels.backends.aiter",
    "vllm": "moetune.kernels.backends.vllm",
    "triton": "moetune.kernels.backends.triton",
    "cpu": "moetune.kernels.backends.cpu",
    "replay": "moetune.kernels.backends.replay",
}
AUTO_ORDER = ("aiter", "vllm", "triton", "cpu")


def dialect(name: str) -> Dialect:
    if name not in BACKENDS:
        raise InputError(f"{name!r} is not one of {', '.join(BACKENDS)}", "backend")
    return import_module(BACKENDS[name]).DIALECT
