"""A bench as Markdown, for a terminal, a pull request or a sweep's report."""

import shlex
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from moetune.api.service.markdown import code, table, text
from moetune.kernels.engines import ENGINES
from moetune.tuner.bench.results import BatchResult, Bench, EntrantResult, Gain, Verdict

CHART_COLUMNS, CHART_ROWS = 60, 12


def markdown(bench: Bench, level: int = 2) -> Iterator[str]:
    """The lines, ending in a blank one. `level` is that of the heading."""
    timed = [entrant for entrant in bench.entrants if entrant.batches]
    yield f"{'#' * level} Server benchmark: {bench.verdict.value}"
    yield ""
    yield _setting(bench)
    yield ""
    yield from filter(None, (_finding(entrant, bench.entrants[0]) for entrant in bench.entrants))
    yield ""
    if timed:
        yield from _times(timed)
        turns = "side by side, timed in turns" if bench.side_by_side else "in turns, by restarts"
        yield (
            f"Gains are over {code(bench.entrants[0].name)}, with 99% confidence intervals. The "
            f"servers ran {turns}. Times are medians."
        )
        yield ""
        yield from _chart(timed)
        yield from _answers(timed)
    for note in bench.notes:
        yield from (text(note), "")


def _setting(bench: Bench) -> str:
    title = ENGINES[bench.engine].title if bench.engine in ENGINES else bench.engine
    words = f"{code(bench.model)} on {text(title)} {text(bench.engine_version or '')}".rstrip()
    for name in dict.fromkeys(bench.gpus):
        words += f", {bench.gpus.count(name)} x {text(name)}"
    if bench.server_args:
        words += f", with {code(shlex.join(bench.server_args))}"
    return f"{words}."


def _finding(entrant: EntrantResult, baseline: EntrantResult) -> str | None:
    """An entrant's item in the list: its verdict, and what its log shows."""
    if entrant.failure:
        said = f"failed: {text(entrant.failure)}"
    elif entrant.verdict is None:
        if not entrant.evidence:
            return None
        said = "the baseline"
    else:
        said = f"**{entrant.verdict.value}**"
        gains = [each.tpot_gain.value for each in entrant.batches if each.tpot_gain]
        if entrant.verdict is Verdict.ANSWERS_DIFFER and entrant.answers:
            said += f" in {text(', '.join(entrant.answers.differ_in))}"
        elif gains:
            span = " to ".join(dict.fromkeys(f"{gain:.2f}x" for gain in (min(gains), max(gains))))
            said += f". It decodes {span} as fast as {code(baseline.name)}"
    evidence = "".join(f"\n  - {code(line)}" for line in entrant.evidence)
    return f"- {code(entrant.name)}: {said}.{evidence}"


def _times(entrants: Sequence[EntrantResult]) -> Iterator[str]:
    header = ["Batch", "Server", "ms a token", "Gain", "First token, ms", "Gain", "Tokens/s"]
    header += ["Gain", "Rounds"]
    results = [(each, entrant.name) for entrant in entrants for each in entrant.batches]
    rows = [_row(*pair) for pair in sorted(results, key=lambda pair: pair[0].batch)]
    return _aligned(header, rows, numbers={0, 2, 4, 6, 8})


def _row(result: BatchResult, name: str) -> list[str]:
    return [
        str(result.batch),
        code(name),
        f"{result.tpot_ms:.2f}",
        _gain(result.tpot_gain),
        f"{result.ttft_ms:.1f}",
        _gain(result.ttft_gain),
        f"{result.throughput:,.0f}",
        _gain(result.throughput_gain),
        str(result.rounds),
    ]


def _gain(gain: Gain | None) -> str:
    return f"{gain.value:.2f}x ({gain.low:.2f}-{gain.high:.2f})" if gain else ""


def _answers(entrants: Sequence[EntrantResult]) -> Iterator[str]:
    header = ["Server", "Log-probability gap", "Limit", "Same top token", "Same bits in a repeat"]
    rows = []
    for entrant in entrants:
        if found := entrant.answers:
            is_baseline = entrant.role == "baseline"
            name = code(entrant.name) + (", batched differently" if is_baseline else "")
            limit = "" if is_baseline else f"{found.limit:.4f}"
            repeats = {True: "yes", False: "no", None: ""}[entrant.repeatable]
            rows.append([name, f"{found.gap:.4f}", limit, f"{found.agreement:.1%}", repeats])
    return _aligned(header, rows, numbers={1, 2, 3})


def _aligned(header: list[str], rows: list[list[str]], numbers: set[int]) -> Iterator[str]:
    """A table whose columns line up in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    header, *rows = (
        [
            cell.rjust(width) if place in numbers else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in (header, *rows)
    )
    return table(header, rows, numbers)


def _chart(entrants: Sequence[EntrantResult]) -> Iterator[str]:
    """Time per output token against throughput, in text, which every viewer can show."""
    lettered = list(zip(ascii_uppercase, entrants, strict=False))
    points = [(letter, each) for letter, entrant in lettered for each in entrant.batches]
    if len({each.batch for _, each in points}) < 2:
        return
    slowest = max(each.tpot_ms for _, each in points)
    most = max(each.throughput for _, each in points)
    grid = [[" "] * (CHART_COLUMNS + 1) for _ in range(CHART_ROWS + 1)]
    for letter, each in points:
        row = grid[round(CHART_ROWS * (1 - each.tpot_ms / slowest))]
        column = round(CHART_COLUMNS * each.throughput / most)
        row[column] = letter if row[column] in (" ", letter) else "*"
    yield from ("```text", "ms a token")
    for number, row in enumerate(grid[:-1]):
        label = "" if number % 3 else f"{slowest * (1 - number / CHART_ROWS):.1f}"
        yield f"{label:>7} |{''.join(row)}".rstrip()
    yield f"{0:>7} +{''.join(grid[-1]).replace(' ', '-')}"
    yield f"{'':>8}0{f'{most:,.0f} tokens/s':>{CHART_COLUMNS + 1}}"
    yield from ("```", "")
    legend = ", ".join(f"{letter} is {code(entrant.name)}" for letter, entrant in lettered)
    yield f"{legend}. Each point is a batch size; lower and further right is better."
    yield ""
