"""`sweep`, `resume` and `cancel`; and `sweeps`, `show` and `report`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from moetune.api.cli import options, outputs, summary, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels import backends
from moetune.kernels.errors import InputError
from moetune.kernels.table import ROUTER_FILE_NAME
from moetune.tuner.formats.table_files import read_tables
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS

if TYPE_CHECKING:
    from moetune.api.schema.sweeps import PlanView, SweepView
    from moetune.api.service.connecting import Operations

AFTER_DEMO = """
That was the demo, on tiny shapes. Next, try your own model:
  moetune doctor                               # what this machine can tune
  moetune shapes MODEL --tp 8                  # its shapes, from a config.json or a model id
  moetune sweep MODEL --tp 8 -o tuned/         # tune them, on a machine with a GPU"""
OUTPUT_HELP = (
    f"Write the winners in the backend's format, and routers to {ROUTER_FILE_NAME}. "
    "Rows that are there for other keys stay."
)

NoWait = Annotated[bool, Option("--no-wait", help="Queue the sweep, and print its id.")]
Output = Annotated[str | None, Option("-o", "--output", metavar="PATH", help=OUTPUT_HELP)]
Merge = Annotated[
    list[str] | None,
    Option(metavar="TABLE", help="With -o, keep this table's other rows too. May be repeated."),
]


@dataclass(frozen=True)
class Delivery:
    """The options that say what `sweep` and `resume` do with the result."""

    no_wait: NoWait = False
    output: Output = None
    merge: Merge = None
    json: options.Json = False

    def destination(self, db: Path) -> outputs.Output | None:
        if self.no_wait and self.output is not None:
            reason = "leaves nothing to write yet; later, `moetune resume ID -o PATH`"
            raise InputError(reason, "no_wait")
        return outputs.destination(self.output, db, self.merge or ())


def run_sweep(
    sources: options.Sources,
    *,
    shapes: options.Shapes,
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
        str | None,
        Option(
            metavar="TABLE",
            help="What runs today: a table, or label:L. Its rows stay unless they are beaten.",
        ),
    ] = None,
    min_gain: Annotated[
        float, Option(metavar="PERCENT", help="Keep what serves now unless it loses by this much.")
    ] = 0.0,
    sampler: Annotated[
        str, Option(metavar="NAME", help=f"What chooses candidates: {', '.join(SAMPLERS)}.")
    ] = SAMPLERS[0],
    deterministic: Annotated[
        bool | None,
        Option(
            "--deterministic/--no-deterministic",
            help="Only kernels that sum in a fixed order: the default where the backend can.",
            show_default=False,
        ),
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Reuse no stored trial.")] = False,
    label: Annotated[
        str | None,
        Option(
            metavar="L",
            help="Deploy the winners to this label as soon as the sweep finishes, unreviewed. "
            "A label that has been promoted to is refused: leave this out, and use `promote`.",
        ),
    ] = None,
    patched: Annotated[
        bool, Option("--patched", help="Also sweep what only a patched engine can run.")
    ] = False,
    ray: options.Ray = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the keys and devices, and measure nothing.")
    ] = False,
    delivery: Delivery,
    connection: Connection,
) -> None:
    """Tune shapes, and store every trial and each shape's winner."""
    given = locals() | vars(shapes)
    from moetune.api.service.raw_request import Launch, RawRequest, read_baseline
    from moetune.tuner.sweep.options import SweepOptions

    place, wait = delivery.destination(connection.db), not delivery.no_wait
    raw = RawRequest(
        sources,
        SweepOptions.parse({name: given[name] for name in SweepOptions.model_fields}),
        tries=[read_tables([name]) for name in tries or ()],
        baseline=read_baseline([] if baseline is None else [baseline]),
        skip=place.unfit_backends if place else (),
    )
    check = partial(outputs.check_for_plan, place) if place else None
    with terminal.stoppable(), connection.open(may_create=True) as operations:
        if dry_run:
            _print_plan(operations.plan(raw, Launch(notice, check=check, ray=ray)), delivery.json)
            return
        with terminal.progress_display() as show:
            sweep = operations.run(raw, Launch(notice, show, check, wait=wait, ray=ray))
        _conclude(operations, sweep, place, delivery)


def resume_sweep(
    sweep_id: options.SweepId,
    ray: options.Ray = None,
    *,
    delivery: Delivery,
    connection: Connection,
) -> None:
    """Go on with a stopped sweep, and try its failed shapes again."""
    from moetune.api.service.raw_request import Launch

    place, wait = delivery.destination(connection.db), not delivery.no_wait
    with terminal.stoppable(), connection.open() as operations:
        with terminal.progress_display() as show:
            sweep = operations.resume(sweep_id, Launch(notice, show, wait=wait, ray=ray))
        _conclude(operations, sweep, place, delivery)


def cancel_sweep(sweep_id: options.SweepId, connection: Connection) -> None:
    """Stop a sweep, whichever process runs it. Its trials are kept."""
    with connection.open() as operations:
        status = operations.cancel(sweep_id).status
    if not status.ended:
        print(f"sweep {sweep_id} has been asked to stop")
    elif status == "cancelled":
        print(f"sweep {sweep_id} is cancelled; `moetune resume {sweep_id}` goes on with it")
    else:
        print(f"sweep {sweep_id} had already ended: {status.value}")


def list_sweeps(
    label: options.LabelFilter = None, json: options.Json = False, *, connection: Connection
) -> None:
    """List the sweeps, newest first."""
    with connection.open() as operations:
        sweeps = operations.sweeps(label)
    if json:
        print_json(sweeps)
    elif sweeps:
        summary.print_sweeps(sweeps)
    elif label:
        notice("No sweep has that label.")
    else:
        notice("There are no sweeps yet. Try: moetune sweep demo")


def show_sweep(
    sweep_id: options.SweepId, json: options.Json = False, *, connection: Connection
) -> None:
    """Print a sweep's source, options, device and winners."""
    with connection.open() as operations:
        sweep = operations.sweep(sweep_id)
    if json:
        print_json(sweep)
    else:
        summary.print_details(sweep)
        if sweep.winners:
            print()
            summary.print_winners(sweep.winners)
    summary.say_outcome(sweep)
    summary.say_limits(sweep)


def print_report(
    sweep_id: options.SweepId, json: options.Json = False, *, connection: Connection
) -> None:
    """Print a sweep's kernels and times, before and after, as Markdown."""
    with connection.open() as operations:
        report = operations.report(sweep_id)
    if json:
        print_json(report)
    else:
        print(plain(report.markdown), end="")


def _print_plan(plan: PlanView, as_json: bool) -> None:
    from moetune.tuner.sources import shapes_csv

    if as_json:
        print_json(plan)
    else:
        print(f"# for the {plan.backend} backend")
        for device in plan.devices:
            print(plain(f"# on {device}"))
        print(shapes_csv([each.shape for each in plan.shapes]), end="")
    summary.say_warnings(plan.warnings)


def _conclude(
    operations: Operations, sweep: SweepView, output: outputs.Output | None, delivery: Delivery
) -> None:
    if delivery.json:
        print_json(sweep)
    elif delivery.no_wait:
        print(sweep.id)
    elif sweep.winners:
        summary.print_winners(sweep.winners)
    try:
        if delivery.no_wait:
            return
        summary.say_outcome(sweep)
        if output and sweep.status == "done":
            outputs.write_sweep(operations, sweep, output)
    finally:
        summary.say_limits(sweep)
    # A sweep that is done has a message only if its label refused it.
    if sweep.status != "done" or sweep.message or sweep.failed_shapes or sweep.left_out:
        raise Exit(1)
    if sweep.source == ["demo"]:
        notice(AFTER_DEMO)
