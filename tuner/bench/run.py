"""One whole bench, from a request to its result."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from moetune.tuner.bench import answers, checkpoint, gains
from moetune.tuner.bench.contest import Contest, Crowded, Display
from moetune.tuner.bench.entrants import Entrant, Launcher, entrants_of
from moetune.tuner.bench.gpus import Memory, reserved_gpus
from moetune.tuner.bench.request import BenchRequest, server_of, without_secrets
from moetune.tuner.bench.results import Bench, EntrantResult, Verdict

# How often a prompt may come up in one batch before the result says so.
MOST_REPEATS = 8


def run_bench(request: BenchRequest, scratch: Path, display: Display) -> Bench:
    """Raises ServerFailed if the baseline's server fails, or the table's."""
    started, server = time.monotonic(), server_of(request.engine)
    counts = [server.gpu_count(entrant.arguments) for entrant in entrants_of(request)]
    display.status("looking for idle GPUs", 0)
    with reserved_gpus(None if None in counts else max(filter(None, counts))) as gpus:
        launcher = Launcher(request, gpus.variables, scratch)
        for name in launcher.ignored:
            display.notice(f"warning: {name} is ignored; --baseline names the deployed table")
        weight_bytes = checkpoint.weight_bytes(request.model) // max(len(gpus.names), 1)
        memory = Memory(gpus.free_bytes, weight_bytes, launcher.cache_tokens)
        entrants, side_by_side = _measure(request, launcher, memory, display)
    results = [_result(entrant, entrants[0]) for entrant in entrants]
    table = results[1]
    return Bench(
        verdict=table.verdict or Verdict.NOT_USED,
        gain={each.batch: each.tpot_gain.value for each in table.batches if each.tpot_gain},
        model=without_secrets([request.model])[0],
        engine=request.engine.name,
        engine_version=_version(request.engine.name),
        gpus=list(gpus.names),
        server_args=without_secrets(request.arguments),
        side_by_side=side_by_side,
        entrants=results,
        notes=[*_notes_on_runs(request, entrants, launcher), *_notes_on_precision(table)],
        created_at=datetime.now(timezone.utc),
        seconds=time.monotonic() - started,
    )


def _measure(
    request: BenchRequest, launcher: Launcher, memory: Memory, display: Display
) -> tuple[list[Entrant], bool]:
    """The measured entrants, and whether they ran side by side."""
    servers = memory.servers_that_fit(len(entrants_of(request)))
    while servers > 1:
        entrants = entrants_of(request)
        with suppress(Crowded), Contest(request, entrants, launcher, display) as contest:
            contest.run_side_by_side(servers, memory.cache_bytes(servers))
            return entrants, True
        display.notice(f"{servers} servers do not fit in the GPUs' memory, so fewer will run")
        servers = 2 if servers > 2 else 1
    entrants = entrants_of(request)
    with Contest(request, entrants, launcher, display) as contest:
        contest.run_by_restarts()
    return entrants, False


def _result(entrant: Entrant, baseline: Entrant) -> EntrantResult:
    result = EntrantResult(
        name=entrant.name,
        role=entrant.role,
        evidence=list(entrant.use.evidence) if entrant.use else [],
        failure=entrant.failure,
    )
    if not entrant.competes or entrant.comparison is None or baseline.comparison is None:
        is_unused = not entrant.competes and entrant.failure is None
        return result.model_copy(update={"verdict": Verdict.NOT_USED if is_unused else None})
    found, verdict = answers.own_answers(baseline.comparison), None
    batches = gains.batch_results(entrant.rounds, None if entrant is baseline else baseline.rounds)
    if entrant is not baseline:
        found = answers.judge(entrant.comparison, found.limit)
        verdict = Verdict.ANSWERS_DIFFER if found.differ_in else gains.verdict_on_speed(batches)
    measured = {"batches": batches, "answers": found, "repeatable": entrant.repeatable}
    return result.model_copy(update={"verdict": verdict, **measured})


def _notes_on_runs(
    request: BenchRequest, entrants: Sequence[Entrant], launcher: Launcher
) -> Iterator[str]:
    baseline = entrants[0]
    if baseline.use and not baseline.use.is_used:
        yield f"The server did not use {baseline.name}, so the baseline ran as stock does."
    if not launcher.has_tokenizer:
        yield "The model has no tokenizer, so each word of the prompts stood for a token."
    if MOST_REPEATS * len(request.prompts) < max(request.batches):
        yield "There are few prompts, so a large batch takes fewer experts than real traffic does."
    rounds = (each for entrant in entrants for each in entrant.rounds.items())
    for batch in sorted({key.batch for key, times in rounds if not times.ran_together}):
        yield (
            f"The {batch} sequences of a batch did not all decode at once, so its times are those "
            f"of a smaller one. Use shorter prompts, or raise {launcher.server.cache_option}."
        )


def _notes_on_precision(table: EntrantResult) -> Iterator[str]:
    """`no different` also stands for a change that noise has hidden."""
    wide = [str(each.batch) for each in table.batches if not gains.is_precise(each.tpot_gain)]
    if wide and table.verdict is Verdict.NO_DIFFERENT:
        yield (
            f"At batch {', '.join(wide)} the interval is wider than {gains.MARGIN:.0%}, and may "
            "hide a change. More --rounds narrow it."
        )


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
