"""The serving engines: one folder each, and one line in `backends/engines.py`.

Importing this package imports neither an engine's own package nor torch.
"""

from typing import cast

from moetune.kernels.backends.engines import serving_engines
from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import ONLINE, Checkpoint, Layer

__all__ = ["ENGINES", "ENGINE_NAMES", "NO_ENGINE", "ONLINE", "Checkpoint", "Engine", "Layer"]

ENGINES = cast(dict[str, Engine], serving_engines())
NO_ENGINE = "none"
ENGINE_NAMES = (*ENGINES, NO_ENGINE)
# How each engine that reads JSON config files names them.
NAMINGS = tuple(engine.naming for engine in ENGINES.values() if engine.naming)
