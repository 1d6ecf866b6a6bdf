"""The kernels that the installed AITER lists for a shape, less those known not to run on it.

Each family has its own kind of list: a code generator, a manifest or a registry. A list that
cannot be read gives a warning, unless this AITER has no launcher for the family either.
"""

import csv
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moetune.kernels.backends.aiter import callers, dispatch, mxmoe, names, rows
from moetune.kernels.backends.aiter.failures import summary
from moetune.kernels.backends.aiter.installed import CK_LISTS, FLYDSL_LISTS, Aiter, Lacking
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Params
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.shapes import (
    BF16,
    FP4,
    FP8,
    FP8_FNUZ,
    GELU,
    INT4,
    INT8,
    PER_1X32,
    PER_1X128,
    PER_TENSOR,
    PER_TOKEN,
    SILU,
    SWIGLU,
    MoeShape,
)

BLOCK_SIZES = (16, 32, 64, 128)
_ASM_DTYPES = {FP8: "Fp8", FP8_FNUZ: "Fp8", INT8: "Int8", FP4: "MXfp4"}
_FLYDSL_DTYPES = {FP4: "fp4", FP8: "fp8", FP8_FNUZ: "fp8", BF16: "bf16", INT4: "int4"}
_V2_LAUNCHER = ("aiter.ops.flydsl.kernels.mxmoe_dispatcher", "mxfp4_moe_gemm2")
_OPUS_LISTS = "opus_moe/opus_moe_common.py"
_OPUS_K_STEP = 128
# A whole-layer kernel sorts by the tile in its name. AITER's own rows all give this block_m.
_WHOLE_LAYER_BLOCK_M = 16


@dataclass(frozen=True)
class Kernel:
    """One stage's kernel at one block_m. With `by_expert`, rows pass on sorted by expert."""

    family: Family
    stage: int
    name: str
    block_m: int
    by_expert: bool = False
    params: Params = ()


def kernels_for(aiter: Aiter, shape: MoeShape) -> tuple[list[Kernel], list[str]]:
    """The kernels, and a warning for each family that could not be listed."""
    found: list[Kernel] = []
    warnings = []
    for family, list_kernels in _LISTS.items():
        try:
            found += [*list_kernels(aiter, shape)]
        except Exception as error:  # A changed signature or field fails as a missing name does.
            if not isinstance(error, Lacking) or dispatch.has_launcher(aiter, family):
                warnings.append(f"AITER's {family.value} kernels are not tuned: {summary(error)}")
    return list(dict.fromkeys(found)), warnings


def ck_kernels(aiter: Aiter, shape: MoeShape, *, split: bool = False) -> list[Kernel]:
    """CK's kernels for both stages. With `split`, stage 1's are those that split K."""
    if shape.q_dtype_a != shape.q_dtype_w or shape.quant == "mxfp8":
        return []
    first_list, second_list = (aiter.find(CK_LISTS, f"get_gemm{n}_kernels_list") for n in (1, 2))
    dtypes = (shape.q_dtype_a, shape.q_dtype_w, shape.dtype)
    codes = [aiter.root.dtype2str_dict[torch_dtype(dtype)] for dtype in dtypes]
    common = (*codes, False, int(aiter.member(shape.q_type)))
    weighted = bool(shape.doweight_stage1)
    try:
        _, first = first_list(*common, shape.activation, weighted, True, split)
    except KeyError:
        if shape.act_type in (SILU, GELU):
            raise
        return []  # CK lacks the activation. Older versions list GELU's kernels instead.
    named = [kernel for kernel in first.values() if f"_{shape.activation}_" in kernel.name]
    _, second = second_list(*common, not weighted, True)
    return [
        Kernel(Family.CK, stage, kernel.name, kernel.MPerBlock)
        for stage, instances in ((1, named), (2, second.values() if named else ()))
        for kernel in instances
        if kernel.MPerBlock in BLOCK_SIZES
    ]


def extra_tiles(aiter: Aiter, listed: Iterable[Kernel]) -> Iterator[Kernel]:
    """FlyDSL's atomic stage 2 at half the height of a registered tile, where that is missing."""
    for kernel in listed:
        name = names.parse(kernel.name)
        if not name or kernel.family is not Family.FLYDSL or name.words != ("atomic",):
            continue
        height = name.tile[0] // 2
        halved = kernel.name.replace(f"_t{name.tile[0]}x", f"_t{height}x")
        if height in BLOCK_SIZES and aiter.flydsl.get_flydsl_kernel_params(halved) is None:
            mark = ((rows.EXTRA_TILE, True),)
            retiled = f"{halved}_sbm{kernel.block_m}"
            yield Kernel(Family.FLYDSL, 2, retiled, kernel.block_m, params=mark)


def _manifest(aiter: Aiter, folder: str, name: str) -> list[dict[str, str]]:
    """The rows of a manifest of asm kernels. It may be absent only if its kernels are too."""
    path = Path(aiter.core.get_asm_dir(), folder, name)
    if not path.is_file():
        # A code object's name starts and ends as its manifest's does, but for its tile.
        kind, _, rest = path.stem.partition("_g1u1")
        pattern = f"{kind}_g1u1*tkw1*.co" if rest.endswith("tkw1") else f"{kind}_g1u1*.co"
        is_common = folder in ("fmoe/silu", "fmoe_2stages")
        if any(path.parent.glob(pattern)) or (is_common and not path.parent.is_dir()):
            raise Lacking(f"this AITER has no {folder}/{name}")
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _asm_one_stage(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    # The unquantised kernels are launched without a name.
    dtype = _ASM_DTYPES.get(shape.q_dtype_a)
    if not dtype or shape.q_dtype_a != shape.q_dtype_w or shape.quant == "mxfp8":
        return
    kinds = {
        PER_TOKEN: [f"pertoken{dtype}"],
        PER_1X32: [f"pertoken{dtype}"],
        PER_1X128: [f"blockscale{dtype}", "blockscaleBf16"],
    }
    out, act = "bf16" if shape.dtype == BF16 else "fp16", shape.activation
    weighted = "_tkw1" if shape.doweight_stage1 else ""
    for kind in kinds.get(shape.q_type, ()):
        manifest = f"fmoe_{out}_{kind}_g1u1_{act}{weighted}.csv"
        for entry in _manifest(aiter, f"fmoe/{act}", manifest):
            name, tile_n = entry["knl_name"], int(entry["subGU_n"])
            flat = int(entry.get("flat") or 0)
            routes_itself = flat in rows.SELF_ROUTING.values()
            if shape.inter_dim % tile_n or int(entry["smf"]):
                continue
            if routes_itself and shape.ep > 1:  # It takes no expert mask.
                continue
            if flat == rows.POST_REDUCE and shape.inter_dim != tile_n:
                continue
            # `xbf16` chooses the manifest in which the launcher looks, whatever the name says.
            xbf16 = int(kind == "blockscaleBf16" or routes_itself)
            params = rows.flag_params(name, run_1stage=1, xbf16=xbf16, flat=flat)
            yield Kernel(Family.ASM_ONE_STAGE, 1, name, int(entry["subGU_m"]), params=params)


def _asm_stage1(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.dtype != BF16 or shape.act_type not in (SILU, GELU):
        return
    if shape.q_type not in (PER_TENSOR, PER_TOKEN, PER_1X128):
        return
    scaling = "_blockscale" if shape.q_type == PER_1X128 else ""
    weighted = "_doweight" if shape.doweight_stage1 else ""
    kind = _ASM_DTYPES[shape.q_dtype_a] + scaling + weighted
    for entry in _manifest(aiter, "fmoe_2stages", f"fmoe_stage1_bf16_pertoken{kind}_g1u1.csv"):
        if int(entry["tile_m"]) in BLOCK_SIZES and shape.inter_dim % int(entry["tile_n"]) == 0:
            yield Kernel(Family.ASM, 1, entry["knl_name"], int(entry["tile_m"]))


def _cktile(aiter: Aiter, shape: MoeShape) -> list[Kernel]:
    """CK-tile's second stage. Its pair of stages is chosen by `ksplit`, and has no names."""
    sizes = (32, 64) if shape.quant == "mxfp4_a8" else ()
    return [Kernel(Family.CKTILE, 2, names.CKTILE_LABELS[1], size) for size in sizes]


def _flydsl_dtypes(shape: MoeShape) -> tuple[str, str, str] | None:
    """FlyDSL's names for the activations, the weights and the output, if it serves them."""
    if shape.q_type != PER_1X32 or shape.q_dtype_a not in _FLYDSL_DTYPES:
        return None
    # Under SiLU or GELU, `fused_moe` would quantise a 16-bit kernel's output all the same.
    if shape.quant == "mxfp4_w" and shape.act_type in (SILU, GELU):
        return None
    out = "bf16" if shape.dtype == BF16 else "f16"
    return _FLYDSL_DTYPES[shape.q_dtype_a], _FLYDSL_DTYPES[shape.q_dtype_w], out


def _can_pass_by_expert(shape: MoeShape) -> bool:
    """Whether `by_expert` kernels fit: they write bf16, and weight routes only in stage 2."""
    return shape.dtype == BF16 and not shape.doweight_stage1


def _flydsl_registry(aiter: Aiter, name: str) -> Any:
    aiter.find("flydsl", "__version__")
    return aiter.find(FLYDSL_LISTS, name)


def _flydsl_bf16(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    """Newer versions' kernels for unquantised weights, the only ones of those that clamp."""
    is_padded = shape.hidden_pad or shape.intermediate_pad
    if shape.act_type not in (SILU, SWIGLU) or is_padded or not _can_pass_by_expert(shape):
        return
    if not aiter.has(FLYDSL_LISTS, "get_flydsl_stage1_kernels_a16w16"):
        return
    for stage, fits in ((1, _stage1_fits), (2, _stage2_fits)):
        listed = _flydsl_registry(aiter, f"get_flydsl_stage{stage}_kernels_a16w16")("bf16")
        for name, tile in listed.items():
            if fits(shape, tile):
                yield Kernel(Family.FLYDSL, stage, name, tile["tile_m"], by_expert=True)


def _flydsl(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.quant == "bf16":
        yield from _flydsl_bf16(aiter, shape)
    if not (dtypes := _flydsl_dtypes(shape)):
        return
    dtype, weights, out = dtypes
    suffix, arguments = ("_int4_bf16", (out,)) if weights == "int4" else ("", dtypes)
    first, second = (
        _flydsl_registry(aiter, f"get_flydsl_stage{stage}_kernels{suffix}")(*arguments)
        for stage in (1, 2)
    )
    parameters_of = _flydsl_registry(aiter, "get_flydsl_kernel_params")
    interleaved = aiter.interleaves_gate(shape)
    for name, tile in first.items():
        # The wrapper runs GELU as SiLU.
        if shape.act_type == GELU or interleaved != (tile.get("gate_mode") == "interleave"):
            continue
        if not _stage1_fits(shape, tile):
            continue
        splits = tile.get("k_batch", 1) > 1
        if not splits:
            yield Kernel(Family.FLYDSL, 1, name, tile["tile_m"])
        if dtype != "bf16" and parameters_of(f"{name}_{dtype}"):
            yield Kernel(Family.FLYDSL, 1, f"{name}_{dtype}", tile["tile_m"])
            if _can_pass_by_expert(shape) and not splits:
                yield Kernel(Family.FLYDSL, 1, f"{name}_{dtype}", tile["tile_m"], by_expert=True)
    for name, tile in second.items():
        if not _stage2_fits(shape, tile) or _repeats_another(aiter, tile):
            continue
        yield Kernel(Family.FLYDSL, 2, name, tile["tile_m"])
        doubled = 2 * tile["tile_m"]
        if dtype != "bf16" and doubled in BLOCK_SIZES and parameters_of(f"{name}_sbm{doubled}"):
            yield Kernel(Family.FLYDSL, 2, f"{name}_sbm{doubled}", doubled)


def _flydsl_v2(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    dtypes = _flydsl_dtypes(shape)
    if not dtypes or dtypes[0] == "bf16" or not _can_pass_by_expert(shape):
        return
    list_kernels = _flydsl_registry(aiter, "get_flydsl_stage2_v2_kernels")
    # Older versions take a bias for this stage, and never pass it on to the kernel.
    if callers.has_biases(shape) and not _takes_bias(aiter.find(*_V2_LAUNCHER)):
        return
    # Without this test, a scatter kernel on a shape that lacks it is tried, and is invalid.
    test = ("aiter.ops.moe_mxfp4_aux", "is_mxfp4_moe_scatter_supported")
    scatters = not aiter.has(*test) or aiter.find(*test)(shape.model_dim, shape.topk)
    for block_m in BLOCK_SIZES:
        for name in list_kernels(*dtypes, block_m, shape.model_dim, shape.inter_dim):
            if scatters or "_scatter" not in name:
                yield Kernel(Family.FLYDSL_V2, 2, name, block_m, by_expert=True)


def _takes_bias(launcher: Callable[..., Any]) -> bool:
    return "bias" in inspect.signature(launcher).parameters


def _stage1_fits(shape: MoeShape, tile: Mapping[str, Any]) -> bool:
    waves_on_k = tile.get("k_wave", 1)
    if shape.model_dim % (tile.get("k_batch", 1) * waves_on_k * tile["tile_k"]):
        return False  # This can fault the GPU.
    if shape.inter_dim % tile["tile_n"]:
        return False  # Another tile would run under this name.
    if tile["a_dtype"] != "bf16":
        return True
    # Each wave needs a whole 16-column fragment, and the 16-bit launcher drops `waves_per_eu`.
    return tile["tile_n"] * waves_on_k >= 64 and tile.get("waves_per_eu", 1) == 1


def _stage2_fits(shape: MoeShape, tile: Mapping[str, Any]) -> bool:
    overflows_lds = tile["a_dtype"] == "bf16" and tile["tile_n"] > 128
    divides = shape.model_dim % tile["tile_n"] == 0 and shape.inter_dim % tile["tile_k"] == 0
    return divides and not overflows_lds


def _repeats_another(aiter: Aiter, tile: Mapping[str, Any]) -> bool:
    """Whether a stage 2 differs from another only by a setting that its launcher drops."""
    if tile["a_dtype"] == "bf16":
        return bool(tile.get("persist")) or tile["mode"] != "atomic"
    if tile["a_dtype"] == "fp8" and tile.get("persist"):
        return True
    return bool(tile.get("b_nt")) and aiter.flydsl_stage2_drops_nt


def _mxmoe(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.quant not in ("mxfp4", "mxfp4_a8") or not _can_pass_by_expert(shape):
        return
    if shape.act_type == GELU or shape.ep > 1 or not mxmoe.has_sorter(aiter, shape):
        return
    aiter.find("flydsl", "__version__")
    if first := list(mxmoe.first_stages(aiter, shape)):
        for stage, listed in ((1, first), (2, mxmoe.second_stages(aiter, shape))):
            for name, block_m in listed:
                yield Kernel(Family.MXMOE, stage, name, block_m, by_expert=True)


def _opus(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.quant != "mxfp4_a8" or aiter.gfx != "gfx950" or shape.inter_dim % _OPUS_K_STEP:
        return
    if _can_pass_by_expert(shape):
        for instance in aiter.find(_OPUS_LISTS, "opus_a8w4_stage1_instances_for_shape")(
            model_dim=shape.model_dim,
            logical_inter_dim=shape.inter_dim,
            inter_dim_pad=shape.intermediate_pad,
        ):
            for by_expert in (False, True):
                yield Kernel(Family.OPUS, 1, instance.profile_name, instance.block_m, by_expert)
    second = aiter.find(_OPUS_LISTS, "get_opus_a8w4_stage2_kernels")(token=shape.token)
    for name, tile in second.items():
        if shape.model_dim % tile["kernel_block_n"] == 0:
            yield Kernel(Family.OPUS, 2, name, tile["sort_block_m"])
            sorted_twin = name.replace("opus_moe2_", "opus_moe2_layout_", 1)
            yield Kernel(Family.OPUS, 2, sorted_twin, tile["sort_block_m"], by_expert=True)


def _whole_layer(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if aiter.gfx == "gfx942" and shape.format.fp8_scaling in ("row", "tensor") and shape.ep == 1:
        for config in aiter.find("aiter.ops.flydsl.fused_moe_gfx942", "get_tune_space")():
            name = f"impl__flydsl_gfx942__{config}"
            yield Kernel(Family.WHOLE_LAYER, 1, name, _WHOLE_LAYER_BLOCK_M)


_LISTS: dict[Family, Callable[[Aiter, MoeShape], Iterable[Kernel]]] = {
    Family.ASM_ONE_STAGE: _asm_one_stage,
    Family.CK: ck_kernels,
    Family.ASM: _asm_stage1,
    Family.FLYDSL: _flydsl,
    Family.FLYDSL_V2: _flydsl_v2,
    Family.MXMOE: _mxmoe,
    Family.OPUS: _opus,
    Family.CKTILE: _cktile,
    Family.WHOLE_LAYER: _whole_layer,
}
