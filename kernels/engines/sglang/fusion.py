"""Where SGLang 1.0 runs a model's shared expert as one more routed expert, unless told not to.

Each family's rule is its model class's `shared_experts_fusion_disable_reason`, on a server with
no all-to-all backend.
"""

from collections.abc import Callable

from moetune.kernels.engines.common.keys import Layer


def fuses_shared(layer: Layer) -> bool:
    """`layer` has the shared experts among its own already."""
    checkpoint = layer.checkpoint
    rule = next((rule for family, rule in _FAMILIES.items() if checkpoint.is_of(family)), None)
    return rule is not None and not checkpoint.shared_differs and rule(layer)


def _outside_nvidias_ep(layer: Layer) -> bool:
    return layer.is_on_amd or layer.shape.ep == 1


def _on_nvidia_without_ep(layer: Layer) -> bool:
    return not layer.is_on_amd and layer.shape.ep == 1


def _deepseek_v3(layer: Layer) -> bool:
    shape, method = layer.shape, layer.checkpoint.method
    # Kimi K2 has 384 experts, and only Quark stores its shared one as it does the others.
    is_listed = shape.global_experts == 257 or (shape.global_experts, method) == (385, "quark")
    is_packed = (method, shape.quant) == ("compressed-tensors", "int4_w")
    is_on_marlin = (method, shape.quant, layer.arch) == ("modelopt", "nvfp4_w", "sm_90")
    return is_listed and not (is_packed or is_on_marlin) and _outside_nvidias_ep(layer)


def _glm_5_next(layer: Layer) -> bool:
    shape, method = layer.shape, layer.checkpoint.method
    if not layer.is_on_amd:
        return shape.ep == 1
    # Only GLM-5.3-Flash has been validated there, at TP 4 and 8.
    is_flash = (shape.model_dim, shape.expert, shape.topk) == (4096, 289, 9)
    is_format = (method, shape.quant) in (("fp8", "fp8_block"), ("quark", "mxfp4"))
    return layer.arch == "gfx950" and is_flash and shape.inter_dim in (256, 512) and is_format


def _ling_3(layer: Layer) -> bool:
    shape = layer.shape
    has_partial_block = shape.quant == "fp8_block" and shape.inter_dim % shape.quant_block
    return not has_partial_block or _on_nvidia_without_ep(layer)


def _minimax_m3(layer: Layer) -> bool:
    return layer.shape.ep == 1 and (layer.arch == "gfx950" or not layer.is_on_amd)


# The first family that fits a model decides. None is for one that a later name would catch.
_FAMILIES: dict[str, Callable[[Layer], bool] | None] = {
    **dict.fromkeys(("deepseekv32", "gigachat35", "gigachat4")),
    **dict.fromkeys(("deepseekv3", "kimik2", "glmmoedsa"), _deepseek_v3),
    **dict.fromkeys(("glm4moelite", "glm4vmoe"), _on_nvidia_without_ep),
    **dict.fromkeys(("glm4moe", "minicpm5"), _outside_nvidias_ep),
    **dict.fromkeys(("qwen35moe", "qwen4exp"), lambda layer: layer.is_on_amd),
    "qwen3next": lambda _: True,
    "dots3": lambda layer: layer.shape.expert == 257 and _on_nvidia_without_ep(layer),
    "glm5next": _glm_5_next,
    "bailingmoev3": _ling_3,
    "minimaxm3": _minimax_m3,
}
