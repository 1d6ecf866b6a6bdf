import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import triton

from moetune.kernels.backends.triton import DIALECT
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.ops.moe.variants import GemmVariant
from moetune.kernels.ops.router.space import router_space
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.shapes import SITUV2, SWIGLU, MoeShape, RouterShape
from moetune.kernels.table import read_rows
from tests.kernels.ops.machine_code import (
    compiled,
    overwritten_operands,
    routing,
    selection,
    source_keys,
)
from tests.support.layers import QUANTS, in_quant, plan

H100, MI300X, MI355X = Chip("sm_90", 132), Chip("gfx942", 304), Chip("gfx950", 256)
SHAPE = MoeShape(16, 1024, 256, 8, 2)
ROUTER = RouterShape(16, 1024, 64)
NON_TEMPORAL_LOAD = re.compile(r"_load_\w+ .* nt\b|ld\.global.*evict_first")
ARRIVAL = "mbarrier.arrive.shared"
SHARED_MEMORY_STEP = re.compile(
    rf"\s({ARRIVAL}|bar\.sync|ld\.shared|st\.shared|ldmatrix|stmatrix|wgmma\.\w+)\b"
)


def child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def compiler():
    with child() as pool:
        yield pool


@pytest.fixture
def build(compiler):
    return lambda *arguments: compiler.submit(compiled, *arguments).result()


def fits(kernels, chip):
    return max(shared for _, shared in kernels.values()) <= chip.shared_bytes


@pytest.mark.parametrize("chip", [H100, MI300X, MI355X], ids=lambda chip: chip.arch)
@pytest.mark.parametrize("quant", QUANTS)
def test_every_quantisation_compiles(build, quant, chip):
    shape = DIALECT.engine_shape(in_quant(SHAPE, quant), chip.arch)
    kernels = build(chip, shape, moe_space(shape, chip).default)
    assert fits(kernels, chip)
    assert ("v_mfma" if chip.amd else "wgmma") in kernels["gate_up_kernel"][0]


@pytest.mark.parametrize("chip", [H100, MI300X, MI355X], ids=lambda chip: chip.arch)
def test_the_router_compiles(build, chip):
    assert fits(build(chip, ROUTER, router_space(ROUTER, chip).default), chip)


@pytest.mark.parametrize(
    ("token", "kernels"), [(16, ["moe_routed_sort"]), (200, ["router_select", "moe_sort"])]
)
def test_routing_compiles_into_the_sort_of_few_tokens(compiler, token, kernels):
    call = H100, SHAPE.with_token(token), moe_space(SHAPE, H100).default
    assert list(compiler.submit(routing, *call).result()) == [*kernels, "moe_gate_up"]


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("paired", ["router_grounding", "moe_gate"]),
        ("split", ["router_grounding", "moe_gate", "moe_sort"]),
    ],
)
def test_a_gate_compiles_to_two_or_three_launches(compiler, family, kernels):
    shape, gate = SHAPE.with_quant("fp8_block"), RouterPlan(RouterVariant(family, 16, 16, 128), 4)
    call = H100, shape, moe_space(shape, H100).default, gate
    codes = compiler.submit(routing, *call).result()
    assert list(codes) == [*kernels, "moe_gate_up", "moe_quantise"]


@pytest.mark.parametrize(("chip", "name"), [(H100, "groups"), (MI300X, "hash and images")])
def test_the_other_routers_compile_with_no_gather_between_lanes(compiler, chip, name):
    code = compiler.submit(selection, chip, name).result()
    assert 0 < len(re.findall(r"shfl\.|_dpp|ds_bpermute|ds_swizzle", code)) < 80


def test_the_longest_activation_compiles_in_gluon(build):
    chosen = plan("persistent_t16x64x64_w8_s2_tma", "swap_t16x64x128_w4_s2_reduce")
    assert fits(build(H100, replace(SHAPE, act_type=SITUV2), chosen.candidate()), H100)


@pytest.mark.parametrize("quant", ["mxfp4", "mxfp4_a8"])
def test_the_scaled_kernels_compile_to_scaled_matrix_instructions(build, quant):
    shape = SHAPE.with_quant(quant)
    kernels = build(MI355X, shape, moe_space(shape, MI355X).starts[0])
    used = [set(re.findall(r"v_mfma_[a-z]+", code)) for code, _ in kernels.values()]
    assert [found for found in used if found] == [{"v_mfma_scale"}] * 2
    assert fits(kernels, MI355X)


def test_processes_share_the_cache_whichever_kernel_they_run_first():
    with child() as one, child() as other:
        forwards, backwards = one.submit(source_keys, 1), other.submit(source_keys, -1)
        assert forwards.result() == backwards.result() != {}


def test_hoppers_own_paths_compile(build):
    chosen = plan("tile_t80x64x64_w4_s3_tma", "swap_t80x64x256_w4_s3_r4_tma_atomic", ksplit=2)
    kernels = build(H100, SHAPE.with_token(4096), chosen.candidate())
    assert {"merge_runs_kernel", "merge_kernel"} < set(kernels)
    assert "cp.async.bulk.tensor" in kernels["gate_up_kernel"][0]


@pytest.mark.parametrize(
    ("quant", "tiles", "operands"),
    [
        ("bf16", ("64x64_w8_s2_tma", "128x64_w8_s2_r2_tma"), "bf16.bf16"),
        ("fp8_block", ("64x128_w8_s2", "128x128_w8_s2_tma"), "e4m3.e4m3"),
        ("int4_w", ("64x128_w8_s2", "128x128_w8_s2"), "bf16.bf16"),
        ("mxfp4", ("64x128_w8_s2_fp8", "128x128_w8_s2_fp8"), "e5m2.e4m3"),
    ],
)
def test_persistent_kernels_compile_to_specialised_warps(build, quant, tiles, operands):
    chosen = plan(f"persistent_t16x{tiles[0]}", f"persistent_t16x{tiles[1]}_atomic")
    code, _ = build(H100, SHAPE.with_quant(quant), chosen.candidate())["persistent_kernel"]
    assert "setmaxnreg" in code
    assert set(re.findall(r"wgmma\.mma_async\S+\.f32\.(\S+)", code)) == {operands}


def shipped_kinds():
    """For each family and height of kernel in the shipped table, a row and stage with one."""
    return {
        f"{tile.family}{'_fp8' * tile.fp8}{'_mma' * tile.mma}-{tile.block_m}": (row, tile.stage)
        for row in read_rows(SHIPPED["moe"])
        for tile in map(
            GemmVariant.parse, (row.candidate.kernel_name1, row.candidate.kernel_name2)
        )
    }


@pytest.mark.parametrize(
    ("row", "stage"), [pytest.param(*case, id=kind) for kind, case in shipped_kinds().items()]
)
def test_a_shipped_row_of_each_family_and_height_compiles(build, row, stage):
    kernels = build(H100, row.shape, row.candidate, stage)
    assert fits(kernels, H100)
    if "persistent_kernel" in kernels:
        # One thread arrives for its warpgroup, so all of it must have finished with the slot.
        steps = SHARED_MEMORY_STEP.findall(kernels["persistent_kernel"][0])
        assert {before for before, step in pairwise(steps) if step == ARRIVAL} == {"bar.sync"}


@pytest.mark.parametrize(
    ("quant", "changes"),
    [("bf16", {"act_type": SWIGLU}), ("fp8_tensor", {})],
    ids=["swiglu", "fp8"],
)
def test_clamps_compile_to_instructions_that_pass_nan_on(build, quant, changes):
    shape = replace(SHAPE, **changes).with_quant(quant)
    code, _ = build(H100, shape, moe_space(shape, H100).default)["gate_up_kernel"]
    clamps = re.findall(r"\b(?:min|max)\.\S*f32", code)
    assert clamps
    assert all(".NaN" in clamp for clamp in clamps)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_the_default_compiles_for_chips_after_hopper(build, arch):
    chip, shape = Chip(arch, 148), SHAPE.with_quant("mxfp4_w")
    assert fits(build(chip, shape, moe_space(shape, chip).default), chip)


def test_the_sort_of_a_long_batch_compiles_for_amd(build):
    kernels = build(MI300X, SHAPE.with_token(4096), moe_space(SHAPE, MI300X).default)
    assert {"sort_runs_kernel", "merge_runs_kernel"} < set(kernels)


def test_the_fused_kernel_compiles(build):
    chosen = plan("fused_t16x128x128_w4_s3", "fused_t16x256x128_w4_s3_atomic")
    kernels = build(H100, SHAPE.with_quant("mxfp4_w"), chosen.candidate())
    assert list(kernels) == ["sort_kernel", "fused_kernel"]
    assert fits(kernels, H100)


@pytest.mark.parametrize("quant", ["mxfp4_w", "nvfp4_w", "int4_w", "int4_w/128z"])
def test_prepacked_weights_are_decoded_in_registers(build, quant):
    shape = in_quant(SHAPE, quant)
    code, _ = build(H100, shape, moe_space(shape, H100).default)["gate_up_kernel"]
    pipeline = code[code.index(".bf16x2 p,") : code.rindex("wgmma.mma_async")]
    assert "st.shared" not in pipeline
    assert "stmatrix" not in pipeline
    assert "ld.global" not in pipeline


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("int4_w", plan("swap_t16x64x128_w4_s3", "swap_t16x64x256_w4_s3_r8_reduce", ksplit=4)),
        ("mxfp4_w", plan("swap_t16x32x256_w4_s3", "swap_t16x64x128_w4_s4_reduce")),
        ("mxfp4_w", plan("fused_t16x128x128_w4_s3", "fused_t16x256x128_w4_s3_atomic")),
        ("int4_w", plan("gemv_t1x8x256_w4_s4_mma", "gemv_t1x64x256_w4_s3_mma_reduce")),
    ],
    ids=["split", "deep", "fused", "gemv"],
)
def test_no_compiled_step_overwrites_weights_that_an_mma_still_reads(compiler, quant, chosen):
    if chosen.multiplies_eight_rows and triton.__version__.startswith(("3.6.", "3.7.")):
        pytest.skip("this Triton runs the default in its place")
    call = H100, SHAPE.with_quant(quant), chosen.candidate()
    writes = compiler.submit(overwritten_operands, *call).result()
    assert writes
    assert not any(writes.values())


def test_no_pipelined_load_of_stage_1s_output_compiles_to_before_the_wait(build):
    """With one step along K, Triton pipelines the loop over the token's experts."""
    chosen = plan("gemv_t1x8x256_w4_s4_mma", "gemv_t1x64x256_w4_s3_mma_reduce")
    code, _ = build(H100, SHAPE.with_quant("int4_w"), chosen.candidate())["gemv_down_kernel"]
    assert code.index("griddepcontrol.wait") < code.index("cp.async")


@pytest.mark.parametrize(
    ("chip", "shape", "offered"),
    [
        (H100, SHAPE.with_token(1), True),
        (H100, SHAPE, False),
        (H100, ROUTER, False),
        (MI355X, SHAPE, True),
        (MI355X, SHAPE.with_quant("mxfp4_w"), True),
        (MI355X, ROUTER, True),
    ],
    ids=str,
)
def test_non_temporal_loads_are_offered_where_they_change_the_code(build, chip, shape, offered):
    space = (moe_space if shape.kind == "moe" else router_space)(shape, chip)
    streaming = replace(space.default, use_non_temporal_load=True)
    plain, changed = (
        [
            name
            for name, (code, _) in build(chip, shape, c).items()
            if NON_TEMPORAL_LOAD.search(code)
        ]
        for c in (space.default, streaming)
    )
    assert not plain
    assert len(changed) == offered * (2 if shape.kind == "moe" else 1)
    assert (streaming in space) == offered
