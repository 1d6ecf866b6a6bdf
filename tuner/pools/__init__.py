"""Where workers run: local processes, or Ray actors."""

from moetune.kernels.errors import InputError
from moetune.tuner.pools.base import Pool, Slot
from moetune.tuner.pools.local import LocalPool

__all__ = ["Pool", "Slot", "open_pool"]


def open_pool(ray_address: str | None = None) -> Pool:
    """This machine's devices, or those of a Ray cluster. No worker starts until one is needed."""
    if ray_address is None:
        return LocalPool()
    if "@" in ray_address:  # It is not repeated, since it may hold a password.
        raise InputError("must be HOST:PORT or auto; a token goes in RAY_AUTH_TOKEN", "ray")
    try:
        from moetune.tuner.pools.ray import RayPool
    except ModuleNotFoundError as error:
        raise InputError("Ray is not installed: pip install 'moetune[ray]'", "ray") from error
    return RayPool(ray_address)
