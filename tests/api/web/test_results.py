"""Results on the page: each backend's, what serves now, comparing, promoting and withdrawing."""

import zipfile
from dataclasses import replace
from itertools import pairwise

import pytest

from moetune.db import Selection, SweepStatus, Target
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Baseline, BaselineKind, Decision, Outcome, Timing, TrialStatus
from moetune.tuner.formats.imports import import_table
from tests.kernels.backends.aiter import tables
from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, DEFAULT, H100, MI355, SHAPE, TUNED, store_sweep

TIMES = "\N{MULTIPLICATION SIGN}"
AITER = Target("aiter", replace(MI355.device, software="aiter=0.2"))
CK = Candidate(tables.CK1, tables.CK2, 32)


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name, exact=True).click()
    assert started.value.suggested_filename == name
    return started.value.path()


def texts(page, selector):
    page.wait_for_selector(selector)
    return page.locator(selector).all_text_contents()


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
    assert page.text_content("#sweep .note.warning") == "time limit ended the search"
    assert texts(page, "td.gain") == [f"1.00{TIMES}"]
    assert TUNED.kernel_name1 in download(page, "trials.csv").read_text()
    assert page.get_by_title("Show the trials").text_content() == "1"
    page.get_by_title("Show the trials").click()
    assert texts(page, "#trials .trait") == ["winner", "reused"]


def test_sweeps_are_compared_promoted_and_withdrawn(page, database, url):
    store_sweep(database, label="old")
    store_sweep(database, label="new", winner=DEFAULT)
    page.goto(f"{url}/#sweep/1")
    page.get_by_role("link", name="replaced by #2").click()
    assert texts(page, ".winner .won") == ["serves"]
    page.locator("#sweep").get_by_role("link", name="Compare").click()
    assert page.text_content(".changes h2") == "1 row differs"
    assert texts(page, ".changes b")[0] == TUNED.kernel_name1

    page.go_back()
    page.get_by_label("To label").fill("prod")
    page.keyboard.press("Enter")
    page.get_by_text("serves as prod").wait_for()
    page.get_by_role("button", name="withdraw").click()
    page.get_by_role("button", name="restore").wait_for()
    assert database.history.labels() == {"old": [1]}
    assert [winner.sweep_id for winner in database.winners.find(Selection())] == [1]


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
    page.locator(".install", has_text="AITER_SITUV2_A4W4=1").wait_for()
    database.history.set_withdrawn(2, True, is_import=True)
    page.locator(".install", has_text="AITER_SITUV2_A4W4=1").wait_for(state="detached")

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
