"""moetune: an offline autotuner for fused Mixture-of-Experts kernels.

This file is installed as `moetune/__init__.py`. It imports nothing until `Client` is asked for,
so that an inference server which needs only `moetune.kernels.runtime` loads nothing else.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moetune.api.client import Client

__all__ = ["Client"]

# An editable install copies this file alone, and leaves the rest in the checkout. The list is
# changed in place, so that tools which read the module's spec find the checkout too.
if not Path(__file__).with_name("api").exists():
    from pkgutil import extend_path

    _path = sys.modules[__name__].__path__
    _path[:] = [each for each in extend_path(list[str](), __name__) if Path(each, "api").exists()]


def __getattr__(name: str) -> "type[Client]":
    if name != "Client":
        raise AttributeError(f"module 'moetune' has no attribute {name!r}")
    from moetune.api.client import Client

    return Client
