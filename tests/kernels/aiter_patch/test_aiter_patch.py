"""Each patch changes what the real AITER launches, and `undo` restores it."""

import csv
import os
from dataclasses import replace

import pytest
import torch

from moetune.kernels import aiter_patch
from moetune.kernels.aiter_patch import Rule
from moetune.kernels.backends.aiter import calls, rows
from moetune.kernels.backends.aiter.installed import installed_aiter
from moetune.kernels.backends.aiter.patches.buffers import Arena
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.harness.problems import MoeProblem, Routes
from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner, pretend_gpu, small
from tests.kernels.backends.aiter.machine import aiter_variables, is_august, is_later, needs_aiter

BLOCK_FP8 = small("fp8_block")
MXFP4 = small("mxfp4")


@pytest.fixture(scope="module")
def launches():
    with pretend_gpu() as log:
        yield log


@pytest.fixture
def aiter(launches, table):
    """With an empty table, and checked to be stock again afterwards."""
    aiter = installed_aiter()
    with aiter.table(table()):
        module, environment = dict(vars(aiter.fmoe), cfg_2stages=None), aiter_variables()
        registry = dict(aiter.flydsl._KERNEL_PARAMS)
        yield aiter
        assert dict(vars(aiter.fmoe), cfg_2stages=None) == module
        assert (aiter_variables(), registry) == (environment, aiter.flydsl._KERNEL_PARAMS)


@pytest.fixture
def table(tmp_path):
    def write(*entries):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows.dispatch_cells(MXFP4, Candidate(), "", 0)))
            writer.writeheader()
            writer.writerows(rows.dispatch_cells(*entry, "gfx950", 256) for entry in entries)
        return path

    return write


@pytest.fixture
def run(aiter, launches):
    """Calls `fused_moe` as an engine does. Gives its output, and its launches by name."""

    def run(shape, seed=0):
        problem = MoeProblem(shape, "cpu")
        weights = calls.shuffled(aiter, shape, problem.weights())
        launches.clear()
        inputs = problem.inputs(shape.token, Routes.UNEQUAL, seed)
        out = calls.LayerCall(aiter, shape)(weights, inputs)
        return out, {"sort" if "sorting" in call.name else call.name: call for call in launches}

    return run


def first_of(shape, family, **changes):
    groups = CpuAiterRunner({}).space(shape).groups
    return replace(next(iter(next(g for g in groups if g.family == family))), **changes)


@needs_aiter
class TestRows:
    def test_the_non_temporal_flag_reaches_both_ck_stages(self, aiter, table, run):
        def flags():
            launched = run(BLOCK_FP8)[1]
            return [launched[f"ck_moe_stage{n}"].use_non_temporal_load for n in (1, 2)]

        path = table((BLOCK_FP8, first_of(BLOCK_FP8, "ck+ck", use_non_temporal_load=True)))
        with aiter.table(path):
            assert flags() == [is_later()] * 2
            patch = aiter_patch.apply(path)
            assert flags() == [True, True]
            patch.undo()
            assert flags() == [is_later()] * 2

    @pytest.mark.parametrize("policy", [1, 2])
    @pytest.mark.parametrize("family", ["ck+ck", "asm_1stage"])
    def test_the_dispatch_policy_holds_for_its_row_alone(self, table, run, policy, family):
        candidate = first_of(BLOCK_FP8, family, params=((rows.DISPATCH_POLICY, policy),))
        with aiter_patch.apply(table((BLOCK_FP8, candidate)), rules=[Rule(1, block_m=32)]):
            shapes = (BLOCK_FP8, MXFP4, BLOCK_FP8.with_token(100), BLOCK_FP8.with_token(8))
            policies = [run(shape)[1]["sort"].dispatch_policy for shape in shapes]
            assert policies == [policy, 0, policy, 0]
        assert run(BLOCK_FP8)[1]["sort"].dispatch_policy == 0

    @pytest.mark.parametrize("suffix", ["", "_sbm32"])
    def test_a_missing_tile_is_registered(self, aiter, table, run, suffix):
        stock = first_of(MXFP4, "ck+flydsl")
        tile = (16, 64, 128) if is_august() else (16, 128, 128)
        name = "flydsl_moe2_afp4_wfp4_bf16_t{}x{}x{}_atomic".format(*tile) + suffix
        path = table((MXFP4, replace(stock, kernel_name2=name)))
        with aiter_patch.apply(path):
            out, launched = run(MXFP4)
        call = launched["flydsl_moe_stage2"]
        assert (call.tile_m, call.tile_n, call.tile_k, call.mode) == (*tile, "atomic")
        with aiter.table(table((MXFP4, stock))):
            assert torch.equal(out, run(MXFP4)[0])
        with aiter.table(path), pytest.raises(ValueError, match="Invalid FlyDSL kernel name"):
            run(MXFP4)

    def test_the_shipped_tables_can_be_applied(self, aiter, tmp_path):
        (tmp_path / "shipped.csv").write_text(CpuAiterRunner({}).shipped_table())
        with aiter_patch.apply(tmp_path / "shipped.csv"):
            assert os.environ["AITER_CONFIG_FMOE"] == str(tmp_path / "shipped.csv")

    @pytest.mark.parametrize(
        ("changes", "reason"),
        [
            ({"params": ((rows.DISPATCH_POLICY, 3),)}, "line 2: dispatch_policy"),
            ({"kernel_name1": "moetune_gate_up"}, "moetune's own kernels"),
            ({"kernel_name2": "flydsl_moe2_afp4_wfp4_bf16_t16x64x64_new"}, "no kernel like"),
            ({"kernel_name2": "flydsl_moe2_afp4_wfp4_bf16_t48x64x64_atomic"}, "does not fit"),
        ],
    )
    def test_a_bad_table_changes_nothing(self, aiter, table, changes, reason):
        path = table((MXFP4, first_of(MXFP4, "ck+flydsl", **changes)))
        with pytest.raises(InputError, match=reason) as refusal:
            aiter_patch.apply(path, sorter="ck", rules=[Rule(8, ksplit=2)])
        assert path.name in str(refusal.value)


@needs_aiter
class TestArguments:
    def test_with_no_arguments_nothing_changes(self, aiter, run):
        with aiter_patch.apply():
            assert aiter.fmoe.get_2stage_cfgs is aiter.stock_dispatcher

    def test_a_second_patch_waits_for_the_first_to_be_undone(self, aiter):
        patch = aiter_patch.apply(sorter="ck")
        with pytest.raises(MoetuneError, match="already patched"):
            aiter_patch.apply()
        patch.undo()
        with aiter_patch.apply():
            patch.undo()  # once more, which must not release this one
            with pytest.raises(MoetuneError, match="already patched"):
                aiter_patch.apply()

    def test_the_sorter_is_chosen(self, run):
        sorters = {"ck": "moe_sorting_fwd", "opus": "moe_sorting_opus_fwd"}
        sorters |= {"flydsl": "flydsl_moe_sorting_fwd"} if is_august() else {}
        for sorter, function in sorters.items():
            with aiter_patch.apply(sorter=sorter):
                assert run(MXFP4)[1]["sort"].name == function
        assert run(MXFP4)[1]["sort"].name == sorters["opus" if is_august() else "ck"]
        with pytest.raises(InputError, match="it has ck, "):
            aiter_patch.apply(sorter="bubble")

    @pytest.mark.parametrize("shape", [BLOCK_FP8.with_token(16), MXFP4.with_token(2048)], ids=str)
    def test_scratch_is_reused_and_the_output_never(self, run, shape):
        def shared(first, second):
            return {
                argument
                for name, call in first.items()
                for argument, value in vars(call).items()
                if torch.is_tensor(value)
                and value.numel()
                and value.data_ptr() == getattr(second[name], argument).data_ptr()
            }

        expected = [run(shape, seed) for seed in range(3)]
        assert not shared(expected[0][1], expected[1][1])
        with aiter_patch.apply(reuse_buffers=True):
            found = [run(shape, seed) for seed in range(3)]
        reused = shared(found[1][1], found[2][1])
        assert reused >= {"sorted_token_ids", "sorted_weights", "inter_states", "a2_scale"}
        assert "moe_buf" not in reused
        assert all(torch.equal(a[0], b[0]) for a, b in zip(expected, found, strict=True))

    def test_the_first_matching_rule_steers_ck(self, run):
        def choice(token):
            call = run(BLOCK_FP8.with_token(token))[1]["ck_moe_stage1"]
            return call.block_m, call.splitk, call.use_non_temporal_load

        stock = [choice(token) for token in (4, 16, 32)]
        rules = [Rule(4, block_m=32, ksplit=2), Rule(10, 64, use_non_temporal_load=False)]
        with aiter_patch.apply(rules=rules):
            assert [choice(token) for token in (4, 16, 32)] == [
                (32, 2, True),
                (64, 0, False),
                stock[2],
            ]
        assert [choice(token) for token in (4, 16, 32)] == stock

    def test_a_rule_steers_mxfp4(self, run):
        with aiter_patch.apply(rules=[Rule(100, block_m=64, use_non_temporal_load=False)]):
            out, launched = run(MXFP4)
        assert launched["sort"].unit_size == 64
        if is_august():
            first = launched["flydsl_moe_stage1"]
            assert (first.tile_m, first.b_nt, launched["flydsl_moe_stage2"].tile_m) == (64, 0, 64)
        expected, launched = run(MXFP4)
        assert launched["sort"].unit_size == 32
        assert torch.equal(out, expected)

    def test_a_row_outranks_the_rules(self, table, run):
        candidate = first_of(BLOCK_FP8, "ck+ck")
        with aiter_patch.apply(table((BLOCK_FP8, candidate)), rules=[Rule(1000, 128, ksplit=2)]):
            call = run(BLOCK_FP8)[1]["ck_moe_stage1"]
        assert (call.block_m, call.splitk) == (candidate.block_m, 0)


@pytest.mark.parametrize(
    "fields", [{"below": 0}, {"block_m": 24}, {"ksplit": -1}, {"ksplit": 1.5}]
)
def test_a_rule_names_its_bad_field(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Rule(**{"below": 8, **fields})


def test_an_arena_grows_and_lets_go_of_what_it_gives_away():
    arena, cpu = Arena(), torch.device("cpu")

    def call(length):
        arena.begin_call()
        scratch, output = (arena.empty((length,), torch.float32, cpu) for _ in range(2))
        arena.give_away(output)
        return scratch, output

    few, many, again = call(4), call(64), call(8)
    assert few[0].data_ptr() != many[0].data_ptr() == again[0].data_ptr()
    assert len({output.data_ptr() for _, output in (few, many, again)}) == 3
