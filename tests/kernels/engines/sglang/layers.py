"""Builds SGLang's real MoE layers, and loads them through its real weight loaders."""

from importlib import import_module

import torch

from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.quant import Scales
from tests.support.layers import Layer

FP8_ARGUMENTS = {"type": "float", "num_bits": 8, "symmetric": True}
# Each format's usual `quantization_config`.
CHECKPOINTS = {
    "fp8_block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8_token": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {**FP8_ARGUMENTS, "strategy": "channel"},
                "input_activations": {**FP8_ARGUMENTS, "strategy": "token", "dynamic": True},
            }
        },
    },
}


class SglangLayer(Layer):
    """A seeded layer, and SGLang's `FusedMoE` with this rank's part of its weights."""

    def __init__(self, shape, device, biased=False, checkpoint=None, **options):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
        from sglang.srt.layers.quantization import get_quantization_config

        super().__init__(shape, device, biased=biased)
        checkpoint = checkpoint or CHECKPOINTS.get(shape.quant)
        if checkpoint:
            reader = get_quantization_config(checkpoint["quant_method"])
            options["quant_config"] = reader.from_config(dict(checkpoint))
        with torch.device(device):
            self.experts = FusedMoE(
                num_experts=shape.expert,
                hidden_size=shape.model_dim,
                intermediate_size=shape.inter_dim,
                layer_id=0,
                top_k=shape.topk,
                params_dtype=self.inputs.x.dtype,
                prefix="model.layers.0.mlp.experts",
                is_gated=bool(shape.use_g1u1),
                apply_router_weight_on_input=bool(shape.doweight_stage1),
                num_fused_shared_experts=shape.shared_experts,
                with_bias=biased,
                **options,
            )
        self.load(self.weights)
        self.experts.quant_method.process_weights_after_loading(self.experts)

    def load(self, weights):
        """Loads each expert's projections one by one, as from a checkpoint."""
        parameters = dict(self.experts.named_parameters())
        shards = {"w13": ("w1", "w3")[: 1 + self.shape.use_g1u1], "w2": ("w2",)}
        for prefix, weight, scale, bias in (
            ("w13", weights.w1, weights.w1_scale, weights.w1_bias),
            ("w2", weights.w2, weights.w2_scale, weights.w2_bias),
        ):
            scales = Scales(None) if scale is None else Scales.of(scale)
            suffix = "_inv" if f"{prefix}_weight_scale_inv" in parameters else ""
            for name, tensor in (("weight", weight), (f"weight_scale{suffix}", scales.blocks)):
                if tensor is not None:
                    self._load(parameters[f"{prefix}_{name}"], name, tensor, shards[prefix])
            if f"{prefix}_input_scale" in parameters:
                parameters[f"{prefix}_input_scale"].data.copy_(scales.input_scale)
            if bias is not None:
                parameters[f"{prefix}_weight_bias"].data.copy_(bias)

    def _load(self, parameter, name, tensor, shards):
        for expert, whole in enumerate(tensor):
            is_scalar = self.shape.quant == "fp8_tensor" and "scale" in name
            parts = [whole.reshape(())] * 2 if is_scalar else whole.chunk(len(shards))
            for shard, part in zip(shards, parts, strict=False):
                parameter.weight_loader(parameter, part, name, shard, expert)

    @property
    def is_served(self):
        runner = self.experts.runner or self.experts.scheme.runner
        return type(runner.fused_func).__name__ == "Experts"

    def __call__(self, inputs=None, **arguments):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        x, weights, ids, _ = inputs or self.inputs
        with torch.no_grad(), poisoned_allocations():
            return self.experts(x.clone(), StandardTopKOutput(weights, ids, None), **arguments)


def serve(*layers, **options):
    """Offers the plug-in a model that has these layers."""
    verdicts = import_module("moetune.kernels.engines.sglang.plugin.verdicts")
    verdicts.serve(torch.nn.ModuleList(each.experts for each in layers), **options)
