"""An AITER that has changed is tuned whole, or else the user is told what is left out.

AITER keeps its device and its source from import, so `run_all.sh` runs this file once for each.
"""

import sys
import types
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from unittest import mock

import pytest

from moetune.kernels.backends.aiter import (
    dispatch,
    installed,
    kernel_lists,
    keys,
    names,
    rows,
    shipped,
)
from moetune.kernels.backends.aiter.space import SpaceBuilder
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, InvalidCandidate
from moetune.kernels.shapes import SWIGLU
from tests.kernels.backends.aiter import later
from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner, pretend_gpu, r1_shapes, small
from tests.kernels.backends.aiter.machine import GFX, is_august, is_later, needs_aiter
from tests.kernels.backends.aiter.tables import table

pytestmark = needs_aiter
later_only = pytest.mark.skipif(not is_later(), reason="needs the copy that later.py makes")
on_gfx950 = pytest.mark.skipif(GFX != "gfx950", reason="needs PRETEND_CU_NUM=256")
on_gfx942 = pytest.mark.skipif(GFX != "gfx942", reason="needs PRETEND_CU_NUM=304")


@pytest.fixture(scope="module")
def runner():
    with pretend_gpu():
        yield CpuAiterRunner({})


@pytest.fixture(scope="module")
def shipped_table(runner):
    return shipped.merged_table(runner.aiter.package)


def families(space):
    return {group.family for group in space.groups}


@contextmanager
def watched_modules(read):
    """Calls `read` with the module and the name whenever moetune reads a name of AITER's."""

    class Watched(types.ModuleType):
        def __getattribute__(self, name):
            reader = sys._getframe(1).f_globals["__name__"]
            if reader.startswith("moetune.") and (name[:2] != "__" or name == "__version__"):
                read(super().__getattribute__("__name__"), name)
            return super().__getattribute__(name)

        def __getattr__(self, name):
            raise AttributeError(name)

    modules = [m for name, m in sys.modules.items() if name.startswith("aiter")]
    modules = [m for m in (*modules, sys.modules["flydsl"]) if type(m) is types.ModuleType]
    with ExitStack() as stack:
        for module in set(modules):
            module.__class__ = Watched
            stack.callback(setattr, module, "__class__", types.ModuleType)
        yield


def fresh_space(shipped_table, shape):
    """As a new worker makes it, but with few of the shipped rows, which are slow to read."""
    installed.installed_aiter.cache_clear()
    few = shipped_table[shipped_table["expert"] == "257"][:20]
    return SpaceBuilder(CpuAiterRunner({}).aiter, few).build(shape, patched=False)


@on_gfx950
@pytest.mark.parametrize("quant", ["mxfp4", "fp8_block", "mxfp4_a8", "int4_w"])
def test_no_missing_name_shrinks_a_space_in_silence(shipped_table, quant):
    if quant in ("mxfp4_a8", "int4_w") and not is_august():
        pytest.skip("856b644b has no kernels to choose from")
    shape = r1_shapes()[1] if quant == "mxfp4" else small(quant, ep=1 + (quant == "fp8_block"))
    whole, read = fresh_space(shipped_table, shape), set()
    assert not whole.warnings
    with watched_modules(lambda *name: read.add(name)):
        fresh_space(shipped_table, shape)
    assert len(read) > 25

    for hidden in sorted(read):

        def hide(*name, hidden=hidden):
            if name == hidden:
                raise AttributeError(name[1])

        with suppress(InputError), watched_modules(hide):
            space = fresh_space(shipped_table, shape)
            assert len(space) >= len(whole) or space.warnings, hidden


@on_gfx950
def test_a_missing_manifest_is_warned_of(runner, monkeypatch, tmp_path):
    shape = small("fp8_token")
    (tmp_path / "fmoe/silu").mkdir(parents=True)
    (tmp_path / "fmoe/silu/fmoe_bf16_pertokenFp8_g1u1_vs_silu_32x128.co").touch()
    monkeypatch.setattr(runner.aiter.core, "get_asm_dir", lambda: tmp_path)
    one_stage, stage1, heuristic = runner.space(shape).warnings
    assert "no fmoe/silu/fmoe_bf16_pertokenFp8_g1u1_silu.csv" in one_stage
    assert "no fmoe_2stages/" in stage1
    assert "heuristic for fp8_token runs asm_1stage kernels" in heuristic


@on_gfx950
def test_a_family_that_only_a_shipped_row_runs_is_warned_of(runner, monkeypatch):
    shape = r1_shapes()[2]
    shipped_family = names.family_of(runner.space(shape).shipped.kernel_name2)
    monkeypatch.delitem(kernel_lists._LISTS, shipped_family)
    space = runner.space(shape)
    said = f"shipped row for mxfp4 runs {shipped_family.value} kernels in "
    assert any(said in warning for warning in space.warnings)
    assert space.shipped is not None


@on_gfx950
def test_a_shipped_row_that_fails_is_warned_of(runner, tmp_path):
    shape = small("bf16")
    cells = rows.dispatch_cells(shape, Candidate(block_m=32), GFX, 256)  # Its names are blank.
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/tuned_fmoe.csv").write_bytes(table(cells))
    broken = SpaceBuilder(runner.aiter, shipped.merged_table(tmp_path))
    warning = broken.build(shape, patched=False).warnings[0]
    assert "shipped row" in warning
    assert "TypeError" in warning


@on_gfx950
@pytest.mark.skipif(not is_august() or is_later(), reason="needs the rows of e4048607")
def test_shipped_kernels_that_no_list_has_are_raced_on_similar_shapes(runner, shipped_table):
    def is_unlisted(candidate):
        return "mxmoe" in candidate.kernel_name1 and "_xcd" in str(candidate)

    row = next(row for row in shipped.rows_for(shipped_table, 256) if is_unlisted(row.candidate))
    own = runner.space(row.shape)
    assert own.shipped == row.candidate
    assert own.shipped not in own
    similar = runner.space(row.shape.with_token(2 * row.shape.token))
    assert row.candidate in similar.starts


def test_the_dummy_slot_is_probed_and_agrees_with_the_source(runner):
    drops = is_august() and not is_later()
    assert dispatch.dropped_ep_slots(runner.aiter) == keys.drops_ep_slot() == drops
    shape = small("fp8_block", ep=8, token=1024)
    assert families(runner.space(shape)) == {"asm_1stage", "asm+ck", "ck+ck"}
    with mock.patch.object(keys, "drops_ep_slot", return_value=not drops):
        assert "may be one off" in runner.space(shape).warnings[0]


@pytest.mark.parametrize("extra_routes", [-1, 1])
def test_a_key_whose_top_k_is_not_the_number_of_routes(runner, extra_routes):
    shape = small("bf16", ep=2, extra_routes=extra_routes)
    if extra_routes > dispatch.dropped_ep_slots(runner.aiter):
        with pytest.raises(InputError, match="never looks up top-2 for a call with 3 routes"):
            runner.space(shape)
    else:
        assert runner.check(shape, next(iter(runner.space(shape)))) < 0.01


def test_a_call_that_never_reads_the_table_measures_no_candidate(runner, monkeypatch):
    shape = small("bf16")
    candidate = next(iter(runner.space(shape)))
    monkeypatch.setattr(runner.aiter.fmoe, "fused_moe", lambda x, *args, **kwargs: x)
    with pytest.raises(InvalidCandidate, match="without reading"):
        runner.check(shape, candidate)


@on_gfx942
def test_gfx942_keeps_the_16_row_kernels_that_take_bf16(runner):
    shape = small("fp8_block")
    space = runner.space(shape)
    taking_bf16 = [c for c in space if "_a16_" in c.kernel_name1]
    assert len(taking_bf16) == 5 * is_august()
    for candidate in taking_bf16:
        assert rows.one_stage_flags(candidate)["xbf16"] == 1
        assert runner.check(shape, candidate) < 0.03
    assert not space.warnings


@on_gfx942
def test_gfx942_allows_for_truncation_in_16_bits(runner):
    shape = small("mxfp4_w", act_type=SWIGLU)
    assert runner.numerics(shape, runner.space(shape).default).sum_error > 0


@on_gfx942
@later_only
def test_gfx942_tunes_and_races_whole_layer_kernels(runner):
    shape = later.WHOLE_LAYER_SHAPE
    space = runner.space(shape)
    (group,) = (group for group in space.groups if group.family == "whole_layer")
    assert (len(group), space.shipped.kernel_name1, space.warnings) == (2, later.WHOLE_LAYER, ())
    assert space.shipped in runner.space(shape.with_token(64)).starts
    for candidate in (*group, space.shipped):
        runner.check(shape, candidate, thorough=True)
        assert runner.time(shape, candidate, 1)[0].stage_us == ()
    assert "whole_layer" not in families(runner.space(replace(shape, ep=2)))


@later_only
def test_non_temporal_loads_need_no_patch(runner):
    shape = small("fp8_block")
    streaming = [group for group in runner.space(shape).groups if group.use_non_temporal_load]
    assert {(group.family, group.stock) for group in streaming} == {("ck+ck", True)}
    assert runner.check(shape, next(iter(streaming[0]))) < 0.01


@on_gfx950
@later_only
def test_asm_kernels_with_no_tile_in_their_name_are_tuned(runner):
    shape = small("mxfp4")
    by_name = {c.kernel_name1: c for c in runner.space(shape) if not c.kernel_name2}
    for name, xbf16, flat in ((later.POST_REDUCE, 0, 3), (later.EMSORT, 1, 2)):
        flags = {"run_1stage": 1, "xbf16": xbf16, "flat": flat}
        assert rows.one_stage_flags(by_name[name]) == flags
        runner.check(shape, by_name[name])


@on_gfx950
@later_only
def test_mxmoe_takes_other_activations_and_no_scatter_is_offered(runner):
    shape = small("mxfp4", model_dim=1024, act_type=SWIGLU)
    kernels, _ = kernel_lists.kernels_for(runner.aiter, shape)
    first = [k for k in kernels if (k.family, k.stage) == (names.Family.MXMOE, 1)]
    assert all("_swiglu" in kernel.name for kernel in first)
    # Three swizzles of: two at block_m 16, one at 64, and three by three by two at 32.
    assert len(first) == 3 * (2 + 1 + 18)
    assert "flydsl_mxmoe_g1_a4w4_32x64x256_nt_swiglu_kw2_xcd4_w2" in {k.name for k in first}
    assert not any("scatter" in kernel.name for kernel in kernels)


@on_gfx950
@later_only
def test_a_row_that_gives_way_on_real_tensors_is_invalid(runner):
    shape = small("mxfp4", model_dim=1024, hidden_pad=64)
    on_v2 = (each for each in runner.space(shape) if "_layout_" in each.kernel_name2)
    inline = next(each for each in on_v2 if "f16in" in each.kernel_name1)
    with pytest.raises(InvalidCandidate, match="launches flydsl_moe1"):
        runner.check(shape, inline)
