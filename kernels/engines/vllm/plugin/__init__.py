"""The vLLM plug-in. vLLM calls `register` in each of its processes, through an entry point.

Without MOETUNE_VLLM it imports nothing more and changes nothing.
"""

import logging
from importlib import import_module

from moetune.kernels.engines.common.plugin import Plugin

PLUGIN = Plugin(
    title="vLLM",
    variable="MOETUNE_VLLM",
    # A child of vLLM's logger, so that it follows the server's logging settings.
    log=logging.getLogger("vllm.moetune"),
    trial=f"{__name__}.trial",
    # These keep vLLM from reporting usage, and from asking the network for this machine's address.
    trial_variables={
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    },
)


def register() -> None:
    """With MOETUNE_VLLM set, makes the MoE layers that vLLM builds run moetune's kernels."""
    if not PLUGIN.is_on():
        return
    try:
        import_module(f"{__name__}.runner").install()
    except Exception as error:  # A new vLLM may have changed anything that we import.
        PLUGIN.decline(error)
