"""The SGLang plug-in. SGLang calls `register` in each of its processes, through an entry point.

Without MOETUNE_SGLANG it imports nothing more and changes nothing.
"""

import logging
from importlib import import_module

from moetune.kernels.engines.common.plugin import Plugin, Unsupported

PLUGIN = Plugin(
    title="SGLang",
    variable="MOETUNE_SGLANG",
    log=logging.getLogger("sglang.moetune"),
    trial=f"{__name__}.trial",
    trial_variables={"HF_HUB_OFFLINE": "1", "SGLANG_ENABLE_JIT_DEEPGEMM": "0"},
)


def register() -> None:
    """With MOETUNE_SGLANG set, has each model that SGLang loads run moetune's MoE kernels."""
    if not PLUGIN.is_on():
        return
    try:
        import_module(f"{__name__}.verdicts").install()
    except Exception as error:  # A new SGLang may have changed anything that we import.
        try:
            PLUGIN.decline(error)
        except Unsupported as refusal:  # SGLang would only log it, and start all the same.
            raise SystemExit(str(refusal)) from error
