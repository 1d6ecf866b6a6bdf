"""A copy of AITER at e4048607, changed in the ways in which later commits are known to differ.

No checkout of those commits is tested. Each change imitates what `aiter/fused_moe.py` does at
0000b47b, or what the files that it imports do. To run any of the tests on such a copy:

    AITER_DIR=e4048607 python -m tests.kernels.backends.aiter.later FOLDER
    AITER_DIR=FOLDER pytest tests/kernels/backends/aiter
"""

import os
import shutil
import sys
from pathlib import Path

from moetune.kernels.shapes import MoeShape
from tests.kernels.backends.aiter.machine import CHECKOUT, LATER_MARK
from tests.kernels.backends.aiter.tables import row, table

POST_REDUCE = "fmoe_bf16_pertokenMXfp4_g1u1_silu_prefill_1tg_4w_256mx1_128nx1_ps_route"
EMSORT = "_ZN5aiter50fmoe_bf16_pertokenMXfp4_g1u1_emsort_vs_silu_16xstkE"
# A shipped row whose configuration the tuning list lacks.
WHOLE_LAYER_SHAPE = MoeShape(32, 512, 256, 6, 2).with_quant("fp8_token").with_fp8_of("gfx942")
WHOLE_LAYER = "impl__flydsl_gfx942__64_256_128_True:1x4_64x256:64:128"
# A shipped row of the table for clamped SiLU.
CLAMPED_SHAPE = MoeShape(32, 512, 256, 5, 2, swiglu_limit=10.0).with_quant("fp8_block")
CLAMPED_ROW = {
    "block_m": 16,
    **{
        f"kernelName{stage}": f"moe_ck2stages_gemm{stage}_256x16x128x256_1x4_MulABScaleExpert"
        f"WeightA8W8blkscale_v1_Nswizzle0_Quant4_MulRoutedWeight{words}_F8_F8_B16"
        for stage, words in ((1, "0_silu"), (2, "1"))
    },
}
BF16_PAIR = tuple(
    f"flydsl_moe{stage}_abf16_wbf16_bf16_t16x128x128{words}"
    for stage, words in ((1, ""), (2, "_atomic"))
)

FUSED_MOE = "aiter/fused_moe.py"
NAMES = "aiter/ops/flydsl/mxfp4_kname.py"
GEMM1 = "aiter/ops/flydsl/mxfp4_gemm1_kernels.py"
AFTER_LOOKUP = "    is_opus_cfg = cfg is not None and"
BEFORE_HEURISTIC = '    bypass_tuned_config = int(os.environ.get("AITER_BYPASS'
MOE_OP = "aiter/ops/moe_op.py"
BEFORE_SORT = "    block_size_M = metadata.block_m if block_size_M is None else block_size_M\n"

# Each is a file, a text in it, and what replaces it. With no text, the last is appended.
EDITS = [
    # FlyDSL is required, so nothing asks whether it is there.
    (FUSED_MOE, "is_flydsl_available", "_has_flydsl"),
    (FUSED_MOE, "import _has_flydsl", "import is_flydsl_available as _has_flydsl"),
    # Expert parallelism leaves top-k alone, and the activation counts.
    (FUSED_MOE, "topk -= int(is_ep)", "pass"),
    (FUSED_MOE, "lookup_keys = keys\n", "lookup_keys = (*keys[:7], str(activation), *keys[8:])\n"),
    # The column `nt`.
    (
        FUSED_MOE,
        AFTER_LOOKUP,
        f"""
    if cfg is not None:
        use_non_temporal_load = cfg.get("nt") == 1
{AFTER_LOOKUP}""",
    ),
    # Post-reduce kernels take sorted input, and neither they nor emsort spell a tile.
    (FUSED_MOE, "    if flat:\n", "    if flat in (1, 2):\n"),
    (
        "hsa/gfx950/fmoe/silu/fmoe_bf16_pertokenMXfp4_g1u1_silu.csv",
        "",
        f"\n{POST_REDUCE},a.co,0,0,0,1,1,256,256,3\n{EMSORT},b.co,0,0,0,1,1,16,128,2\n",
    ),
    # mxmoe's lists have moved, its names tell the activation, and its rows may be dropped.
    (GEMM1, "_SUPPORTED", "_VARIANTS"),
    (NAMES, '{"NT", "F16IN"}', '{"NT", "F16IN", "SWIGLU"}'),
    (
        NAMES,
        "",
        "MXFP4_G1_VARIANTS = {'fp4': {(16, True, True), (32, True, False), (64, True, False)}}\n",
    ),
    (GEMM1, "    interleave=False,\n    xcd_swizzle=0,\n    stream", "    act='silu',\n"
     "    interleave=False,\n    xcd_swizzle=0,\n    stream"),
    (
        FUSED_MOE,
        "xcd_swizzle=_xcd1,",
        "xcd_swizzle=_xcd1, act='swiglu' if 'swiglu' in kernelName1 else 'silu',",
    ),
    ("csrc/kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py", "SHAPES", "GENERATED"),
    (
        "aiter/ops/moe_mxfp4_aux.py",
        "",
        """
def is_mxfp4_moe_shape_supported(*sizes):
    return sizes in {(257, 7168, 256, 9), (4, 1024, 256, 2)}

def is_mxfp4_moe_scatter_supported(model_dim, topk):
    return False
""",
    ),
    (
        FUSED_MOE,
        BEFORE_HEURISTIC,
        f"""
    if cfg is not None and _is_mxfp4_kname(cfg["kernelName1"]):
        sorts = aiter.is_mxfp4_moe_shape_supported(expert, model_dim, inter_dim, topk)
        same_activation = ("swiglu" in cfg["kernelName1"]) == (activation == ActivationType.Swiglu)
        cfg = cfg if sorts and same_activation and not is_ep else None
    whole = resolve_fused_moe_impl(str(cfg["kernelName1"])) if cfg is not None else None
    if whole is not None and not is_ep and not has_activation_scales:
        return MOEMetadata(None, None, int(cfg["block_m"]), 0, full_impl=whole)
    cfg = None if whole else cfg
{BEFORE_HEURISTIC}""",
    ),
    # FlyDSL v2 lists a scatter epilogue, whether or not the shape has one.
    ("aiter/ops/flydsl/moe_kernels.py", 'epilog in ("atomic", "reduce")', 'epilog in ("atomic", '
     '"reduce", "scatter")'),
    # Whole-layer kernels, whose metadata has no stages.
    (FUSED_MOE, "    prequant: bool", "    full_impl: object = None\n    prequant: bool"),
    (
        FUSED_MOE,
        BEFORE_SORT,
        f"""
    if metadata.full_impl is not None:
        return metadata.full_impl(hidden_states, w1, w2, topk_weight, topk_ids, w1_scale, w2_scale)
{BEFORE_SORT}""",
    ),
    (
        FUSED_MOE,
        "",
        """
def resolve_fused_moe_impl(kernel_name):
    from aiter.ops.flydsl import fused_moe_gfx942

    config = kernel_name.partition("impl__flydsl_gfx942__")[2]
    return (lambda *tensors: fused_moe_gfx942.whole_layer(config, *tensors)) if config else None
""",
    ),
    (
        "aiter/ops/flydsl/fused_moe_gfx942.py",
        "",
        """
def get_tune_space():
    return ["16_16_16_False", "64_256_128_True"]

def whole_layer(config, x, w1, w2, routing, ids, w1_scale, w2_scale):
    raise NotImplementedError
""",
    ),
    # The first answer is held to the real tensors, and may give way to the heuristic.
    (
        FUSED_MOE,
        BEFORE_SORT,
        f"""
    if "f16in" in metadata.stage1.keywords.get("kernelName1", "") and hidden_pad:
        metadata = get_2stage_cfgs(
            get_padded_M(M), model_dim, inter_dim, E + 1, topk, dtype, q_dtype_a, q_dtype_w,
            quant_type, isG1U1, activation, doweight_stage1, hidden_pad, intermediate_pad,
        )
{BEFORE_SORT}""",
    ),
    # Interleaved weights carry a tag, which the dispatcher reads.
    (
        "aiter/ops/shuffle.py",
        "        x_.is_shuffled = True\n        return x_",
        "        x_.is_shuffled, x_.gate_up_interleave = True, True\n        return x_",
    ),
    (
        FUSED_MOE,
        "    grouped_a8w4_out = None\n",
        """
    assert getattr(w1, "gate_up_interleave", False) == (gate_mode == GateMode.INTERLEAVE)
    grouped_a8w4_out = None
""",
    ),
    # No tensor is cached.
    (FUSED_MOE, "@functools.lru_cache(maxsize=2048)\ndef _mxfp4_scale_u8", "def _mxfp4_scale_u8"),
    # Clamped FP8 SiLU has a table of its own, and runs only on CK without split-K.
    (
        "aiter/jit/core.py",
        "    def AITER_CONFIG_FMOE_FILE(self):\n",
        """    def AITER_CONFIG_FMOE_SWIGLU_LIMIT_FILE(self):
        name = "tuned_swiglu_limit_fmoe"
        default = f"{AITER_ROOT_DIR}/aiter/configs/{name}.csv"
        return self.get_config_file("AITER_CONFIG_FMOE_SWIGLU_LIMIT", default, name)

    @property
    def AITER_CONFIG_FMOE_FILE(self):
""",
    ),
    (FUSED_MOE, "cfg_2stages = None\n", "cfg_2stages = None\ncfg_2stages_by_limit_tag = {}\n"),
    (FUSED_MOE, "    config_file=None,\n):", "    config_file=None,\n    swiglu_limit=None,\n"
     "    has_activation_scales=False,\n):"),
    (
        FUSED_MOE,
        "        has_stage2_bias=bias2 is not None,\n",
        "        has_stage2_bias=bias2 is not None,\n        swiglu_limit=swiglu_limit,\n"
        "        has_activation_scales=a1_scale is not None,\n",
    ),
    (FUSED_MOE, "def get_cfg_2stages(tune_file):", "def get_cfg_2stages(tune_file, tag=None):"),
    (
        FUSED_MOE,
        "        df = _ensure_gfx_column(df)\n",
        """
        df = _ensure_gfx_column(df)
        df = df if tag is None else df[df["_tag"] == tag] if "_tag" in df else df[:0]
""",
    ),
    (
        FUSED_MOE,
        "    cfg = _lookup_cfg(active_cfg_2stages)\n",
        """
    cfg = _lookup_cfg(active_cfg_2stages)
    is_scaled = q_type not in (QuantType.No, QuantType.per_1x32)
    if clamps_fp8 := bool(swiglu_limit) and is_scaled and activation == ActivationType.Silu:
        place = AITER_CONFIGS.AITER_CONFIG_FMOE_SWIGLU_LIMIT_FILE, f"swiglu_limit={swiglu_limit:g}"
        own = _lookup_cfg(cfg_2stages_by_limit_tag.setdefault(place, get_cfg_2stages(*place)))
        cfg = own or cfg
        if cfg and (cfg["ksplit"] > 1 or "ck2stages" not in cfg["kernelName1"]):
            assert own is None, "this row cannot clamp"
            cfg = None
""",
    ),
    (
        FUSED_MOE,
        AFTER_LOOKUP,
        f"""
    if clamps_fp8:
        ksplit, run_1stage = 0, False
    if swiglu_limit and q_dtype_w == dtypes.bf16 and not kernelName1.startswith("flydsl_"):
        kernelName1, kernelName2, block_m = *{BF16_PAIR}, 16
{AFTER_LOOKUP}""",
    ),
    (FUSED_MOE, "if stage1_func in (_flydsl_stage1_wrapper, _opus_a8w4_stage1_wrapper):",
     "if stage1_func in (_flydsl_stage1_wrapper, _opus_a8w4_stage1_wrapper, ck_moe_stage1):"),
    (FUSED_MOE, "    dtype=None,\n):\n    token_num = hidden_states.shape[0]\n    is_splitk",
     "    dtype=None,\n    swiglu_limit=None,\n):\n    token_num = hidden_states.shape[0]\n"
     "    is_splitk"),
    (FUSED_MOE, "        out.dtype,\n    )\n    if is_splitk", "        out.dtype,\n"
     "        swiglu_limit,\n    )\n    if is_splitk"),
    (MOE_OP, "    dst_type: torch.dtype | None = None,\n):", "    dst_type: torch.dtype | None = "
     "None,\n    swiglu_limit=None,\n):"),
    (MOE_OP, "dtype2str_dict[dst_type],\n", "dtype2str_dict[dst_type],\n"
     "        swiglu_limit=swiglu_limit,\n"),
    (MOE_OP, "    is_shuffled: bool = True,\n) -> None", "    is_shuffled: bool = True,\n"
     "    swiglu_limit: float | None = None,\n) -> None"),
    (
        "aiter/configs/tuned_swiglu_limit_fmoe.csv",
        "",
        table(row(**CLAMPED_SHAPE.key(), **CLAMPED_ROW, _tag="swiglu_limit=10")).decode(),
    ),
    # No one-stage kernel runs under a clamp.
    (
        FUSED_MOE,
        BEFORE_SORT,
        f"""
    if metadata.run_1stage and swiglu_limit and activation == ActivationType.Silu:
        raise NotImplementedError("a one-stage kernel has no clamp")
{BEFORE_SORT}""",
    ),
    # Stage 2's scratch buffers outlive a call.
    (FUSED_MOE, "", "_STAGE2_SCRATCH = {}\n"),
    # FlyDSL has kernels for bf16 weights, in the tiles of those for int4.
    (
        "aiter/ops/flydsl/moe_kernels.py",
        "",
        """
def _for_bf16(kernels):
    return {name.replace("wint4", "wbf16"): {**tile, "b_dtype": "bf16"}
            for name, tile in kernels.items() if "_reduce" not in name}

def get_flydsl_stage1_kernels_a16w16(out_dtype):
    return _for_bf16(get_flydsl_stage1_kernels_int4_bf16(out_dtype))

def get_flydsl_stage2_kernels_a16w16(out_dtype):
    return _for_bf16(get_flydsl_stage2_kernels_int4_bf16(out_dtype))

_KERNEL_PARAMS.update(get_flydsl_stage1_kernels_a16w16("bf16"))
_KERNEL_PARAMS.update(get_flydsl_stage2_kernels_a16w16("bf16"))
""",
    ),
    # mxmoe's first stage has more axes, which only its own test lists.
    (NAMES, '"SWIGLU"}', '"SWIGLU", "HPF", "W2"}'),
    (NAMES, '"XCD": "xcd_swizzle"', '"XCD": "xcd_swizzle", "KW": "k_wave"'),
    (
        GEMM1,
        "",
        """
def _assert_supported(*, BM, BN, prefetch_hidden, k_wave, num_waves, **others):
    if BM != 32 and (BN, k_wave, num_waves) != (256, 1, 4):
        raise NotImplementedError
""",
    ),
    # A lone table is checked for duplicate keys too.
    (
        FUSED_MOE,
        "        df = _ensure_gfx_column(df)\n",
        """
        df = _ensure_gfx_column(df)
        if df.duplicated([name for name in (*_INDEX_COLS, "_tag") if name in df]).any():
            raise RuntimeError("duplicate shape entries")
""",
    ),
    (
        "aiter/configs/model_configs/later_tuned_fmoe.csv",
        "",
        table(
            row(
                **WHOLE_LAYER_SHAPE.key(),
                cu_num=304,
                block_m=16,
                kernelName1=WHOLE_LAYER,
                kernelName2="",
                us="",
                nt=0,
            )
        ).decode(),
    ),
    (LATER_MARK, "", ""),
]  # fmt: skip


def make_later(folder):
    """Files that are not changed are links to the checkout's."""
    for part in ("aiter", "csrc", "hsa"):
        shutil.copytree(CHECKOUT / part, folder / part, copy_function=os.symlink)
    shutil.copy(CHECKOUT / "requirements.txt", folder)
    for name, old, new in EDITS:
        path = folder / name
        text = path.read_text() if path.exists() else ""
        assert old in text, f"{name} of this checkout lacks {old!r}"
        path.unlink(missing_ok=True)
        path.write_text(text.replace(old, new) if old else text + new)
    return folder


if __name__ == "__main__":
    make_later(Path(sys.argv[1]))
