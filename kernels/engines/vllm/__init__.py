"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point.

Without MOETUNE_VLLM it imports nothing more and changes nothing.
"""

import logging
import os
import re
from functools import cache
from importlib import import_module

from moetune.kernels.errors import MoetuneError
from moetune.kernels.switches import is_on

VARIABLE = "MOETUNE_VLLM"
# The plug-in builds on classes that vLLM does not promise to keep, so it knows one release.
KNOWN_VERSIONS = "0.35"
_KNOWN_VERSION = re.compile(re.escape(KNOWN_VERSIONS) + r"\.\d+(\.post\d+)?(\+.*)?")

# A child of vLLM's logger, so that it follows the server's logging settings.
log = logging.getLogger("vllm.moetune")


class Unsupported(MoetuneError):
    """moetune's kernels cannot compute a layer as vLLM would. The message says why."""


def register() -> None:
    """With MOETUNE_VLLM set, makes the MoE layers that vLLM builds run moetune's kernels."""
    if not is_on(VARIABLE, "strict"):
        return
    version = import_module("vllm").__version__
    if not _KNOWN_VERSION.fullmatch(version):
        return leave_to_vllm(f"this is vLLM {version}, and moetune knows {KNOWN_VERSIONS}")
    try:
        from moetune.kernels.engines.vllm.runner import install

        install()
    except (ImportError, Unsupported) as error:
        leave_to_vllm(str(error))


def leave_to_vllm(reason: str) -> None:
    """Says once for each reason that layers keep vLLM's kernels, or raises in strict mode."""
    if os.environ.get(VARIABLE, "").strip().lower() == "strict":
        raise Unsupported(f"{VARIABLE} is strict, and moetune cannot serve a MoE layer: {reason}")
    _warn_once(reason)


@cache
def _warn_once(reason: str) -> None:
    log.warning("moetune: leaving MoE layers to vLLM's own kernels: %s", reason)
