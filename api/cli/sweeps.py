"""`sweep`, `sweeps`, `resume` and `cancel`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from moetune.api.cli import options, outputs, terminal
from moetune.api.cli.summary import print_winners
from moetune.api.cli.tables import named_table
from moetune.api.cli.terminal import notice, print_json
from moetune.kernels import backends
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS

if TYPE_CHECKING:
    from moetune.db import Database, Sweep
    from moetune.tuner.sweep import Plan

Output = Annotated[
    str | None,
    Option(
        "-o",
        "--output",
        metavar="PATH",
        help=f"Write the winners in the backend's format, and routers to {outputs.ROUTER_TABLE}.",
    ),
]
Merge = Annotated[
    list[str] | None,
    Option(metavar="TABLE", help="With -o, keep this table's other rows too. May be repeated."),
]


def run_sweep(
    sources: options.Sources,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = None,
    tokens: options.Tokens = None,
    quant: options.Quant = None,
    fuse_shared: options.FuseShared = False,
    with_router: options.WithRouter = False,
    engine: options.Engine = None,
    backend: Annotated[
        str, Option(metavar="B", help=f"One of auto, {', '.join(backends.BACKENDS)}.")
    ] = "auto",
    device: options.Device = None,
    budget: Annotated[
        str, Option(metavar="N", help="Trials per shape, averaged over a layer, or all.")
    ] = str(DEFAULT_BUDGET),
    time_limit: Annotated[
        float | None, Option(metavar="S", help="After these seconds, take the best so far.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the search.")] = 0,
    tries: Annotated[
        list[str] | None,
        Option("--try", metavar="TABLE", help="Also try this table's rows. May be repeated."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="TABLE", help="The table that runs today, for winners to beat.")
    ] = None,
    min_gain: Annotated[
        float, Option(metavar="PERCENT", help="Keep what serves now unless it loses by this much.")
    ] = 0.0,
    sampler: Annotated[
        str, Option(metavar="NAME", help=f"What chooses candidates: {', '.join(SAMPLERS)}.")
    ] = SAMPLERS[0],
    deterministic: Annotated[
        bool, Option("--deterministic", help="Only kernels that sum in a fixed order.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Reuse no stored trial.")] = False,
    label: Annotated[str | None, Option(metavar="L", help="A name to filter by later.")] = None,
    patched: Annotated[
        bool, Option("--patched", help="Also sweep what only a patched engine can run.")
    ] = False,
    ray: options.Ray = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the keys and devices, and measure nothing.")
    ] = False,
    output: Output = None,
    merge: Merge = None,
    json: options.Json = False,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Tune shapes, and store every trial and each shape's winner."""
    from moetune.db import Database
    from moetune.tuner import sweep
    from moetune.tuner.pools import open_pool
    from moetune.tuner.request import AUTO, SweepRequest, parse_budget
    from moetune.tuner.sources import ShapeOptions, parse_tokens, read_sources

    place = outputs.destination(output, db, merge or ())
    wanted = ShapeOptions(
        tp, ep, parse_tokens(tokens), quant, fuse_shared, with_router, engine, redundant_experts
    )
    request = SweepRequest(
        read_sources(sources, notice, None if backend == AUTO else backends.dialect(backend)),
        shape_options=wanted,
        backend=backend,
        device=device,
        budget=parse_budget(budget),
        time_limit_s=time_limit,
        seed=seed,
        tries=[named_table(name) for name in tries or ()],
        baseline=None if baseline is None else named_table(baseline),
        min_gain=min_gain,
        sampler=sampler,
        deterministic=deterministic,
        fresh=fresh,
        label=label,
        patched=patched,
    )
    Database(db, create=False).close()  # Refuse a wrong file before any worker starts.
    skip = place.unfit_backends if place else ()
    with terminal.stoppable(), open_pool(ray) as pool:
        plan = sweep.plan(request, pool, notice, skip=skip, dry_run=dry_run)
        if place:
            outputs.check_for_plan(place, plan)
        if dry_run:
            _print_plan(plan, json)
            for warning in plan.warnings:
                notice(f"warning: {warning}")
            return
        with Database(db) as database:
            with terminal.progress_display(request.budget) as show:
                ended = sweep.run(database, plan, pool, notice, on_progress=show)
            _report(database, ended, place, json)


def resume_sweep(
    sweep_id: options.SweepId,
    ray: options.Ray = None,
    output: Output = None,
    merge: Merge = None,
    json: options.Json = False,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Go on with a stopped sweep, and try its failed shapes again."""
    from moetune.db import Database
    from moetune.tuner import sweep
    from moetune.tuner.pools import open_pool

    place = outputs.destination(output, db, merge or ())
    with Database(db, create=False) as database:
        budget = database.sweeps.options(sweep_id).get("budget")
        with (
            terminal.stoppable(),
            open_pool(ray) as pool,
            terminal.progress_display(budget) as show,
        ):
            ended = sweep.resume(database, sweep_id, pool, notice, on_progress=show)
        _report(database, ended, place, json)


def cancel_sweep(sweep_id: options.SweepId, db: options.Db = options.DEFAULT_DB) -> None:
    """Stop a sweep, whichever process runs it. Its trials are kept."""
    from moetune.db import Database, SweepStatus
    from moetune.tuner import sweep

    with Database(db, create=False) as database:
        stopped = sweep.cancel(database, sweep_id)
    if not stopped.status.ended:
        print(f"sweep {sweep_id} has been asked to stop")
    elif stopped.status is SweepStatus.CANCELLED:
        print(f"sweep {sweep_id} is cancelled; `moetune resume {sweep_id}` goes on with it")
    else:
        print(f"sweep {sweep_id} had already ended: {stopped.status.value}")


def list_sweeps(json: options.Json = False, db: options.Db = options.DEFAULT_DB) -> None:
    """List the sweeps, newest first."""
    from moetune.api import views
    from moetune.db import Database

    with Database(db, create=False) as database:
        sweeps = [views.sweep_view(database, sweep) for sweep in database.sweeps.newest_first()]
    if json:
        print_json([views.as_json(sweep) for sweep in sweeps])
    elif not sweeps:
        notice(f"{db} holds no sweeps yet. Try: moetune sweep demo")
    else:
        header = ("id", "status", "tuned", "failed", "trials", "started", "label", "note")
        rows = (
            (
                *(sweep.id, sweep.status.value, f"{sweep.done_shapes}/{sweep.shapes}"),
                *(sweep.failed_shapes, sweep.trials),
                f"{sweep.created_at.astimezone():%Y-%m-%d %H:%M}",
                *(sweep.label or "", sweep.message or "; ".join(sweep.warnings)),
            )
            for sweep in sweeps
        )
        terminal.print_table(header, rows, numbers=range(2, 5))


def _print_plan(plan: Plan, as_json: bool) -> None:
    from moetune.api import views
    from moetune.tuner.sources import shapes_csv

    if as_json:
        print_json(views.as_json(views.plan_view(plan)))
        return
    print(f"# for the {plan.backend} backend")
    for device in plan.devices:
        print(f"# on {device}")
    print(shapes_csv(list(plan.targets)), end="")


def _report(
    database: Database, sweep: Sweep, output: outputs.Output | None, as_json: bool
) -> None:
    from moetune.api import views
    from moetune.db import ShapeState, SweepStatus
    from moetune.tuner.sweep.options import Options

    winners = views.sweep_winners(database, sweep.id)
    if as_json:
        print_json(views.as_json(views.sweep_view(database, sweep, progress=True, winners=True)))
    elif winners:
        print_winners(winners)
    stored = Options.from_json(database.sweeps.options(sweep.id))
    failed = [p for p in database.sweeps.progress(sweep.id) if p.state is ShapeState.FAILED]
    for part in failed:
        notice(f"failed: {part.shape}: {part.reason}")
    counts = f"{sweep.done_shapes} of {sweep.shapes} shapes tuned in {sweep.trials} trials"
    notice(f"sweep {sweep.id} {sweep.status.value}: {sweep.message or counts}")
    try:
        if output and sweep.status is SweepStatus.DONE:
            keep = stored.baseline_rows(part.shape for part in failed)
            outputs.write_sweep(database, sweep.id, winners, output, keep)
    finally:
        # The earliest, such as a fall to the CPU, limits the results most, and so comes last.
        for warning in reversed(sweep.warnings):
            notice(f"warning: {warning}")
    if sweep.status is not SweepStatus.DONE or sweep.failed_shapes or stored.left_out:
        raise Exit(1)
