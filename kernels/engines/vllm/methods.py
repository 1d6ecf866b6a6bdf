"""Turns a layer's quantisation method into one that lays its weights out for moetune."""

import torch
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    mxfp4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.utils import replace_parameter

from moetune.kernels.engines.served import ServedLayer
from moetune.kernels.engines.vllm.experts import MoetuneExperts
from moetune.kernels.engines.vllm.support import INTERLEAVED
from moetune.kernels.moe.layouts import prepared_operand
from moetune.kernels.moe.specs import FP8_QUANTS
from moetune.kernels.runtime.tensors import chip_of


def adopt(layer: RoutedExperts, served: ServedLayer) -> None:
    """Makes a layer that has yet to load its weights build moetune's experts when it has."""
    method = layer.quant_method
    layer.moetune, method.experts_cls = served, MoetuneExperts
    if served.spec.quant in FP8_QUANTS:
        # vLLM's loaders know these methods by class name, and their layout is already ours.
        method.fp8_backend = Fp8MoeBackend.OOT
    else:
        # The method keeps all that it learnt when it allocated the weights.
        method.__class__ = _SUBCLASSES[type(method)]
    # vLLM then refuses weights that another process has laid out for other kernels.
    if method.supports_pre_processed_weights:
        method.supports_pre_processed_weights = False


class MoetuneUnquantizedMethod(UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        _put_gate_rows_first(layer)
        _zero_padding(layer)
        self.unquantized_backend = UnquantizedMoeBackend.TRITON  # which leaves the layout alone
        super().process_weights_after_loading(layer)


class _Mxfp4Layout(FusedMoEMethodBase):
    """Keeps the arranged weights as the layer's parameters, in place of the checkpoint's."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        _put_gate_rows_first(layer)
        for prefix in ("w13", "w2"):
            names = [f"{prefix}_{part}" for part in ("weight", "weight_scale", "row_scale")]
            weight, scale = (getattr(layer, name).data for name in names[:2])
            operand = prepared_operand(weight, scale, "mxfp4_w", chip_of(weight.device))
            for name, tensor in zip(names, operand[:3], strict=True):
                replace_parameter(layer, name, tensor)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config, layer.moe_config, MoetuneExperts, layer._expert_routing_tables()
        )
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        return mxfp4_w4a16_moe_quant_config(layer.w13_weight_scale, layer.w2_weight_scale)


class MoetuneGptOssMxfp4Method(_Mxfp4Layout, GptOssMxfp4MoEMethod):
    pass


class MoetuneMxfp4Method(_Mxfp4Layout, Mxfp4MoEMethod):
    pass


_SUBCLASSES = {
    UnquantizedFusedMoEMethod: MoetuneUnquantizedMethod,
    GptOssMxfp4MoEMethod: MoetuneGptOssMxfp4Method,
    Mxfp4MoEMethod: MoetuneMxfp4Method,
}


def _put_gate_rows_first(layer: RoutedExperts) -> None:
    if layer.activation.value == INTERLEAVED:
        for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
            if (rows := getattr(layer, name, None)) is not None:
                rows.data.copy_(torch.cat([rows[:, 0::2], rows[:, 1::2]], 1))


def _zero_padding(layer: RoutedExperts) -> None:
    """vLLM pads 16-bit weights for the kernels that it chose, with uninitialised memory."""
    config = layer.moe_config
    width, hidden = config.intermediate_size_per_partition_unpadded, config.hidden_dim_unpadded
    w1 = layer.w13_weight.data.unflatten(1, (config.w13_num_shards, -1))
    w2 = layer.w2_weight.data
    for padding in (w1[:, :, width:], w1[..., hidden:], w2[:, hidden:], w2[..., width:]):
        padding.zero_()
