"""Finds AITER without importing it."""

from importlib.util import find_spec
from pathlib import Path

from moetune.kernels.errors import BackendUnavailable

_WHERE_TO_GET_IT = "it comes with ROCm's vLLM and SGLang images, or from github.com/ROCm/aiter"


def require_aiter() -> Path:
    """The folder of AITER's package. Raises BackendUnavailable where there is none."""
    spec = find_spec("aiter")
    # With no origin it is only a folder named `aiter`, such as a clone beside the caller.
    if spec is None or spec.origin is None:
        raise BackendUnavailable(f"AITER is not installed; {_WHERE_TO_GET_IT}")
    package = Path(spec.origin).parent
    if not (package / "fused_moe.py").is_file():
        raise BackendUnavailable(
            f"{spec.origin} is not AMD's AITER: PyPI's `aiter` is an unrelated iterator library "
            f"with the same name. Uninstall it and use AMD's; {_WHERE_TO_GET_IT}"
        )
    return package
