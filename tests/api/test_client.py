"""The contract of `moetune.Client`: the same calls give the same results, here and on a server."""

import subprocess
import sys
from contextlib import ExitStack

import httpx
import pandas as pd
import pytest

from moetune import Client
from moetune.db import Refused, local_user
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound, SeveralMatches
from tests.api.servers import served
from tests.tuner import stock
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, environment
from tests.tuner.stock import CALL, MI355, ROUTER, SHAPE, TUNED, store_sweep


@pytest.fixture(params=["local", "remote"])
def client(request, database, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    for name, value in {**environment(tmp_path), "MOETUNE_TOKEN": "secret"}.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        if request.param == "local":
            yield stack.enter_context(Client(db=database.path))
        else:
            url = stack.enter_context(served(database.path, token="secret", measuring=True))
            yield stack.enter_context(Client(url))


def test_a_frame_of_shapes_is_tuned_compared_and_released(client, tmp_path):
    shapes = pd.DataFrame([CALL, {**CALL, "token": 64}])
    first = client.sweep(shapes, backend="simulated", budget=1, label="tiny")
    table = client.export(tmp_path / "deployed.csv")
    second = client.sweep([CALL], backend="simulated", baseline=table, min_gain=1)

    assert (first.status, first.source, first.options["budget"]) == ("done", ["shapes"], 1)
    assert (second.winners[0].baseline, second.gain) == ("table", pytest.approx(166 / 116))
    winner = client.best(**{**CALL, "token": 9})
    assert (winner.kernelName1, winner["us"], winner.sweep) == ("k0", 116, 2)
    assert client.diff(table, "sweep:2").change.tolist() == ["changed", "removed"]
    assert client.diff("sweep:2", "sweep:2").change.tolist() == []
    assert client.promote(1, to="prod").labels == ["prod", "tiny"]
    assert client.export(label="prod").kernelName1.tolist() == ["default"] * 2
    client.withdraw(2)
    assert client.winners().sweep.tolist() == [1, 1]
    assert client.sweeps().withdrawn.tolist() == [True, False]
    assert client.history().action.tolist() == ["sweep", "promote", "withdraw"]
    assert set(client.trials(sweep=2).status) == {"ok"}
    assert "**1.43x**" in client.report(2).markdown


def test_releases_are_made_listed_and_undone(client, database):
    store_sweep(database, [SHAPE, SHAPE.with_token(64)])
    store_sweep(database, winner=stock.DEFAULT)
    planned = client.promote([1, 2], to="team/prod", dry_run=True)
    assert (planned.release, planned.added, client.labels().label.tolist()) == (None, 2, [])
    client.promote(1, to="team/prod", note="week 1")
    first = client.export(label="team/prod")
    assert client.promote([2], to="team/prod").changes[0].new.candidate == stock.DEFAULT
    assert client.withdraw(1, token=64).labels[0].dropped == 1
    assert client.restore(1).labels[0].added == 1
    assert client.diff("label:team/prod@1", "label:team/prod").change.tolist() == ["changed"]
    assert client.rollback("team/prod").release == 5
    assert client.export(label="team/prod").equals(first)
    with pytest.raises(Refused, match="would change no row"):
        client.rollback("team/prod", to=1)
    history = client.history("team/prod")
    assert history.action.tolist() == ["promote", "promote", "withdraw", "restore", "rollback"]
    assert (set(history.user), history.note[0]) == ({local_user()}, "week 1")
    assert client.labels()[["release", "rows", "sources"]].values.tolist() == [
        [5, 2, {"sweep:1": 2}]
    ]
    assert client.delete_label("team/prod").dropped == 2
    with pytest.raises(NothingFound):
        client.export(label="team/prod")


def test_errors_are_the_same_exceptions_with_the_same_details(client, database):
    store_sweep(database, [SHAPE, ROUTER])
    store_sweep(database, target=MI355)
    assert (
        client.best(router=True, token=16, model_dim=256, expert=8).kernelName1
        == TUNED.kernel_name1
    )
    with pytest.raises(SeveralMatches) as several:
        client.best(**CALL)
    assert client.best(**CALL, **several.value.choices[0]).device == "gfx950"
    with pytest.raises(NothingFound) as miss:
        client.best(**{**CALL, "expert": 4})
    assert miss.value.nearby[0].startswith("token=16 model_dim=256")
    for call, field in (
        (lambda: client.sweep([{**CALL, "topk": 9}], backend="simulated"), "topk"),
        (lambda: client.sweep("demo", budgte=3), "budgte"),
        (lambda: client.best(**CALL, colour="red"), "colour"),
        (lambda: client.export(lable="prod"), "lable"),
        (lambda: client.promote(1, to=""), "to"),
    ):
        with pytest.raises(InputError) as refusal:
            call()
        assert refusal.value.field == field


def test_a_local_client_creates_its_database_only_to_write(tmp_path):
    (table := tmp_path / "t.csv").write_text(stock.AITER_TABLE)
    with Client(db=tmp_path / "new.db") as reader, Client(db=tmp_path / "new.db") as writer:
        assert reader.imports().empty
        assert not (tmp_path / "new.db").exists()
        writer.import_file(table)
        assert reader.imports().rows.tolist() == [1]


def test_a_launch_whose_reply_is_lost_makes_one_sweep(database, pool, monkeypatch):
    send, replies = httpx.Client.send, []

    def lose_the_first_reply(*arguments, **options):
        replies.append(send(*arguments, **options))
        if len(replies) == 1:
            raise httpx.ReadError("connection reset")
        return replies[-1]

    monkeypatch.setattr(httpx.Client, "send", lose_the_first_reply)
    with served(database.path, pool=pool) as url, Client(url) as client:
        ids = [client.sweep([CALL], backend="cpu", wait=False).id for _ in range(2)]
    assert (ids, [reply.status_code for reply in replies]) == ([1, 2], [202] * 3)


def test_importing_moetune_imports_nothing_else():
    script = (
        "import sys, moetune; sys.exit(any(name.startswith('moetune.') for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_sweep_is_in_fixed_order_unless_it_declines(client, database):
    for options in ({}, {"deterministic": False}):
        client.sweep([CALL], backend="cpu", budget=1, wait=False, **options)
    assert database.sweeps.in_fixed_order() == {1}
