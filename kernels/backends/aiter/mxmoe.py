"""The names of mxmoe's kernels. AITER has no list of them, only sets of variants and a test."""

import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.shapes import SILU, MoeShape

_SORTER = "kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py"
_VARIANTS = ("aiter.ops.flydsl.mxfp4_kname", "MXFP4_G1_VARIANTS")
_STAGE1, _STAGE2 = (f"aiter.ops.flydsl.mxfp4_gemm{stage}_kernels" for stage in (1, 2))
_TILE = 256
# `_f4out` is left out: it is the plain kernel, or by a variable a lossy one.
_EPILOGUES = {"atomic": "_atomic", "nonatomic": "", "nonatomic_cshuffle": "_cshuffle"}
# The further axes of newer versions' stage 1, as arguments of their test. The first value of each
# is the only one that older versions have.
_AXES = {
    "BN": (_TILE, 128, 64),
    "prefetch_hidden": (False, True),
    "k_wave": (1, 2, 4),
    "num_waves": (4, 2),
}
_XCD_SWIZZLES = (0, 2, 4)


def has_sorter(aiter: Aiter, shape: MoeShape) -> bool:
    """Whether the shape is among those for which mxmoe's own sorter is generated."""
    test = ("aiter.ops.moe_mxfp4_aux", "is_mxfp4_moe_shape_supported")
    if aiter.has(*test):
        return aiter.find(*test)(shape.expert, shape.model_dim, shape.inter_dim, shape.topk)
    # The sorter of these versions holds for any width of a listed shape.
    listed = {(expert, dim, topk) for expert, dim, _, topk in aiter.find(_SORTER, "SHAPES")}
    return (shape.expert, shape.model_dim, shape.topk) in listed and shape.inter_dim % _TILE == 0


def first_stages(aiter: Aiter, shape: MoeShape) -> Iterator[tuple[str, int]]:
    """Each name with its block_m."""
    dtype = "fp4" if shape.quant == "mxfp4" else "fp8"
    if aiter.has(*_VARIANTS):
        variants = aiter.find(*_VARIANTS).get(dtype, ())
    else:  # The versions with this set run SiLU on FP4, whatever the call asks for.
        variants = aiter.find(_STAGE1, "_SUPPORTED")
        variants = variants if (dtype, shape.act_type) == ("fp4", SILU) else ()
    if not variants:
        return
    require = aiter.find(_STAGE1, "_assert_supported")
    has_axes = _AXES.keys() <= inspect.signature(require).parameters.keys()
    axes = [values if has_axes else values[:1] for values in _AXES.values()]
    for (block_m, non_temporal, inline), *values in product(sorted(variants), *axes):
        options = dict(zip(_AXES, values, strict=True))
        options |= {"BM": block_m, "BK": _TILE, "use_nt": non_temporal, "inline_quant": inline}
        options |= {"a_dtype": dtype, "out_dtype": dtype, "act": shape.activation}
        if not has_axes or _is_supported(require, shape, options):
            for swizzle in _XCD_SWIZZLES if has_axes else _XCD_SWIZZLES[:1]:
                yield _first_name(options, swizzle), block_m


def second_stages(aiter: Aiter, shape: MoeShape) -> Iterator[tuple[str, int]]:
    """Each name with its block_m. FP8 activations have only FlyDSL's second stages."""
    if shape.quant != "mxfp4" or shape.inter_dim % _TILE:
        return
    for block_m, non_temporal, epilogue in sorted(aiter.find(_STAGE2, "_SUPPORTED")):
        if epilogue in _EPILOGUES:
            words = _EPILOGUES[epilogue] + "_nt" * non_temporal
            yield f"flydsl_mxmoe_g2_a4w4_{block_m}x{_TILE}x{_TILE}{words}", block_m


def _is_supported(require: Callable[..., None], shape: MoeShape, options: dict[str, Any]) -> bool:
    if options["prefetch_hidden"] and not options["inline_quant"]:
        return False  # Only the inline quantiser loads the hidden states.
    is_native = (options["BM"], options["out_dtype"]) == (16, "fp4")
    sizes = {"D_HIDDEN": shape.model_dim, "D_INTER": shape.inter_dim}
    try:
        require(**sizes, **options, native_scale_layout=is_native)
    except NotImplementedError:
        return False
    return True


def _first_name(options: dict[str, Any], swizzle: int) -> str:
    is_fp8 = options["a_dtype"] == "fp8"
    words = {
        "f16in": options["inline_quant"],
        "hpf": options["prefetch_hidden"],
        "nt": options["use_nt"],
        "fp8out": is_fp8,
        options["act"]: options["act"] != "silu",
        f"kw{options['k_wave']}": options["k_wave"] > 1,
        f"xcd{swizzle}": swizzle,
        "w2": options["num_waves"] == 2,
    }
    head = f"flydsl_mxmoe_g1_a{8 if is_fp8 else 4}w4_{options['BM']}x{options['BN']}x{_TILE}"
    return "_".join([head, *filter(words.get, words)])
