import hashlib
import io
import zipfile
from urllib.parse import unquote

from moetune.db import Selection
from moetune.tuner.formats.export import export
from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, CALL, MI355, ROUTER, SHAPE, store_sweep

TABLE = "/v1/export/tuned_fmoe.csv"


def test_best_answers_from_the_bucket_for_either_kind(client, database):
    store_sweep(database, [SHAPE, ROUTER])
    moe = client.get("/v1/best", params={**CALL, "token": 9}).json()
    router = client.get("/v1/routers/best?token=9&model_dim=256&expert=8").json()
    assert moe.items() >= {**SHAPE.columns(), "us": 40.0, "origin": "measured"}.items()
    assert router.items() >= ROUTER.columns().items()


def test_404_says_what_is_nearby_and_422_lists_the_matches(client, database):
    store_sweep(database)
    store_sweep(database, target=MI355)
    miss = client.get("/v1/best", params={**CALL, "token": 64})
    assert miss.status_code == 404
    assert miss.json()["nearby"][0].startswith("token=16 model_dim=256")
    several = client.get("/v1/best", params=CALL)
    assert several.status_code == 422
    picked = [client.get("/v1/best", params=CALL | one) for one in several.json()["choices"]]
    assert [answer.json()["device"] for answer in picked] == ["gfx950", "sm_90"]


def test_a_download_is_the_export_with_its_install_line(client, database):
    store_sweep(database)
    answer = client.get(TABLE)
    assert answer.content == export(database, None, Selection()).files["tuned_fmoe.csv"]
    assert answer.headers["content-type"].startswith("text/csv")
    assert "MOETUNE_CONFIG_FMOE=$PWD/tuned_fmoe.csv" in unquote(answer.headers["moetune-install"])


def test_an_etag_holds_until_the_content_changes(client, database):
    store_sweep(database)
    first = client.get(TABLE)
    known = {"If-None-Match": f'"other", W/{first.headers["etag"]}'}
    assert first.headers["etag"] == f'"{hashlib.sha256(first.content).hexdigest()}"'
    assert client.get(TABLE, headers=known).status_code == 304
    store_sweep(database, us=20.0)
    assert client.get(TABLE, headers=known).status_code == 200
    assert client.get(f"{TABLE}?sweep=1", headers=known).status_code == 304


def test_head_gives_the_etag_without_the_content(client, database):
    store_sweep(database)
    answer = client.head(TABLE)
    assert (answer.content, answer.headers["etag"]) == (b"", client.get(TABLE).headers["etag"])


def test_every_listed_file_downloads(client, database):
    store_sweep(database, [SHAPE, ROUTER], label="a&b")
    stock.store_vllm_sweep(database)
    listed = client.get("/v1/export").json()
    answers = {file["name"]: client.get(file["url"]).raise_for_status() for file in listed}
    assert list(answers) == ["tuned_fmoe.csv", "tuned_router.csv", "vllm.zip", "trials.csv"]
    assert zipfile.ZipFile(io.BytesIO(answers["vllm.zip"].content)).namelist() == [stock.VLLM_FILE]
    others = client.get("/v1/export?all=true&backend=vllm").json()[2:]
    assert [file["name"] for file in others] == ["bundle.jsonl", "optuna.db"]
    labelled = client.get("/v1/export", params={"label": "a&b"}).json()
    assert labelled[0]["url"] == f"{TABLE}?backend=triton&label=a%26b"


def test_an_import_reports_damaged_rows_and_twice_changes_nothing(client):
    first, second = (
        client.post("/v1/imports", content=AITER_TABLE + stock.DAMAGED_ROW).json()
        for _ in range(2)
    )
    assert (first["rows"], first["is_new"], second["is_new"]) == (1, True, False)
    assert [(row["line"], row["field"]) for row in first["skipped"]] == [(3, "token")]
    assert client.get("/v1/best", params=stock.AITER_CALL).json()["origin"] == "imported"


def test_an_imported_name_is_no_formula_in_the_export(client):
    client.post("/v1/imports", content=AITER_TABLE.replace("flydsl_moe1", "=HYPERLINK(1)"))
    assert ",'=HYPERLINK(1)" in client.get(TABLE).text


def test_a_large_table_is_listed_without_being_built(client, monkeypatch):
    client.post("/v1/imports", content=AITER_TABLE)
    monkeypatch.setattr("moetune.tuner.formats.downloads.PREVIEWED_ROWS", 0)
    monkeypatch.setattr("moetune.tuner.formats.downloads.export", None)
    listed, second = client.get("/v1/export").json()
    assert second["name"] == "tuned_swiglu_limit_fmoe.csv"  # It may have rows too.
    assert "AITER_CONFIG_FMOE=$PWD/tuned_fmoe.csv" in listed["install"]
    assert not listed["is_whole"]
