import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from moetune.db import Selection, SweepStatus
from moetune.tuner.formats.imports import import_table
from tests.api.servers import served
from tests.tuner.stock import AITER_TABLE, H100, REASON, ROUTER, SHAPE, store_sweep

LABEL = "<img src=x onerror=alert(1)>"


def test_a_sweep_is_launched_from_a_file_watched_and_downloaded(page, database, pool, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("token;model_dim;inter_dim;expert;topk\n4;64;32;4;2\n", "utf-16")
    with served(database.path, pool=pool, measuring=True) as url:
        page.goto(url)
        page.get_by_label("Shape CSV").check()
        page.get_by_label("Read the text from a file").set_input_files(shapes)
        page.get_by_label("Backend").select_option("cpu")
        page.get_by_label("Trials per shape").fill("3")
        page.get_by_role("button", name="Launch").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="tuned_fmoe.csv").click()
        assert page.text_content("h1 .pill") == "done"
    assert download.value.suggested_filename == "tuned_fmoe.csv"
    assert "\ncpu,0,4,64,32,4,2," in download.value.path().read_text()


def test_the_form_shows_a_refusal_then_a_preview_and_a_sweep_can_be_cancelled(page, url):
    page.goto(url)
    page.get_by_label("Model config").check()
    page.get_by_label("Backend").select_option("cpu")
    page.fill("[name=model]", '{"hidden_size": 64, "intermediate_size": 64}')
    page.get_by_role("button", name="Preview").click()
    assert "model" in page.text_content("#answer .bad")

    experts = '"num_local_experts": 8, "num_experts_per_tok": 2, "limit": Infinity'
    page.fill("[name=model]", f'{{"hidden_size": 64, "intermediate_size": 64, {experts}}}')
    page.get_by_label("Tensor parallel").fill("2")
    page.get_by_label("Tokens").fill("1,16")
    page.get_by_role("button", name="Preview").click()
    assert page.text_content("#answer td") == "64 \N{MULTIPLICATION SIGN} 32, top 2 of 8"

    page.get_by_role("button", name="Launch").click()
    page.get_by_role("button", name="cancel").click()
    page.get_by_role("button", name="resume").click()
    page.wait_for_selector("h1 .queued")


def test_each_layer_has_a_chart_and_users_text_stays_text(page, database, url):
    store_sweep(database, [SHAPE, SHAPE.with_token(128), ROUTER], label=LABEL)
    page.goto(url)
    assert LABEL in page.text_content("#sweep header")
    assert page.locator("svg.chart").count() == 2
    heights = (
        page.locator("svg.chart")
        .first.locator("circle")
        .evaluate_all("dots => dots.map(dot => dot.cy.baseVal.value)")
    )
    assert heights[0] == heights[1] < heights[2] == heights[3]  # 50 us lies above 40 us
    assert page.text_content("td.gain") == "1.25\N{MULTIPLICATION SIGN}"
    assert page.text_content(".install code") == "export MOETUNE_CONFIG_FMOE=$PWD/tuned_fmoe.csv"

    page.get_by_title("Show the trials").first.click()
    assert page.text_content("#trials .reason") == REASON
    assert page.locator("#trials .pill").all_text_contents() == ["ok", "ok", "wrong"]
    assert page.locator("img[src=x]").count() == 0


def test_a_failed_shape_shows_its_reason_and_many_layers_come_in_parts(page, database, url):
    shapes = [replace(SHAPE, inter_dim=width) for width in range(1, 31)]
    with database.sweeps.add(dict.fromkeys(shapes, H100), {}) as claim:
        database.sweeps.fail_shape(claim.sweep_id, shapes[-1], "all 20 candidates crashed")
        database.sweeps.set_status(claim.sweep_id, SweepStatus.FAILED, "no shape has a winner")
    page.goto(url)
    page.get_by_role("button", name="Show more").click()
    assert page.text_content("#sweep .note.bad") == "no shape has a winner"
    assert page.text_content(".layer .reason") == "all 20 candidates crashed"


def test_the_token_guards_the_data_and_goes_with_downloads(page, database):
    store_sweep(database, label="private")
    with served(database.path, token="secret") as url:
        page.goto(f"{url}/#tables")
        page.get_by_label("MOETUNE_TOKEN").fill("wrong")
        page.keyboard.press("Enter")
        page.get_by_text("That token was refused").wait_for()
        assert "private" not in page.content()
        page.get_by_label("MOETUNE_TOKEN").fill("secret")
        page.keyboard.press("Enter")
        with page.expect_download() as download:
            page.get_by_role("link", name="trials.csv").click()
        assert "private" in page.text_content("#sweeps")
    assert len(download.value.path().read_text().splitlines()) == 4


def test_a_change_asks_a_tab_with_the_read_only_token_for_the_full_one(page, database, pool):
    with database.sweeps.add({SHAPE: H100}, {}):
        pass
    with served(database.path, token="secret", read_token="reader", pool=pool) as url:
        page.goto(url)
        page.get_by_label("MOETUNE_TOKEN").fill("reader")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="cancel").click()
        page.get_by_text("token can only read").wait_for()
        page.keyboard.press("Escape")
        page.get_by_text("allows no change").wait_for()
        page.get_by_role("button", name="cancel").click()
        page.get_by_label("MOETUNE_TOKEN").fill("secret")
        page.keyboard.press("Enter")
        page.wait_for_selector("h1 .cancelled")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_references_commands_run_in_order_and_harm_no_result(page, database, pool, tmp_path):
    store_sweep(database, label="prod")
    import_table(database, "real.csv", AITER_TABLE)
    before = database.winners.find(Selection())
    with served(database.path, token="secret", pool=pool, measuring=True) as url:
        page.goto(f"{url}/docs")
        page.wait_for_selector("#launch_sweep pre")
        commands = page.locator("pre").all_text_contents()
        variables = {"PATH": os.environ["PATH"], "MOETUNE_TOKEN": "secret"}
        script = "\n".join(commands)
        ran = subprocess.run(
            ["sh", "-exc", script], cwd=tmp_path, env=variables, capture_output=True
        )
    assert ran.returncode == 0, ran.stderr[-500:]
    assert len(commands) > 25
    assert (tmp_path / "example-tuned_fmoe.csv").read_text().startswith("gfx,cu_num,")
    assert database.winners.find(Selection()) == before
    assert database.labels.sweeps()["prod"] == [1]
