"""A sweep as a user orders it, on the command line, over HTTP or in Python."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from moetune.api.schema.views import ModelLayers, Provenance
from moetune.db.values import storable
from moetune.kernels.backends import AUTO_ORDER, dialect, read_tuned_files
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.engines import ENGINE_NAMES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import QUANTS, MoeShape
from moetune.tuner.formats.table_files import NamedContent
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS
from moetune.tuner.sources import Notice, ShapeOptions, Sources, parse_tokens
from moetune.tuner.sources.documents import Document, read_documents
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sweep import Plan
from moetune.tuner.sweep.request import AUTO, SweepRequest, parse_budget

MOST_NOTICES = 100

Table = Sequence[NamedContent]  # one file, or the files of a folder
Quant = Annotated[
    str | None, Field(description=f"One of {', '.join(QUANTS)}.", examples=[*QUANTS])
]
Device = Annotated[
    str | None, Field(description="An architecture (gfx950, sm_90, cpu) or a device's name.")
]


class SweepOptions(BaseModel):
    """The options of `moetune sweep` that are plain values."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    tp: int | None = Field(None, description="The model's tensor-parallel size.")
    ep: int | None = Field(None, description="The model's expert-parallel size.")
    tokens: list[int] | int | str | None = Field(None, description='Token counts, or "all".')
    quant: Quant = None
    fuse_shared: bool = Field(False, description="Count shared experts among the routed ones.")
    with_router: bool = Field(False, description="Add each MoE shape's router.")
    engine: str | None = Field(
        None, description="The server that will call the kernels.", examples=[*ENGINE_NAMES]
    )
    redundant_experts: int | None = Field(None, description="Spare experts, over all ranks.")

    backend: str = Field(
        AUTO, description="Not one that reads files of its own.", examples=[AUTO, *AUTO_ORDER]
    )
    device: Device = None
    budget: int | str = Field(DEFAULT_BUDGET, description='Trials per shape, or "all".')
    time_limit: float | None = Field(None, description="Seconds until the best so far is taken.")
    seed: int = 0
    min_gain: float = Field(0, description="The percent by which what serves now must lose.")
    sampler: str = Field(SAMPLERS[0], description="What chooses candidates.", examples=[*SAMPLERS])
    deterministic: bool | None = Field(
        None,
        description="Kernels sum in a fixed order where the backend can promise it. "
        "False admits any order, and true rules out the backends that cannot.",
    )
    fresh: bool = Field(False, description="Reuse no stored trial.")
    label: str | None = Field(None, description="A name to filter by later.")
    patched: bool = Field(False, description="Also sweep what only a patched engine can run.")

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults, in one spelling."""
        values = {name: getattr(self, name) for name in SweepOptions.model_fields}
        tokens = parse_tokens(self.tokens)
        values["tokens"] = list(tokens) if isinstance(tokens, tuple) else tokens
        values["budget"] = parse_budget(self.budget) or "all"
        return {n: v for n, v in values.items() if v != SweepOptions.model_fields[n].default}


@dataclass(frozen=True)
class Order:
    """Sources, tables and options, none of them parsed yet.

    A source is a path, a preset, a model id, or a document. `auto` passes over the backends in
    `skip`.
    """

    sources: Sequence[str | Document]
    options: SweepOptions
    tries: Sequence[Table] = ()
    baseline: Table = ()
    skip: Sequence[str] = ()

    def request(self, notice: Notice, sources: Sources | None = None) -> SweepRequest:
        """Reads the tables, and the sources unless they are given. Raises InputError."""
        options = self.options
        shape_options = ShapeOptions(
            *(options.tp, options.ep, parse_tokens(options.tokens), options.quant),
            *(options.fuse_shared, options.with_router, options.engine, options.redundant_experts),
        )
        named = None if options.backend == AUTO else dialect(options.backend)
        same = ("backend", "device", "seed", "min_gain", "sampler", "deterministic", "fresh")
        return SweepRequest(
            sources or read_documents(self.sources, notice, named),
            shape_options=shape_options,
            budget=parse_budget(options.budget),
            time_limit_s=options.time_limit,
            tries=[_read(table) for table in self.tries if table],
            baseline=_read(self.baseline) if self.baseline else None,
            **{name: getattr(options, name) for name in (*same, "label", "patched")},
        )

    def recorded(self, plan: Plan, request: SweepRequest, notices: Sequence[str]) -> Plan:
        """The plan with its provenance, which the sweep stores for `show` and `report`."""
        names = [storable(each if isinstance(each, str) else each[0]) for each in self.sources]
        options = self.options.given()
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
        return replace(plan, options=replace(plan.options, origin=provenance.model_dump()))


def _name(table: Table) -> str:
    (first, _), *others = table
    return storable(str(PurePath(first).parent) if others else first)


def _read(table: Table) -> TunedTable:
    return read_tuned_files(dict(table), _name(table))


def _words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        if name == "tokens" and isinstance(value, list):
            value = ",".join(map(str, value))
        for each in value if isinstance(value, list) else [value]:
            yield from [flag] if isinstance(each, bool) else [flag, str(each)]


def _model_layers(request: SweepRequest, plan: Plan) -> Iterator[ModelLayers]:
    """For each kind of MoE layer of each model, how many there are and which shapes are its."""
    parts = request.shapes.parts if isinstance(request.shapes, Sources) else ()
    logs = [part for part in parts if not isinstance(part, Model | list)]
    places = {shape: at for at, shape in enumerate(plan.targets) if isinstance(shape, MoeShape)}
    arch = next(iter(plan.targets.values())).device.arch
    for model in (part for part in parts if isinstance(part, Model)):
        for experts in model.experts:
            alone = Sources((*logs, replace(model, experts=(experts,))))
            try:
                keys = alone.keys(
                    request.shape_options, dialect(plan.backend), arch, _silent
                ).shapes
            except InputError:  # The backend lacks this kind.
                keys = []
            shapes = [places[key] for key in keys if key in places]
            yield ModelLayers(model=storable(model.source), layers=experts.layers, shapes=shapes)


def _silent(_: str) -> None:
    return None
