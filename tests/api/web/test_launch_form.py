"""The form that launches a sweep."""

import gzip

import pytest

from moetune.tuner.sweep.options import SweepOptions
from tests.api.web.steps import poll, press, texts
from tests.tuner import stock

expect = pytest.importorskip("playwright.sync_api").expect

HEADER = "token,model_dim,inter_dim,expert,topk"
SHAPES = f"{HEADER}\n4,64,32,4,2\n"


@pytest.fixture
def form(page, url):
    page.goto(f"{url}/#new")
    page.get_by_label("Shape CSV").check()
    page.get_by_label("Backend").select_option("cpu")
    page.fill("[name=text]", SHAPES)
    return page


def test_no_value_lingers_into_another_source_or_another_sweep(form):
    form.get_by_label("Model config").check()
    form.fill("[name=model]", "{}")
    form.get_by_label("Server log").check()
    expect(form.locator("[name=model]")).to_have_value("")
    form.get_by_label("Shape CSV").check()
    form.get_by_label("Tokens").fill("8")
    press(form, "Launch")
    form.wait_for_selector("#sweep")
    form.get_by_role("link", name="New sweep").click()
    form.get_by_label("Shape CSV").check()
    assert [form.input_value(f"[name={name}]") for name in ("tokens", "text")] == ["", ""]


def test_a_file_reads_as_on_the_command_line_and_can_be_chosen_again(form, tmp_path):
    path = tmp_path / "shapes.csv"
    for encoding in ("cp1252", "utf-32", "gzip"):
        text = f"{SHAPES}caf\xe9 in {encoding}"
        path.write_bytes(
            gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
        )
        form.get_by_label("Read the text from a file").set_input_files(path)
        form.wait_for_function("text => document.forms.launch.text.value === text", arg=text)
        assert form.get_by_label("Read the text from a file").input_value() == ""


def test_an_edit_clears_the_preview_and_a_refusal_is_in_view_and_in_the_forms_words(form):
    form.set_viewport_size({"width": 1366, "height": 650})
    press(form, "Preview")
    assert form.text_content("#answer h2").startswith("1 shape on")
    form.get_by_label("Tokens").fill("1,024")
    assert form.text_content("#answer") == ""
    form.keyboard.press("Enter")
    assert "1024" in form.text_content("#answer .bad")

    form.get_by_label("Tokens").fill("")
    form.fill("[name=text]", f"{HEADER}\n4,64,32,4,9\n")
    form.get_by_label("Tokens").press("Enter")
    assert form.text_content("#answer .bad").startswith("the pasted text: line 2: topk")
    expect(form.locator("#answer .bad")).to_be_in_viewport(ratio=1)


def test_a_lost_reply_makes_one_sweep_whose_notices_outlast_a_reload(form, database):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    form.route("**/v1/sweeps", lose_the_reply, times=1)
    form.get_by_label("Tokens").fill("3")
    press(form, "Launch")
    form.wait_for_selector("#sweep")
    form.reload()
    assert "3 to 4" in form.text_content("#sweep details")
    assert "waits for a device" in form.text_content("#sweep")
    assert (form.title(), len(database.sweeps.newest_first())) == (
        "Sweep 1, queued \xb7 moetune",
        1,
    )


@pytest.mark.parametrize("any_order", [False, True])
def test_a_sweep_is_in_fixed_order_unless_the_form_says_no(form, database, any_order):
    form.get_by_label("Sums in a fixed order").select_option("false" if any_order else "")
    press(form, "Launch")
    form.wait_for_selector("#sweep")
    assert database.sweeps.in_fixed_order() == (set() if any_order else {1})


def test_the_form_has_every_option_and_sends_only_those_that_were_set(form, database):
    for name in SweepOptions.model_fields:
        expect(form.locator(f"#launch [name={name}]")).to_have_count(1)
    form.get_by_label("Minimum gain").fill("2.5")
    form.get_by_label("Seed").fill("7")
    form.get_by_label("Sampler").select_option("random")
    form.get_by_label("Reuse no stored trial").check()
    press(form, "Launch")
    form.wait_for_selector("#sweep")
    given = {"backend": "cpu", "min_gain": 2.5, "seed": 7, "sampler": "random", "fresh": True}
    assert database.sweeps.options(1)["origin"]["options"] == given


def test_a_reload_keeps_what_was_typed_under_each_source(form):
    form.get_by_label("Minimum gain").fill("2")
    form.get_by_label("Reuse no stored trial").check()
    form.get_by_label("Model config").check()
    form.fill("[name=model]", "{}")
    form.reload()
    expect(form.locator("[name=model]")).to_have_value("{}")
    form.get_by_label("Shape CSV").check()
    values = [form.input_value(f"[name={name}]") for name in ("text", "backend", "min_gain")]
    assert values == [SHAPES, "cpu", "2"]
    assert form.is_checked("[name=fresh]")


def test_a_label_is_warned_of_and_can_be_the_baseline(form, database):
    stock.promote(database, stock.store_sweep(database))
    poll(form)
    form.fill("[name=label]", "nightly")
    expect(form.locator("#label-warning")).to_contain_text("as soon as it ends, with no review")
    form.fill("[name=label]", "prod")
    expect(form.locator("#label-warning")).to_contain_text("prod is a reviewed label")
    press(form, "Launch")
    assert "--" not in form.text_content("#answer .bad")

    form.fill("[name=label]", "")
    form.get_by_text("Compare with a deployed table").click()
    form.get_by_label("What a label serves").select_option("prod")
    with form.expect_request("**/v1/sweeps") as sent:
        press(form, "Preview")
    assert sent.value.post_data_json["baseline"] == "label:prod"


def test_rows_that_are_left_out_are_warned_of_before_and_after_the_launch(form):
    form.fill("[name=text]", f"{HEADER},quant\n4,64,32,4,2,bf16\n4,128,128,4,2,mxfp4_a8\n")
    press(form, "Preview")
    assert any("left out" in text and "line 3" in text for text in texts(form, "#answer .warning"))
    press(form, "Launch")
    (warning,) = texts(form, "#sweep .note.warning:has-text('line 3')")
    assert warning.startswith("1 row of the source could not be tuned.")
    assert "1 left out" in form.text_content(".figures")


def test_a_plans_warnings_and_refusals_name_the_forms_fields(form):
    def warn(route):
        plan = {"shapes": [], "devices": [], "notices": ["--engine picks another"]}
        route.fulfill(json={**plan, "warnings": ["on the CPU: see `moetune doctor --device cpu`"]})

    form.route("**/v1/sweeps", warn, times=1)
    press(form, "Preview")
    assert texts(form, "#answer .note") == [
        "on the CPU: see `moetune doctor --device cpu`",
        "\u201cServing engine\u201d picks another",
    ]
    form.fill("[name=text]", " ")
    press(form, "Preview")
    assert form.text_content("#answer .bad").startswith("There is nothing to tune.")
