"""What polls, the address and a server that goes away do to the page."""

import pytest

from moetune.db import SweepStatus
from moetune.kernels.results import Outcome, TrialStatus
from tests.api.servers import served
from tests.api.web.steps import poll, press
from tests.tuner.stock import H100, MI355, SHAPE, TUNED, store_sweep

expect = pytest.importorskip("playwright.sync_api").expect

# Makes requests give up at once while `window.impatient` is set.
IMPATIENCE = """
    const timeout = AbortSignal.timeout;
    AbortSignal.timeout = (ms) => timeout.call(AbortSignal, window.impatient ? 50 : ms);
"""


def test_a_poll_keeps_a_click_the_focus_and_the_scroll_and_time_goes_on(page, database, url):
    with database.sweeps.add({SHAPE: H100}, {}, seconds={"wall": 7}):
        database.sweeps.set_status(1, SweepStatus.RUNNING)
        page.goto(url)
        page.get_by_role("button", name="cancel").hover()
        page.mouse.down()
        held = page.evaluate_handle("[document.activeElement, document.querySelector('.layer')]")
        database.trials.add(1, H100, SHAPE, TUNED, Outcome(TrialStatus.WRONG))
        page.get_by_text("1 failed").first.wait_for()
        assert held.evaluate(
            "([button, layer]) => button === document.activeElement && layer.isConnected"
        )
    page.mouse.up()
    page.wait_for_selector("h1 .cancelled")
    with page.expect_request(lambda sent: "v1/history" in sent.url):
        page.mouse.down()
        page.mouse.up()
        poll(page)
    assert database.sweeps.get(1).status is SweepStatus.CANCELLED
    page.get_by_role("button", name="resume").click()
    page.wait_for_selector("h1 .queued")
    assert page.locator(".figures dd").last.text_content() == "7 s"


def test_a_silent_server_is_warned_of_in_view_until_it_answers(page, database, url):
    store_sweep(database, [SHAPE.with_quant(q) for q in ("bf16", "fp16", "mxfp4", "mxfp4_w")])
    page.add_init_script(IMPATIENCE)
    page.goto(url)
    page.get_by_text("Downloads").scroll_into_view_if_needed()
    page.route("**/v1/**", lambda _: None)
    page.evaluate("window.impatient = true")
    poll(page)
    page.get_by_text("The server does not answer").wait_for()
    expect(page.locator("#trouble")).to_be_in_viewport()
    page.evaluate("window.impatient = false")
    page.unroute_all(behavior="ignoreErrors")
    poll(page)
    page.wait_for_selector("#trouble", state="hidden")


def test_another_address_leaves_nothing_of_the_last(page, database, url):
    store_sweep(database)
    page.goto(f"{url}/#sweep/99")
    assert page.text_content("#view .bad") == "there is no sweep 99"
    page.click("#sweeps a")
    page.get_by_title("Show the trials").click()
    page.go_back()
    page.wait_for_selector("#trials", state="hidden")
    assert page.text_content("#view .bad") == page.text_content("#view")


def test_a_token_that_cannot_be_sent_locks_nothing(page, database):
    store_sweep(database)
    with served(database.path, token="secret") as url:
        page.goto(url)
        page.get_by_label("MOETUNE_TOKEN").fill("\u043f\u0430\u0440\u043e\u043b\u044c")
        with page.expect_response(lambda answer: answer.status == 401):
            page.keyboard.press("Escape")
        page.get_by_label("MOETUNE_TOKEN").fill("secret")
        page.keyboard.press("Enter")
        page.wait_for_selector("#sweep")


def test_a_lost_cancel_is_named_once_the_server_is_back(page, database, url):
    database.sweeps.add({SHAPE: H100}, {}).release()
    page.goto(url)
    page.wait_for_selector("#sweep")
    page.route("**/v1/**", lambda route: route.abort())
    press(page, "Cancel")
    expect(page.locator("#trouble")).to_contain_text("The server does not answer")
    page.unroute_all(behavior="ignoreErrors")
    poll(page)
    expect(page.locator("#outcome")).to_contain_text("\u201cCancel\u201d was probably lost")
    assert "does not answer" not in page.inner_text("#alerts")
    press(page, "Cancel")
    page.wait_for_selector("h1 .cancelled")
    assert page.inner_text("#alerts") == ""


def test_a_resumed_sweep_waits_for_a_newer_one_on_its_own_device(page, database, url):
    database.sweeps.add({SHAPE: H100}, {}).release()
    with database.sweeps.add({SHAPE: H100}, {}), database.sweeps.add({SHAPE: MI355}, {}):
        for running in (2, 3):
            database.sweeps.set_status(running, SweepStatus.RUNNING)
        page.goto(f"{url}/#sweep/1")
        assert page.text_content("#sweep .note") == "It waits for sweep 2."


def test_an_address_opens_where_it_points(page, database, url):
    store_sweep(database)
    page.goto(f"{url}/#sweep/")
    assert page.text_content("#sweep h1") == "Sweep 1 done"
    page.goto(f"{url}/docs#list_history")
    expect(page.locator("#list_history h2")).to_be_in_viewport()
