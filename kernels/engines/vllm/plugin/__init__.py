"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point.

Without MOETUNE_VLLM it imports nothing more and changes nothing.
"""

import logging
import os
from importlib import import_module

from moetune.kernels.env import is_on
from moetune.kernels.errors import MoetuneError

VARIABLE = "MOETUNE_VLLM"

# A child of vLLM's logger, so that it follows the server's logging settings.
log = logging.getLogger("vllm.moetune")
_warned: set[str] = set()


class Unsupported(MoetuneError):
    """moetune's kernels cannot compute a layer as vLLM would. The message says why."""


class Untuned(Unsupported):
    """A layer would be served, if the table had rows for it."""


def register() -> None:
    """With MOETUNE_VLLM set, makes the MoE layers that vLLM builds run moetune's kernels."""
    if not is_on(VARIABLE, "strict"):
        return
    try:
        import_module(f"{__name__}.runner").install()
    except Exception as error:  # A new vLLM may have changed anything that we import.
        leave_to_vllm(error)


def reason_of(error: Exception) -> str:
    """Why an error keeps layers on vLLM's kernels, in one line."""
    if isinstance(error, MoetuneError):
        return str(error)
    said = " ".join(str(error).split())
    return f"moetune does not fit this vLLM: {type(error).__name__}: {said:.300}"


def leave_to_vllm(error: Exception) -> None:
    """Says once for each reason that layers keep vLLM's kernels, or raises in strict mode."""
    reason = reason_of(error)
    if os.environ.get(VARIABLE, "").strip().lower() == "strict":
        said = f"{VARIABLE} is strict, and moetune cannot serve a MoE layer: {reason}"
        raise Unsupported(said) from error
    if reason not in _warned:
        _warned.add(reason)
        # Only its traceback tells the cause of an error that we did not raise ourselves.
        unforeseen = None if isinstance(error, MoetuneError) else error
        message = "moetune: leaving MoE layers to vLLM's own kernels: %s"
        log.warning(message, reason, exc_info=unforeseen)
