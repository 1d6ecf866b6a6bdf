"""Labels on the page: what each serves, its history, and the review of every change to it."""

from dataclasses import replace

import pytest

from moetune.db import Selection
from moetune.tuner.formats.imports import import_table
from tests.api.web.steps import poll, press, texts
from tests.tuner.stock import AITER_TABLE, DEFAULT, ROUTER, SHAPE, TUNED, promote, store_sweep

expect = pytest.importorskip("playwright.sync_api").expect

SHAPES = [SHAPE, SHAPE.with_token(64)]
NOTE = "<img src=x onerror=alert(1)> week 12"


def ask_to_promote(page, label):
    page.get_by_label("To label").fill(label)
    page.keyboard.press("Enter")


def confirm(page):
    page.click("#review [name=confirm]")
    page.wait_for_selector("#review", state="hidden")


def served(database, label="prod"):
    """Each row's token count, and the sweep that it came from."""
    return sorted(
        (w.shape.token, w.sweep_id) for w in database.winners.find(Selection(label=label))
    )


def test_a_promotion_is_shown_before_it_is_made_and_recorded_with_who_and_why(page, database, url):
    promote(database, store_sweep(database, SHAPES))
    store_sweep(database, [ROUTER])
    page.goto(url)
    press(page, "Promote")
    assert texts(page, "#review .outcome") == ["prod, now at release 1, will have 3 rows 1 added"]
    assert page.locator("#review .note").count() == 0
    page.get_by_label("Drop the label's other rows").check()
    expect(page.locator("#review .outcome")).to_contain_text("will have 1 row 1 added2 dropped")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    assert database.labels.release_of("prod") == 1

    press(page, "Promote")
    page.get_by_label("Why", exact=True).fill(NOTE)
    page.get_by_label("Your name").fill("Zo\xeb")
    confirm(page)
    assert page.text_content("#outcome .note") == "prod is at release 2, with 3 rows."
    page.get_by_role("link", name="serves as prod").click()
    newest = page.locator(".history tbody tr").first
    expect(newest).to_contain_text(f"Promoted sweep 2{NOTE}1 added")
    expect(newest).to_contain_text("Zo\xeb")
    newest.get_by_role("link", name="Changes").click()
    assert texts(page, ".changes td:first-child") == ["added"]


def test_a_label_that_moves_during_the_review_is_shown_again(page, database, url):
    store_sweep(database, SHAPES)
    store_sweep(database, winner=DEFAULT)
    page.goto(url)
    ask_to_promote(page, "prod")
    expect(page.locator("#review .outcome")).to_contain_text("a new label")
    promote(database, 1)
    page.click("#review [name=confirm]")
    expect(page.locator("#review .failure")).to_contain_text("not 0; look again")
    expect(page.locator("#review .outcome")).to_contain_text("1 changed")
    assert served(database) == [(16, 1), (64, 1)]


def test_a_refused_promotion_needs_an_override_and_can_be_rolled_back(page, database, url):
    promote(database, store_sweep(database))
    store_sweep(database, us=60.0, winner=replace(TUNED, block_m=128))
    page.goto(url)
    ask_to_promote(page, "prod")
    assert "60.0 us against 50.0" in page.text_content("#review .bad")
    assert page.is_disabled("#review [name=confirm]")
    page.get_by_label("Override").check()
    confirm(page)
    assert served(database) == [(16, 2)]

    page.goto(f"{url}/#label?name=prod")
    press(page, "Roll back")
    assert texts(page, "#review td b") == ["block_m=128", "block_m=32"]
    confirm(page)
    assert served(database) == [(16, 1)]
    page.locator(".history tr", has_text="forced").get_by_text("Go back to this").click()
    confirm(page)
    assert served(database) == [(16, 2)]


def test_one_row_is_withdrawn_and_the_others_stay(page, database, url):
    clamped = replace(SHAPE, swiglu_limit=7.0)
    promote(database, store_sweep(database, [*SHAPES, clamped]))
    page.goto(url)
    row = page.locator(".layer tbody tr").first
    row.get_by_role("button", name="Withdraw").click()
    assert page.text_content("#review .note:has-text('will be')") == "1 row will be withdrawn."
    confirm(page)
    left = {winner.shape for winner in database.winners.find(Selection(label="prod"))}
    assert left == {SHAPES[1], clamped}
    expect(page.locator(".standing")).to_have_text("serves as prod in 2 of 3 rows")
    row.get_by_role("button", name="Restore").click()
    confirm(page)
    assert len(served(database)) == 3

    page.locator("#sweep > .actions").get_by_role("button", name="Withdraw").click()
    assert "prod will have no rows" in page.text_content("#review .warning")
    assert len(served(database)) == 3


def test_an_import_is_a_labels_first_state_and_loses_one_cards_row(page, database, url):
    other_card = AITER_TABLE.splitlines()[1].replace("256", "304", 1)
    import_table(database, "deployed.csv", AITER_TABLE + other_card)
    page.goto(url)
    ask_to_promote(page, "prod")
    confirm(page)
    page.get_by_role("link", name="Labels").click()
    assert texts(page, ".labels .trait") == ["reviewed", "2 from import 1"]
    page.locator(".labels").get_by_role("link", name="prod").click()
    page.locator(".serving tr", has_text="gfx942").get_by_role("button").click()
    confirm(page)
    expect(page.locator(".serving td[data-title=Device]")).to_have_text(["gfx950/256"])

    press(page, "Delete")
    confirm(page)
    page.wait_for_selector("h1:has-text('deleted')")
    press(page, "Roll back")
    confirm(page)
    assert [label.rows for label in database.labels.all()] == [1]


def test_it_is_plain_which_of_two_sweeps_a_label_serves(page, database, url):
    store_sweep(database, label="prod")
    store_sweep(database, label="prod", winner=DEFAULT)
    page.goto(url)
    assert texts(page, ".winner .won") == ["prod"]
    promote(database, 1)
    poll(page)
    expect(page.locator(".standing")).to_contain_text("serves none of its rows now")
    assert page.locator(".winner .won").count() == 0
    assert texts(page, "#sweeps .name") == ["#2 ", "#1 prod"]
    page.goto(f"{url}/#sweep/1")
    assert texts(page, ".winner .trait") == ["prod"]


def test_a_sweep_is_compared_with_what_it_would_replace(page, database, url):
    unrelated = [replace(SHAPE, expert=16)]
    store_sweep(database)
    store_sweep(database, unrelated, label="other")
    store_sweep(database, winner=DEFAULT)
    page.goto(f"{url}/#compare?new=sweep:3")
    old = page.locator("#view [name=old]")
    expect(old).to_have_value("sweep:1")
    for promoted, side in ((1, "label:prod"), (3, "label:prod@1")):
        promote(database, promoted)
        poll(page)
        expect(old).to_have_value(side)
