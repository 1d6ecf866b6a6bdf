"""The gains that a sweep's page leads with: its bench's, and each shape's beside the noise."""

from dataclasses import replace

from moetune.api.service.local import LocalOperations
from moetune.kernels.results import Baseline, BaselineKind, Decision, Outcome, Timing, TrialStatus
from moetune.tuner.bench.results import Bench
from tests.api.web.steps import texts
from tests.tuner.stock import DEFAULT, H100, SHAPE, TUNED, finish, store_sweep

TIMES = "\N{MULTIPLICATION SIGN}"
NAME = "<img src=x onerror=alert(1)>"


def store_decisions(database, kind, times, **peer):
    """A sweep whose baseline took 100 us. `times` has each token count's time and noise."""
    shapes = {SHAPE.with_token(token): pair for token, pair in times.items()}
    with database.sweeps.add(dict.fromkeys(shapes, H100), {}):
        for shape, (us, noise) in shapes.items():
            timed = {"baseline": Baseline(kind, DEFAULT, 100.0), "noise": noise, **peer}
            database.winners.add(1, H100, Decision(shape, TUNED, us, None, False, **timed))
        finish(database, 1)


def entrant(name, role, speed, verdict=None):
    gain = {"value": speed, "low": speed - 0.02, "high": speed + 0.02} if verdict else None
    batches = [
        {"batch": batch, "rounds": 5, "tpot_ms": ms / speed, "ttft_ms": 9 * ms / speed}
        | {"throughput": 900 * batch * speed / ms}
        | dict.fromkeys(("tpot_gain", "ttft_gain", "throughput_gain"), gain)
        for batch, ms in ((1, 4.0), (8, 6.0), (32, 9.0), (128, 15.0))
    ]
    answers = {"gap": 0.004, "agreement": 0.99, "limit": 0.015, "differ_in": []}
    return {"name": name, "role": role, "verdict": verdict, "batches": batches, "answers": answers}


def store_bench(database, verdict, gain, *entrants):
    setting = {"model": "m", "engine": "vllm", "side_by_side": True, "seconds": 1}
    timed = {"verdict": verdict, "gain": gain, "created_at": "2026-01-01T00:00:00Z"}
    bench = Bench(**setting, **timed, entrants=[entrant("stock", "baseline", 1), *entrants])
    LocalOperations(database).add_bench(1, bench)


def test_the_gain_is_over_the_stock_engine(page, database, url):
    peer = {"peer": "vllm:TritonExperts", "peer_us": 147.0}
    store_decisions(database, BaselineKind.SHIPPED, {16: (98.0, 0.01)}, **peer)
    page.goto(url)
    assert f"1.50{TIMES}over stock vLLM" in page.text_content(".figures")
    assert texts(page, ".layer td.number")[1:4] == ["147.0", "98.0", f"1.50{TIMES}"]
    assert texts(page, "figcaption span") == ["stock vLLM", "best"]
    assert f"1.50{TIMES}" in page.text_content("#sweeps")


def test_the_noise_is_shown_a_gain_inside_it_is_none_and_a_loss_is_warned_of(page, database, url):
    times = {1: (96.0, 0.05), 2: (24.0, 1.19), 4: (120.0, 0.02)}
    store_decisions(database, BaselineKind.TABLE, times)
    page.goto(url)
    assert texts(page, "td.gain") == ["no gain", "no gain", f"0.83{TIMES}"]
    assert texts(page, "td[data-title=Noise]") == ["5.0%", "119.0%", "2.0%"]
    loss, noise = texts(page, "[data-key=notes] .warning")
    assert loss == "On 1 shape, the winner is slower than the deployed table."
    assert "up to 119%" in noise


def test_the_trials_show_why_the_winner_won(page, database, url):
    store_decisions(database, BaselineKind.TABLE, {16: (80.0, 0.01)})
    lucky, slow = replace(TUNED, block_m=64), replace(TUNED, block_m=128)
    for candidate, us, again in (
        (lucky, 70, 90),
        (slow, 75, 0),
        (DEFAULT, 99, 101),
        (TUNED, 85, 81),
    ):
        outcome = Outcome(TrialStatus.OK, (Timing(us),))
        trial = database.trials.add(1, H100, SHAPE, candidate, outcome)
        database.trials.add_retimings({trial: [Timing(again)] * 5 if again else []})
    page.goto(url)
    page.get_by_title("Show the trials").click()
    assert texts(page, "#trials td b") == ["80.0", "90.0", "100.0", "\N{EN DASH}"]
    assert texts(page, "#trials .trait") == ["winner", "finalist", "baseline"]
    assert "80.0 \xb5s, and the deployed table 100.0 \xb5s" in page.text_content(".verdict")


def test_the_latest_bench_leads_the_page_and_the_report(page, database, url):
    store_sweep(database)
    store_bench(database, "not used", {}, {"name": "t", "role": "table", "verdict": "not used"})
    page.goto(url)
    assert page.text_content(".bench .headline") == "The server did not use the table."
    assert page.locator(".bench svg").count() == 0

    failed = {"name": NAME, "role": "against", "failure": "it ran out of memory"}
    store_bench(database, "faster", {1: 1.2}, entrant("tuned", "table", 1.2, "faster"), failed)
    page.reload()
    assert page.text_content(".bench .headline") == f"Decodes at 1.20{TIMES} the speed of stock."
    assert page.text_content("#sweeps .faster") == "faster"
    assert texts(page, ".bench h3") == ["tuned faster", f"{NAME} failed"]
    tops = [page.locator(part).bounding_box()["y"] for part in (".bench", ".figures")]
    assert tops == sorted(tops)
    places = "dots => dots.map(dot => [dot.cx.baseVal.value, dot.cy.baseVal.value])"
    before, after = (
        page.locator(f".bench .{kind} circle").evaluate_all(places)
        for kind in ("baseline", "best")
    )
    assert len(after) == 4
    assert all(new[0] > old[0] and new[1] > old[1] for old, new in zip(before, after, strict=True))

    markdown = LocalOperations(database).report(1).markdown
    assert markdown.splitlines()[2] == "### Server benchmark: faster"
