"""The kernels that the installed AITER lists for a shape, less those known not to run on it."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moetune.kernels.backends.aiter import names, rows
from moetune.kernels.backends.aiter.installed import CK_LISTS, Aiter
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Params
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.shapes import (
    BF16,
    FP4,
    FP8,
    FP8_FNUZ,
    GELU,
    INT8,
    PER_1X32,
    PER_1X128,
    PER_TENSOR,
    PER_TOKEN,
    SILU,
    MoeShape,
)

BLOCK_SIZES = (16, 32, 64, 128)
_ASM_DTYPES = {FP8: "Fp8", FP8_FNUZ: "Fp8", INT8: "Int8", FP4: "MXfp4"}
_FLYDSL_DTYPES = {FP4: "fp4", FP8: "fp8", FP8_FNUZ: "fp8", BF16: "bf16"}
_MXMOE_SORTER = "kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py"
_MXMOE_TILE = 256
# `_f4out` is left out: it is the plain kernel, or by a variable a lossy one.
_MXMOE_EPILOGUES = {"atomic": "_atomic", "nonatomic": "", "nonatomic_cshuffle": "_cshuffle"}
_OPUS_LISTS = "opus_moe/opus_moe_common.py"
_OPUS_K_STEP = 128


@dataclass(frozen=True)
class Kernel:
    """One stage under one block_m. `by_expert` kernels pass rows on in sorted order."""

    family: Family
    stage: int
    name: str
    block_m: int
    by_expert: bool = False
    params: Params = ()


def kernels_for(aiter: Aiter, shape: MoeShape) -> list[Kernel]:
    found = [*_asm_one_stage(aiter, shape), *ck_kernels(aiter, shape), *_asm_stage1(aiter, shape)]
    if shape.q_dtype_w == FP4:
        found += [*_flydsl(aiter, shape), *_mxmoe(aiter, shape), *_opus(aiter, shape)]
        if shape.quant == "mxfp4_a8":
            found += [Kernel(Family.CKTILE, 2, names.CKTILE_LABELS[1], size) for size in (32, 64)]
    return list(dict.fromkeys(found))


def ck_kernels(aiter: Aiter, shape: MoeShape, *, split: bool = False) -> list[Kernel]:
    """With `split`, stage 1's are those of the module that splits K."""
    if shape.q_dtype_a != shape.q_dtype_w:
        return []
    lists = aiter.source_module(CK_LISTS)
    dtypes = (shape.q_dtype_a, shape.q_dtype_w, shape.dtype)
    codes = [aiter.root.dtype2str_dict[torch_dtype(dtype)] for dtype in dtypes]
    common = (*codes, False, int(aiter.member(shape.q_type)))
    weighted = bool(shape.doweight_stage1)
    try:
        _, first = lists.get_gemm1_kernels_list(*common, shape.activation, weighted, True, split)
    except KeyError:  # CK lacks the activation, which older versions take for GELU instead
        return []
    named = [kernel for kernel in first.values() if f"_{shape.activation}_" in kernel.name]
    _, second = lists.get_gemm2_kernels_list(*common, not weighted, True)
    return [
        Kernel(Family.CK, stage, kernel.name, kernel.MPerBlock)
        for stage, instances in ((1, named), (2, second.values() if named else ()))
        for kernel in instances
        if kernel.MPerBlock in BLOCK_SIZES
    ]


def extra_tiles(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    """FlyDSL's atomic stage 2 at half the height of a registered tile, where that is missing."""
    for kernel in _flydsl(aiter, shape) if shape.quant == "mxfp4" else ():
        name = names.parse(kernel.name)
        if not name or kernel.family is not Family.FLYDSL or name.words != ("atomic",):
            continue
        height = name.tile[0] // 2
        halved = kernel.name.replace(f"_t{name.tile[0]}x", f"_t{height}x")
        if height in BLOCK_SIZES and aiter.flydsl.get_flydsl_kernel_params(halved) is None:
            mark = ((rows.EXTRA_TILE, True),)
            retiled = f"{halved}_sbm{kernel.block_m}"
            yield Kernel(Family.FLYDSL, 2, retiled, kernel.block_m, params=mark)


def _manifest(aiter: Aiter, relative: str) -> list[dict[str, str]]:
    path = Path(aiter.core.get_asm_dir(), relative)
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _asm_one_stage(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    # The unquantised kernels are launched without a name.
    dtype = _ASM_DTYPES.get(shape.q_dtype_a)
    if not dtype or shape.q_dtype_a != shape.q_dtype_w:
        return
    kinds = {
        PER_TOKEN: [f"pertoken{dtype}"],
        PER_1X32: [f"pertoken{dtype}"],
        PER_1X128: [f"blockscale{dtype}", "blockscaleBf16"],
    }
    out, act = "bf16" if shape.dtype == BF16 else "fp16", shape.activation
    weighted = "_tkw1" * shape.doweight_stage1
    for kind in kinds.get(shape.q_type, ()):
        for entry in _manifest(aiter, f"fmoe/{act}/fmoe_{out}_{kind}_g1u1_{act}{weighted}.csv"):
            if shape.inter_dim % int(entry["subGU_n"]) or int(entry["smf"]):
                continue
            flat = int(entry.get("flat") or 0)
            if flat and shape.ep > 1:  # it routes by itself, and takes no expert mask
                continue
            name = entry["knl_name"]
            params = rows.flag_params(name, flat=flat)
            yield Kernel(Family.ASM_ONE_STAGE, 1, name, int(entry["subGU_m"]), params=params)


def _asm_stage1(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.dtype != BF16 or shape.act_type not in (SILU, GELU):
        return
    if shape.q_type not in (PER_TENSOR, PER_TOKEN, PER_1X128):
        return
    kind = _ASM_DTYPES[shape.q_dtype_a] + "_blockscale" * (shape.q_type == PER_1X128)
    kind += "_doweight" * shape.doweight_stage1
    for entry in _manifest(aiter, f"fmoe_2stages/fmoe_stage1_bf16_pertoken{kind}_g1u1.csv"):
        if int(entry["tile_m"]) in BLOCK_SIZES and shape.inter_dim % int(entry["tile_n"]) == 0:
            yield Kernel(Family.ASM, 1, entry["knl_name"], int(entry["tile_m"]))


def _flydsl(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    registry, dtype = aiter.flydsl, _FLYDSL_DTYPES.get(shape.q_dtype_a)
    # Under SiLU or GELU, `fused_moe` would quantise a 16-bit kernel's output all the same.
    if not registry or not dtype or (dtype == "bf16" and shape.act_type in (SILU, GELU)):
        return
    dtypes = (dtype, "fp4", "bf16" if shape.dtype == BF16 else "f16")
    has_v2 = hasattr(registry, "get_flydsl_stage2_v2_kernels")
    has_v2 &= shape.dtype == BF16 and not shape.doweight_stage1
    interleaved = aiter.interleaves_gate(shape)
    for name, tile in registry.get_flydsl_stage1_kernels(*dtypes).items():
        # The wrapper runs GELU as SiLU.
        if shape.act_type == GELU or interleaved != (tile.get("gate_mode") == "interleave"):
            continue
        if not _stage1_fits(shape, tile):
            continue
        splits = tile.get("k_batch", 1) > 1
        if not splits:
            yield Kernel(Family.FLYDSL, 1, name, tile["tile_m"])
        if dtype != "bf16" and registry.get_flydsl_kernel_params(f"{name}_{dtype}"):
            for by_expert in (False, True) if has_v2 and not splits else (False,):
                yield Kernel(Family.FLYDSL, 1, f"{name}_{dtype}", tile["tile_m"], by_expert)
    for name, tile in registry.get_flydsl_stage2_kernels(*dtypes).items():
        if not _stage2_fits(shape, tile) or _repeats_another(aiter, tile):
            continue
        yield Kernel(Family.FLYDSL, 2, name, tile["tile_m"])
        if aiter.flydsl_retiles and dtype != "bf16" and 2 * tile["tile_m"] in BLOCK_SIZES:
            yield Kernel(Family.FLYDSL, 2, f"{name}_sbm{2 * tile['tile_m']}", 2 * tile["tile_m"])
    for block_m in BLOCK_SIZES if has_v2 else ():
        sizes = (block_m, shape.model_dim, shape.inter_dim)
        for name in registry.get_flydsl_stage2_v2_kernels(*dtypes, *sizes):
            yield Kernel(Family.FLYDSL_V2, 2, name, block_m, by_expert=True)


def _stage1_fits(shape: MoeShape, tile: Mapping[str, Any]) -> bool:
    waves_on_k = tile.get("k_wave", 1)
    if shape.model_dim % (tile.get("k_batch", 1) * waves_on_k * tile["tile_k"]):
        return False  # this can fault the GPU
    if shape.inter_dim % tile["tile_n"]:
        return False  # another tile would run under this name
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
    plain_silu = shape.act_type == SILU and shape.dtype == BF16 and not shape.doweight_stage1
    if shape.quant != "mxfp4" or not plain_silu or shape.ep > 1 or not aiter.flydsl:
        return
    # Its sorter is generated for a fixed list of shapes, and holds for any of their widths.
    generated = getattr(aiter.source_module(_MXMOE_SORTER), "SHAPES", ())
    sortable = {(expert, model_dim, topk) for expert, model_dim, _, topk in generated}
    if (
        shape.expert,
        shape.model_dim,
        shape.topk,
    ) not in sortable or shape.inter_dim % _MXMOE_TILE:
        return
    for stage in (1, 2):
        module = aiter.optional_module(f"aiter.ops.flydsl.mxfp4_gemm{stage}_kernels")
        for block_m, non_temporal, variant in sorted(getattr(module, "_SUPPORTED", ())):
            suffix = "_f16in" * variant if stage == 1 else _MXMOE_EPILOGUES.get(variant)
            if suffix is not None:
                tile = f"{block_m}x{_MXMOE_TILE}x{_MXMOE_TILE}"
                name = f"flydsl_mxmoe_g{stage}_a4w4_{tile}{suffix}{'_nt' * non_temporal}"
                yield Kernel(Family.MXMOE, stage, name, block_m, by_expert=True)


def _opus(aiter: Aiter, shape: MoeShape) -> Iterator[Kernel]:
    if shape.quant != "mxfp4_a8" or aiter.gfx != "gfx950" or shape.inter_dim % _OPUS_K_STEP:
        return
    lists = aiter.source_module(_OPUS_LISTS)
    if not hasattr(lists, "opus_a8w4_stage1_instances_for_shape"):
        return
    if shape.dtype == BF16 and not shape.doweight_stage1:
        for instance in lists.opus_a8w4_stage1_instances_for_shape(
            model_dim=shape.model_dim,
            logical_inter_dim=shape.inter_dim,
            inter_dim_pad=shape.intermediate_pad,
        ):
            for by_expert in (False, True):
                yield Kernel(Family.OPUS, 1, instance.profile_name, instance.block_m, by_expert)
    for name, tile in lists.get_opus_a8w4_stage2_kernels(token=shape.token).items():
        if shape.model_dim % tile["kernel_block_n"] == 0:
            yield Kernel(Family.OPUS, 2, name, tile["sort_block_m"])
            sorted_twin = name.replace("opus_moe2_", "opus_moe2_layout_", 1)
            yield Kernel(Family.OPUS, 2, sorted_twin, tile["sort_block_m"], by_expert=True)
