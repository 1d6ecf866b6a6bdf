"""A sweep's request as the command line, HTTP and `Client` make it, and how to launch it."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from moetune.api.schema.sweeps import ModelLayers, PlanView, Provenance, SweepView
from moetune.db import Database, Sweep
from moetune.db.values import storable
from moetune.kernels.backends import dialect, read_tuned_files
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.tuner.formats.table_files import NamedContent, read_tables
from moetune.tuner.results.promotion import require_unreviewed
from moetune.tuner.sources import Document, Notice, Sources, read_sources
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sweep import Plan
from moetune.tuner.sweep.options import AUTO, SweepOptions
from moetune.tuner.sweep.request import SweepRequest

MOST_NOTICES = 100
LABEL_PREFIX = "label:"

Table = Sequence[NamedContent]  # one file, or the files of a folder


@dataclass(frozen=True)
class RawRequest:
    """A sweep's options, with its sources and tables still unparsed.

    A source is a path, a preset, a model id, or a document. `auto` passes over the backends in
    `skip`. The `baseline` is a table, or `label:L`.
    """

    sources: Sequence[str | Document]
    options: SweepOptions
    tries: Sequence[Table] = ()
    baseline: Table | str = ()
    skip: Sequence[str] = ()

    def read(self, notice: Notice, database: Database) -> SweepRequest:
        """Parse the sources and the tables, and check the labels. Raises InputError."""
        label = (
            self.baseline.removeprefix(LABEL_PREFIX) if isinstance(self.baseline, str) else None
        )
        table = () if isinstance(self.baseline, str) else self.baseline
        require_unreviewed(database, self.options.label)
        if label is not None and database.labels.release_of(label) is None:
            reason = f"there is no label {label[:80]!r}; `moetune labels` lists them"
            raise InputError(reason, "baseline")
        named = None if self.options.backend == AUTO else dialect(self.options.backend)
        return SweepRequest(
            read_sources(self.sources, notice, named),
            self.options,
            tries=[_read(table) for table in self.tries if table],
            baseline=_read(table) if table else None,
            baseline_label=label,
            skip=self.skip,
        )

    def with_provenance(self, plan: Plan, request: SweepRequest, notices: Sequence[str]) -> Plan:
        """The plan with its provenance, which the sweep stores for `show` and `report`."""
        names = [storable(each if isinstance(each, str) else each[0]) for each in self.sources]
        options = self.options.changed()
        if any(self.tries):
            options["try"] = [_name(table) for table in self.tries if table]
        if self.baseline:
            options["baseline"] = _name(self.baseline)
        provenance = Provenance(
            command=shlex.join(["moetune", "sweep", *names, *_words(options)]),
            source=names,
            options=options,
            notices=[storable(text) for text in notices[:MOST_NOTICES]],
            models=list(_model_layers(request, plan)),
        )
        return replace(plan, stored=replace(plan.stored, origin=provenance.model_dump()))


@dataclass(frozen=True)
class Launch:
    """How to run a sweep, and the callbacks that follow it.

    `progress` gets the sweep and its share done, now and then. `check` sees the plan before
    anything is queued, and may refuse it. Without `wait`, the sweep is left queued for a server.
    `ray` is the address of a cluster to measure on. Ctrl-C cancels a sweep that is waited for.
    """

    notice: Notice
    progress: Callable[[Sweep | SweepView, float], None] = lambda sweep, share: None
    check: Callable[[PlanView], None] | None = None
    wait: bool = True
    ray: str | None = None


def read_baseline(names: Sequence[str]) -> Table | str:
    """The files of a baseline that a user names, or `label:L` as it is."""
    return (
        names[0] if len(names) == 1 and names[0].startswith(LABEL_PREFIX) else read_tables(names)
    )


def _name(table: Table | str) -> str:
    if isinstance(table, str):
        return storable(table)
    (first, _), *others = table
    return storable(str(PurePath(first).parent) if others else first)


def _read(table: Table) -> TunedTable:
    return read_tuned_files(dict(table), _name(table))


def _words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        if name == "tokens" and isinstance(value, list):
            value = ",".join(map(str, value))
        for each in value if isinstance(value, list) else [value]:
            yield from [flag] if isinstance(each, bool) else [flag, str(each)]


def _model_layers(request: SweepRequest, plan: Plan) -> Iterator[ModelLayers]:
    """Each model's kinds of MoE layer, with the count and the planned shapes of each."""
    parts, options = request.sources.parts, request.options.shape_options()
    logs = [part for part in parts if not isinstance(part, Model | list)]
    places = {shape: at for at, shape in enumerate(plan.targets) if isinstance(shape, MoeShape)}
    arch = next(iter(plan.targets.values())).device.arch
    for model in (part for part in parts if isinstance(part, Model)):
        for experts in model.experts:
            alone = Sources((*logs, replace(model, experts=(experts,))))
            try:
                keys = alone.keys(options, dialect(plan.backend), arch, lambda _: None).shapes
            except InputError:  # The backend lacks this kind.
                keys = []
            shapes = [places[key] for key in keys if key in places]
            yield ModelLayers(model=storable(model.source), layers=experts.layers, shapes=shapes)
