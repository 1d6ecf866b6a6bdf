"""Results on the page: each backend's, what serves now, and the filters that choose it."""

import csv
import zipfile
from dataclasses import replace
from itertools import pairwise
from urllib.parse import urlencode

import pytest

from moetune.db import SweepStatus, Target
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Baseline, BaselineKind, Decision, Outcome, Timing, TrialStatus
from moetune.tuner.formats.imports import import_table
from tests.api.web.steps import download, poll, texts
from tests.kernels.backends.aiter import tables
from tests.kernels.engines.sglang.backend import stored
from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, DEFAULT, H100, MI355, SHAPE, TUNED, store_sweep

expect = pytest.importorskip("playwright.sync_api").expect

TIMES = "\N{MULTIPLICATION SIGN}"
AITER = Target("aiter", replace(MI355.device, software="aiter=0.2"))
CK = Candidate(tables.CK1, tables.CK2, 32)


def test_each_backends_sweep_shows_its_failures_and_downloads(page, database, url):
    store_sweep(database, target=AITER, winner=CK)
    stock.store_vllm_sweep(database)
    store_sweep(database)
    for sweep, target in enumerate((AITER, stock.VLLM, H100), 1):
        for block_m, status in enumerate((TrialStatus.CRASHED, TrialStatus.TIMEOUT), 1):
            failure = Outcome(status, reason=f"it {status.value}")
            database.trials.add(sweep, target, SHAPE, Candidate("k", block_m=block_m), failure)
    for sweep, name, reader in (
        (1, "tuned_fmoe-sweep-1.csv", "AITER_CONFIG_FMOE=$PWD/tuned_fmoe-sweep-1.csv"),
        (2, "vllm-sweep-2.zip", "unzip vllm-sweep-2.zip -d vllm"),
        (3, "tuned_fmoe-sweep-3.csv", "MOETUNE_CONFIG_FMOE=$PWD/tuned_fmoe-sweep-3.csv"),
    ):
        page.goto(f"{url}/#sweep/{sweep}")
        saved = download(page, name)
        assert reader in page.text_content(".install")
        assert texts(page, "td.gain") == [f"1.25{TIMES}"]
        if sweep == 2:
            assert zipfile.ZipFile(saved).namelist() == [stock.VLLM_FILE]
        else:
            assert (CK, None, TUNED)[sweep - 1].kernel_name1 in saved.read_text()
        page.get_by_title("Show the trials").click()
        assert texts(page, "#trials .pill") == ["ok", "ok", "wrong", "crashed", "timeout"]
        assert "it timeout" in page.text_content("#trials")


def test_a_patched_sweep_shows_both_gains_and_names_both_files(page, database, url):
    store_sweep(database, target=AITER, winner=CK)
    patched = replace(CK, block_m=64, params=(("dispatch_policy", 1),))
    database.winners.add(1, AITER, Decision(SHAPE, patched, 25.0, 50.0, False, patched=True))
    page.goto(url)
    assert texts(page, "td.gain") == [f"1.25{TIMES}", f"2.00{TIMES}"]
    assert texts(page, ".figures dt")[:2] == ["Gain, stock", "Gain, patched"]
    assert ",32,0," in download(page, "tuned_fmoe.csv").read_text()
    assert ",64,0," in download(page, "tuned_fmoe-patched.csv").read_text()


def test_a_repeat_shows_its_reused_trials_its_baseline_and_its_warning(page, database, url):
    with database.sweeps.add({SHAPE: H100}, {}, warnings=["--time-limit ended the search"]):
        timed = Outcome(TrialStatus.OK, (Timing(40.0),))
        database.trials.add(1, H100, SHAPE, TUNED, timed, reused=True)
        baseline = Baseline(BaselineKind.SHIPPED, TUNED, 40.0)
        database.winners.add(1, H100, Decision(SHAPE, TUNED, 40.0, 80.0, False, baseline=baseline))
        database.sweeps.set_status(1, SweepStatus.DONE)
    page.goto(url)
    assert page.text_content("#sweep .note.warning") == "\u201cTime limit\u201d ended the search"
    assert texts(page, "td.gain") == ["no gain"]
    assert TUNED.kernel_name1 in download(page, "trials.csv").read_text()
    assert page.get_by_title("Show the trials").text_content() == "1"
    page.get_by_title("Show the trials").click()
    assert texts(page, "#trials .trait") == ["winner", "baseline", "reused"]


def test_an_sglang_sweep_downloads_the_folder_that_sglang_reads(page, database, url):
    stock.finish(database, stored.store(database, stored.QWEN, stored.pair(16, down_tma=True)))
    page.goto(url)
    names = zipfile.ZipFile(download(page, "sglang.zip")).namelist()
    assert f"configs/triton_3_8_0/{stored.NAME.replace('.json', '_down.json')}" in names
    assert texts(page, ".install code")[:2] == [
        "unzip sglang.zip -d sglang",
        "SGLANG_MOE_CONFIG_DIR=$PWD/sglang python -m sglang.launch_server --model-path MODEL",
    ]
    assert "down.USE_TMA=true" in page.text_content(".winner")
    assert "over SGLang's default" in page.text_content(".figures")
    assert "sglang" in texts(page, "#launch [name=backend] option")


def test_with_no_label_the_newest_winner_serves(page, database, url):
    store_sweep(database)
    store_sweep(database, winner=DEFAULT)
    page.goto(f"{url}/#sweep/1")
    page.get_by_role("link", name="replaced by #2").click()
    assert texts(page, ".winner .won") == ["serves"]
    page.locator("#sweep").get_by_role("link", name="Compare").click()
    assert page.text_content(".changes h2") == "1 row differs"
    assert texts(page, ".changes b")[0] == TUNED.kernel_name1


def test_the_dropdowns_show_the_filters_in_force(page, database, url):
    def chosen():
        return page.locator("#view select").evaluate_all("all => all.map(each => each.value)")

    for label in ("prod", "staging"):
        store_sweep(database, label=label)
    page.goto(f"{url}/#tables?label=prod")
    page.wait_for_selector(".serving")
    import_table(database, "other.csv", AITER_TABLE)
    store_sweep(database, label="nightly")
    poll(page)
    page.wait_for_selector("#view option[value=nightly]", state="attached")
    assert chosen() == ["", "", "", "", "prod"]
    for label in ("staging", "nightly"):
        page.select_option("#view [name=label]", label)
        page.get_by_role("link", name=f"tuned_fmoe-{label}.csv").wait_for()
    page.go_back()
    page.get_by_role("link", name="tuned_fmoe-staging.csv").wait_for()
    assert chosen()[-1] == "staging"

    page.goto(f"{url}/#compare?old=label:prod&new=sweep:2")
    page.get_by_text("No row differs").wait_for()
    store_sweep(database)
    poll(page)
    page.wait_for_selector("#view option[value='sweep:4']", state="attached")
    assert chosen() == ["label:prod", "sweep:2"]


def test_a_download_is_of_one_cu_count_and_is_named_in_any_script(page, database, url):
    row = AITER_TABLE.splitlines()[1]
    cards = [row.replace("256", str(count), 1) for count in (80, 304)]
    import_table(database, "cards.csv", "\n".join([AITER_TABLE.splitlines()[0], *cards]))
    store_sweep(database, label="\u672c\u756a")
    page.goto(f"{url}/#tables")
    page.get_by_label("CUs or SMs").select_option("80")
    rows = csv.DictReader(download(page, "tuned_fmoe-80.csv").read_text().splitlines())
    assert [row["cu_num"] for row in rows] == ["80"]
    page.goto(f"{url}/#tables?label=\u672c\u756a")
    assert TUNED.kernel_name1 in download(page, "tuned_fmoe-\u672c\u756a.csv").read_text()


def test_imports_are_filtered_looked_up_and_followed(page, database, url, tmp_path):
    import_table(
        database, "both.csv", AITER_TABLE + AITER_TABLE.splitlines()[1].replace("256", "304", 1)
    )
    page.goto(url)
    assert texts(page, ".serving tbody tr td:nth-child(3)") == ["gfx950/256", "gfx942/304"]
    page.locator("#view").get_by_label("Device").select_option("gfx942")
    assert "gfx950" not in download(page, "tuned_fmoe-gfx942.csv").read_text()

    page.locator("#view").get_by_label("Device").select_option("")
    (situ := tmp_path / "situ.csv").write_text(AITER_TABLE.replace("Silu", "Situv2"))
    page.get_by_label("Import a tuned table").set_input_files(situ)
    page.get_by_text("situ.csv: imported 1 row").wait_for()
    page.locator(".install", has_text="AITER_SITUV2_A4W4=1").first.wait_for()
    stock.withdraw(database, "import:2")
    poll(page)
    expect(page.locator(".install", has_text="AITER_SITUV2_A4W4=1")).to_have_count(0)

    page.get_by_role("link", name="Look up").click()
    for name, size in {**stock.AITER_CALL, "token": 9}.items():
        page.fill(f"#view [name={name}]", str(size))
    page.keyboard.press("Enter")
    assert texts(page, ".answer tbody tr td:nth-child(6)") == ["both.csv aiter"] * 2


@pytest.mark.parametrize("width", [390, 1440])
def test_a_long_layers_winners_and_axis_can_be_read(page, database, url, width):
    shapes = [SHAPE.with_token(2**power) for power in range(13)]
    long = replace(TUNED, kernel_name1="moetune_moe1" + "_long" * 30)
    store_sweep(database, winner=long)
    store_sweep(database, shapes, stock.VLLM)
    for at, shape in enumerate(shapes):
        tile = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
        winner = configs.candidate_of({**tile, "num_warps": 4, "num_stages": 2 + at % 4})
        database.winners.add(2, stock.VLLM, Decision(shape, winner, 40.0, 50.0, False))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(url)
    assert texts(page, ".winner code")[:2] == ["num_stages=2", "num_stages=3"]
    edges = "nodes => nodes.map(n => n.getBoundingClientRect()).map(box => [box.left, box.right])"
    assert all(right <= width for _, right in page.locator(".winner code").evaluate_all(edges))
    labels = page.locator(".chart .token").evaluate_all(edges)
    assert len(labels) > 4
    assert all(first[1] + 2 < second[0] for first, second in pairwise(labels))
    page.goto(f"{url}/#sweep/1")
    ((_, right),) = page.get_by_text(long.kernel_name1).first.evaluate(
        f"node => ({edges})([node])"
    )
    assert right <= width


def test_a_phone_shows_whole_words_under_their_own_headings(page, database, url):
    label = "a_label_of_fifty_characters_with_no_place_to_break"
    import_table(database, "a8w8_blockscale_tuned_fmoe_ds_v3.csv", AITER_TABLE)
    store_sweep(database, label=label)
    store_sweep(database, winner=DEFAULT)
    page.set_viewport_size({"width": 360, "height": 740})
    call = urlencode(stock.AITER_CALL)
    for address, part in (
        ("sweep/1", ".layer"),
        ("tables", ".imports"),
        (f"best?{call}", ".answer"),
        ("labels", ".labels"),
        (f"label?name={label}", ".history"),
        (f"compare?old=label:{label}&new=sweep:2", ".changes"),
    ):
        page.goto(f"{url}/#{address}")
        page.wait_for_selector(f"{part} td")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
        assert page.locator(part).evaluate("card => card.scrollWidth <= card.clientWidth"), address
        for name in page.locator(f"{part} td.wide").all():
            assert name.bounding_box()["width"] > 180, address
    heading = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator(".changes td", has_text="40.0").first.evaluate(heading) == '"Old \xb5s"'
