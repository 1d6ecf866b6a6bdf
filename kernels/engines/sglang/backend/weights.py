"""Weights and scales as SGLang's loaders leave them for its Triton kernels."""

from moetune.kernels.backends.json_configs.weights import LoadedWeights, loaded_weights
from moetune.kernels.engines.sglang.file_names import finer_block
from moetune.kernels.reference import MoeWeights
from moetune.kernels.shapes import MoeShape


def sglang_weights(shape: MoeShape, plain: MoeWeights) -> LoadedWeights:
    """A copy of plain weights. Where the width ends inside a block, the scales are repeated."""
    weights, finer = loaded_weights(shape, plain), finer_block(shape)
    if finer == shape.quant_block or weights.w1_scale is None or weights.w2_scale is None:
        return weights
    repeats = shape.quant_block // finer
    w1_scale = weights.w1_scale.repeat_interleave(repeats, 1)[:, : weights.w1.size(1) // finer]
    w2_scale = weights.w2_scale.repeat_interleave(repeats, 2)[..., : shape.inter_dim // finer]
    return weights._replace(w1_scale=w1_scale.contiguous(), w2_scale=w2_scale.contiguous())
