import json
from dataclasses import replace

import pytest

from moetune.db import Database
from moetune.kernels.backends import dialect
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.tuner import sweep
from moetune.tuner.sources import PRESETS, read_sources
from moetune.tuner.sweep.options import SweepOptions
from moetune.tuner.sweep.planning import as_sources
from moetune.tuner.sweep.request import StoredRequest, SweepRequest
from tests.db.old_databases import FIRST_RELEASE, WITH_LABELS, unpack
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import layer
from tests.tuner.sweep.tables import table_of


def demo_plan(pool, notice=print, **options):
    request = SweepRequest(read_sources(["demo"], notice), SweepOptions(**options))
    return sweep.plan(request, pool, notice)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("budget", {"budget": 0}),
        ("time_limit", {"time_limit": 0}),
        ("time_limit", {"time_limit": float("nan")}),
        ("seed", {"seed": -1}),
        ("min_gain", {"min_gain": -1}),
        ("min_gain", {"min_gain": float("nan")}),
        ("sampler", {"sampler": "cmaes"}),
        ("patched", {"patched": True}),
        ("deterministic", {"deterministic": True}),
        ("label", {"label": "x" * 201}),
        ("backend", {"backend": "tpu"}),
    ],
)
def test_a_bad_option_is_refused_by_name(rig, pool, field, options):
    with pytest.raises(InputError) as refusal:
        rig.plan(pool, layer(1), **options)
    assert refusal.value.field == field


def test_a_plan_holds_the_engines_keys_and_measures_nothing(rig, machine):
    plan = rig.plan(machine(2), layer(3, 4, 100))

    assert list(plan.targets) == list(layer(4, 128))
    assert plan.devices == ("GPU 0: Simulated GPU (sim)", "GPU 1: Simulated GPU (sim)")
    assert (rig.calls(), rig.database.sweeps.newest_first()) == ([], [])


def test_a_shape_too_big_for_the_device_is_refused(rig, pool):
    with pytest.raises(InputError, match=r"needs 4\.0 GiB of memory, and .* has 1\.0 GiB free"):
        rig.plan(pool, (*layer(1), MoeShape(1, 2**22, 32, 1024, 2)))


def test_a_named_backend_is_never_swapped_for_another(rig, machine):
    with pytest.raises(BackendUnavailable, match="simulated cannot run here: no GPU is visible"):
        rig.plan(machine(0), layer(1))


def test_auto_says_what_it_passed_over_and_routers_get_their_own_backend(rig, pool, monkeypatch):
    monkeypatch.setattr("moetune.kernels.backends.AUTO_ORDER", ("aiter", "simulated", "cpu"))
    router = RouterShape(4, 32, 8)
    with pytest.raises(InputError, match=r"no backend can tune the routers.*--backend cpu"):
        rig.plan(pool, (*layer(1), router), backend="auto")
    rig.notices.clear()
    monkeypatch.setitem(PRESETS, "demo", (*layer(1), router))
    ended = rig.run(pool, demo_plan(pool, rig.notices.append, budget=3))

    assert rig.notices[0].startswith("using the simulated backend on Simulated GPU")
    assert "aiter: " in rig.notices[0]
    assert rig.notices[1].startswith("using the cpu backend for the routers")
    backends = {part.shape: part.target.backend for part in rig.database.sweeps.progress(ended.id)}
    assert backends == {layer(1)[0]: "simulated", router: "cpu"}
    assert rig.winners().keys() == backends.keys()


def test_auto_with_no_fitting_backend_gives_each_ones_reason(rig, machine):
    int8 = layer(1)[0].with_quant("int8_token")
    with pytest.raises(InputError, match=r"aiter.*: no GPU is visible.*cpu backend lacks int8"):
        rig.plan(machine(0), (int8,), backend="auto")


def test_rows_to_try_reach_every_workload_of_their_key_and_survive_storage(rig, pool):
    plain, other = layer(1, 2)
    shared = replace(plain, shared_experts=1)
    options = {"time_limit": 9, "budget": "all"}
    stored = rig.plan(pool, (shared, other), tries=[table_of(plain, kernel(9))], **options).stored

    assert stored.requested == {shared: (kernel(9),)}
    assert StoredRequest.from_json(json.loads(json.dumps(stored.to_json()))) == stored


def test_the_options_that_earlier_releases_stored_keep_their_meaning():
    first = {"budget": None, "time_limit_s": 60, "seed": 3, "fresh": True, "workers": {"cpu": 1}}
    stored = StoredRequest.from_json({**first, "settings": {}, "requested": []})
    assert stored.options.changed() == {
        "budget": "all",
        "time_limit": 60,
        "seed": 3,
        "fresh": True,
    }
    assert not stored.in_fixed_order

    later = {"min_gain": 2.0, "sampler": "tpe", "settings": {"deterministic": True}}
    stored = StoredRequest.from_json({"budget": 5, "time_limit_s": None, **later})
    assert stored.options.changed() == {"budget": 5, "min_gain": 2.0, "sampler": "tpe"}
    assert stored.in_fixed_order


def test_an_unknown_backend_lists_the_installed_ones(rig):
    with pytest.raises(InputError, match=r"aiter, vllm, .*triton, cpu, replay, simulated"):
        dialect("tpu")


def test_auto_falls_to_the_cpu_only_for_the_demo_or_on_request(rig, machine):
    pool = machine(0)
    with pytest.raises(InputError, match=r"no GPU is visible.*only with --backend cpu"):
        rig.plan(pool, layer(1), backend="auto")
    assert demo_plan(pool, tokens=[32], with_router=True).backend == "cpu"
    assert rig.plan(pool, layer(1), backend="auto", device="cpu").backend == "cpu"


def test_fixed_order_is_the_default_where_a_backend_has_it_and_is_no_software(rig, pool):
    default, fixed, free = (
        rig.plan(pool, layer(1), backend="cpu", deterministic=wish) for wish in (None, True, False)
    )
    assert [plan.stored.in_fixed_order for plan in (default, fixed, free)] == [True, True, False]
    assert default.targets == fixed.targets == free.targets
    for wish in (None, False):
        assert "deterministic" not in rig.plan(pool, layer(1), deterministic=wish).stored.settings


def test_only_an_explicit_fixed_order_makes_auto_pass_over_aiter():
    assert SweepOptions().backend_names()[0] == "aiter"
    request = SweepRequest(as_sources(layer(1)), SweepOptions(backend="aiter"))
    assert request.runner_settings(dialect("aiter")) == {}
    assert "aiter" not in SweepOptions(deterministic=True).backend_names()


@pytest.mark.parametrize("release", [FIRST_RELEASE, WITH_LABELS], ids=lambda path: path.name)
def test_every_request_that_a_release_stored_reads_with_the_same_values(release, tmp_path):
    with Database(unpack(tmp_path / "old.db", release)) as database:
        stored = [database.sweeps.options(each.id) for each in database.sweeps.newest_first()]
    assert stored
    for old in stored:
        old.pop("workers", None)  # The first release fixed how layers were dealt to GPUs.
        assert StoredRequest.from_json(old).to_json().items() >= old.items()
