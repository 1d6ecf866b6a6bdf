"""`doctor`'s trial of the SGLang plug-in, which it runs as a module."""

from importlib import import_module

import torch

from moetune.kernels.engines.common.trial import SAMPLE, Trial
from moetune.kernels.engines.sglang.plugin import PLUGIN
from moetune.kernels.harness.problems import MoeProblem


def _serve_sample(device: torch.device) -> None:
    """Raises Unsupported unless the layer is served."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    from moetune.kernels.engines.sglang.stock import lone_rank

    verdicts, tokens = import_module(f"{__package__}.verdicts"), SAMPLE.token
    verdicts.install()
    with lone_rank(chunked_prefill_size=tokens, max_running_requests=tokens):
        with device:
            layer = FusedMoE(
                num_experts=SAMPLE.expert,
                hidden_size=SAMPLE.model_dim,
                intermediate_size=SAMPLE.inter_dim,
                layer_id=0,
                top_k=SAMPLE.topk,
                params_dtype=torch.bfloat16,
            )
        weights = MoeProblem(SAMPLE, device.type).weights()
        layer.w13_weight.data.copy_(weights.w1)
        layer.w2_weight.data.copy_(weights.w2)
        verdicts.serve(torch.nn.ModuleDict({"experts": layer}))


TRIAL = Trial(PLUGIN, "sglang.srt.plugins", "SGLANG_PLUGINS", _serve_sample)

if __name__ == "__main__":
    TRIAL.main()
