"""`doctor`'s trial of the vLLM plug-in, which it runs as a module."""

import torch

from moetune.kernels.engines.common.trial import SAMPLE, Trial
from moetune.kernels.engines.vllm.plugin import PLUGIN, register
from moetune.kernels.harness.problems import MoeProblem


def _serve_sample(device: torch.device) -> None:
    """Raises Unsupported unless the layer is served."""
    register()

    from vllm.config import SchedulerConfig, set_current_vllm_config

    from moetune.kernels.engines.vllm import stock

    tokens = SAMPLE.token
    batches = SchedulerConfig.default_factory(
        max_model_len=tokens, max_num_batched_tokens=tokens, max_num_seqs=1
    )
    with set_current_vllm_config(stock.server_config(device.type, scheduler_config=batches)):
        with device:
            runner = stock.build_layer(SAMPLE)
        stock.load_weights(runner.routed_experts, MoeProblem(SAMPLE, device.type).weights())


TRIAL = Trial(PLUGIN, "vllm.general_plugins", "VLLM_PLUGINS", _serve_sample)

if __name__ == "__main__":
    TRIAL.main()
