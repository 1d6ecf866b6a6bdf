"""The registry of serving engines, and what a backend may ask of one.

Engines import backends, so their modules are named here by string.
"""

from importlib import import_module
from typing import NamedTuple, Protocol

from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Timing
from moetune.kernels.shapes import Shape


class Registration(NamedTuple):
    """An engine's modules: the one with its `ENGINE`, and the one with its backend's `DIALECT`."""

    module: str
    backend: str | None = None


# An engine's backend has the engine's name.
REGISTRY = {
    "vllm": Registration("moetune.kernels.engines.vllm", "moetune.kernels.engines.vllm.backend"),
    "sglang": Registration(
        "moetune.kernels.engines.sglang", "moetune.kernels.engines.sglang.backend"
    ),
}
ENGINE_BACKENDS = {name: each.backend for name, each in REGISTRY.items() if each.backend}


class Peer(Protocol):
    """An engine's stock kernels, which a sweep times beside its own candidates."""

    def may_run(self, shape: Shape) -> bool: ...
    def owns(self, candidate: Candidate) -> bool: ...
    def candidate(self, shape: Shape) -> Candidate | None: ...
    def time(self, shape: Shape, count: int) -> list[Timing]: ...


class ServingEngine(Protocol):
    """The part of `moetune.kernels.engines.Engine` that backends use."""

    @property
    def title(self) -> str: ...
    @property
    def plugin_variable(self) -> str | None: ...
    def is_installed(self) -> bool: ...
    def peer(self) -> Peer | None: ...
    def padded_batches(self, bucket: int) -> tuple[int, ...]: ...


def serving_engines() -> dict[str, ServingEngine]:
    return {name: import_module(each.module).ENGINE for name, each in REGISTRY.items()}


def installed_peer(preferred: ServingEngine | None) -> Peer | None:
    """The preferred engine's peer, or else that of the first installed engine that has one."""
    engines = filter(None, [preferred, *serving_engines().values()])
    return next(filter(None, (each.peer() for each in engines if each.is_installed())), None)
