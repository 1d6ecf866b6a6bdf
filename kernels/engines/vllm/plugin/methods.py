"""Turns a layer's quantisation method into one that lays its weights out for moetune."""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    int4_w4a16_moe_quant_config,
    mxfp4_w4a16_moe_quant_config,
    nvfp4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.utils import move_parameter, replace_parameter, retire_parameter

from moetune.kernels.engines.common import checkpoints
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.vllm.allow_list import INTERLEAVED
from moetune.kernels.engines.vllm.plugin.experts import MoetuneExperts
from moetune.kernels.ops.moe.layouts import prepared_operand
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.specs import FORMATS

Reader = Callable[[RoutedExperts, str], checkpoints.Loaded]

# The reader of each 4-bit method's weights, by the name of vLLM's class.
READERS: dict[str, Reader] = {
    "GptOssMxfp4MoEMethod": checkpoints.mxfp4,
    "Mxfp4MoEMethod": checkpoints.mxfp4,
    "MarlinMxfp4MoEMethod": checkpoints.mxfp4,
    "PackedMxfp4MoEMethod": checkpoints.packed_mxfp4,
    "INCMxfp4MoEMethod": checkpoints.packed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": checkpoints.packed_mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": checkpoints.packed_mxfp4,
    "ModelOptNvFp4FusedMoE": checkpoints.modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": checkpoints.compressed_tensors_nvfp4,
    "CompressedTensorsWNA16MoEMethod": checkpoints.compressed_tensors_int4,
    "AutoGPTQMoEMethod": checkpoints.gptq,
    "AutoAWQMoEMethod": checkpoints.awq,
}
# The parts of a checkpoint that no kernel reads once the weights are laid out.
SPENT_PARTS = (
    "qzeros", "weight_zero_point", "weight_scale_2", "weight_global_scale",
    "input_scale", "input_global_scale",
)  # fmt: skip


def adopt(layer: RoutedExperts, plugin_layer: PluginLayer) -> None:
    """Lays out a layer's loaded weights for moetune's experts, now and after each reload."""
    method = layer.quant_method
    layer.moetune, method.experts_cls = plugin_layer, MoetuneExperts
    if FORMATS[plugin_layer.spec.quant].fp8:
        # vLLM's loaders know these methods by class name, and their layout is already ours.
        method.fp8_backend = Fp8MoeBackend.OOT
    else:
        # The method keeps all that it learnt when it allocated the weights.
        method.__class__ = _subclass(method.__class__)
    method.process_weights_after_loading(layer)


class MoetuneUnquantizedMethod(UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        _zero_padding(layer)
        self.unquantized_backend = UnquantizedMoeBackend.TRITON  # which leaves the layout alone
        super().process_weights_after_loading(layer)


class _FourBitLayout(FusedMoEMethodBase):
    """Keeps the prepared weights as the layer's parameters, in place of the checkpoint's."""

    read: ClassVar[Reader]

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if layer.activation.value == INTERLEAVED:
            checkpoints.deinterleave(layer)
        for prefix in ("w13", "w2"):
            _lay_out(layer, prefix, type(self).read(layer, prefix))
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config, layer.moe_config, MoetuneExperts, layer._expert_routing_tables()
        )
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        spec, scales = layer.moetune.spec, (layer.w13_weight_scale, layer.w2_weight_scale)
        if spec.quant == "int4_w":
            return int4_w4a16_moe_quant_config(*scales, block_shape=[0, spec.block])
        if spec.quant == "nvfp4_w":
            return nvfp4_w4a16_moe_quant_config(layer.w13_row_scale, layer.w2_row_scale, *scales)
        return mxfp4_w4a16_moe_quant_config(*scales)


@cache
def _subclass(method: type) -> type:
    if method is UnquantizedFusedMoEMethod:
        return MoetuneUnquantizedMethod
    # vLLM's loaders look for words such as ModelOpt in the name.
    members = {"read": READERS[method.__name__], "__module__": __name__}
    return type(f"Moetune{method.__name__}", (_FourBitLayout, method), members)


def _lay_out(layer: RoutedExperts, prefix: str, loaded: checkpoints.Loaded) -> None:
    """Leaves the weight's tensors under the names by which MoetuneExperts reads them."""
    chip = chip_of(loaded.packed.device)
    operand = prepared_operand(loaded.packed, loaded.scales, layer.moetune.spec.quant, chip)
    for name, loaded_as, tensor in (
        ("weight", loaded.weight_name, operand.data),
        ("weight_scale", loaded.scale_name, operand.block_scales),
        ("row_scale", "row_scale", operand.row_scales),
        ("zero_point", "zero_point", operand.zero_points),
    ):
        replace_parameter(layer, f"{prefix}_{loaded_as}", tensor)
        if loaded_as != name:
            move_parameter(layer, f"{prefix}_{loaded_as}", f"{prefix}_{name}")
    for part in SPENT_PARTS:
        if getattr(layer, f"{prefix}_{part}", None) is not None:
            retire_parameter(layer, f"{prefix}_{part}")
    # GPTQ's method makes room for biases, which few of its checkpoints have.
    if not layer.moe_config.has_bias and f"{prefix}_bias" not in layer._loaded_expert_biases:
        replace_parameter(layer, f"{prefix}_bias", None)


def _zero_padding(layer: RoutedExperts) -> None:
    """Zeroes the padding of 16-bit weights, which vLLM leaves uninitialised."""
    config = layer.moe_config
    width, hidden = config.intermediate_size_per_partition_unpadded, config.hidden_dim_unpadded
    if layer.moetune.spec.interleaved:
        w1 = layer.w13_weight.data.unflatten(1, (-1, 2)).transpose(1, 2)
    else:
        w1 = layer.w13_weight.data.unflatten(1, (config.w13_num_shards, -1))
    w2 = layer.w2_weight.data
    for padding in (w1[:, :, width:], w1[..., hidden:], w2[:, hidden:], w2[..., width:]):
        padding.zero_()
