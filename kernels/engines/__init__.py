"""The serving engines: one folder each, and one line in `backends/engines.py`.

Importing this package imports neither an engine's own package nor torch.
"""

from importlib import import_module

from moetune.kernels.backends.engines import REGISTRY
from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import ONLINE, Checkpoint, Layer

__all__ = ["ENGINES", "ENGINE_NAMES", "NO_ENGINE", "ONLINE", "Checkpoint", "Engine", "Layer"]

ENGINES: dict[str, Engine] = {
    name: import_module(each.module).ENGINE for name, each in REGISTRY.items()
}
NO_ENGINE = "none"
ENGINE_NAMES = (*ENGINES, NO_ENGINE)
# How each engine that reads JSON config files names them.
NAMINGS = tuple(engine.naming for engine in ENGINES.values() if engine.naming)
