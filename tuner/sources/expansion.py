"""Expands parsed sources into rows: splits models over ranks, and adds token counts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.engines import Checkpoint
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape, Shape
from moetune.tuner.sources import unknowns
from moetune.tuner.sources.logged import LogReading
from moetune.tuner.sources.logs import ServerLog
from moetune.tuner.sources.models import matching
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.rows import Row, Server, blaming

Part = list[Row] | Model | ServerLog


@dataclass(frozen=True)
class Expansion:
    parts: tuple[Part, ...]
    options: ShapeOptions
    server: Server
    notice: Notice

    def rows(self) -> Iterator[Row | InputError]:
        """Every source's rows, and an error for each log line whose format no backend tunes."""
        logs = [part for part in self.parts if isinstance(part, ServerLog)]
        if not self._models:
            self._refuse_model_options(logs)
        for part in self.parts:
            if isinstance(part, ServerLog):
                yield from self._logged(part)
            elif not isinstance(part, Model):
                yield from self._listed(part)
            elif not self._completes_a_log(part, logs):
                for experts in part.experts:
                    yield from self._modelled(part, experts)

    def unmodelled_rows(self) -> Iterator[Row]:
        """The rows of the lists and the logs."""
        for part in self.parts:
            if isinstance(part, ServerLog):
                yield from (row for row in self._logged(part) if isinstance(row, Row))
            elif not isinstance(part, Model):
                yield from self._listed(part)

    @property
    def _models(self) -> list[Model]:
        return [part for part in self.parts if isinstance(part, Model)]

    def _refuse_model_options(self, logs: Sequence[ServerLog]) -> None:
        """Refuses options that split a model. Ignoring them for a list would tune a wrong key."""
        options = self.options
        given = {"tp": (options.tp or 1) > 1, "ep": (options.ep or 1) > 1}
        if logs:
            if given["tp"] and any(log.misses for log in logs):
                self.notice("logged sizes are one rank's already, so --tp changes nothing")
            return
        given.update(
            fuse_shared=bool(options.fuse_shared),
            redundant_experts=bool(options.redundant_experts),
        )
        for name, is_given in given.items():
            if is_given:
                raise InputError("applies to models; listed shapes are one rank's already", name)

    def _completes_a_log(self, model: Model, logs: Sequence[ServerLog]) -> bool:
        """Whether a log is of this model, which then only fills in what the log's lines lack."""
        if any(log.missing_files for log in logs):
            return True
        logged = [(layer, log) for log in logs for layer in {key.layer() for _, key in log.misses}]
        if any(matching.for_key(layer, log, [model], self.options) for layer, log in logged):
            return True
        if logged:
            self.notice(f"{model.source}: matches no logged key, so it is tuned beside them")
        return False

    def _at_tokens(self, layer: Row, own: Iterable[int] = ()) -> Iterator[Row]:
        """A layer at the token counts of `--tokens` or the usual ones, and at its `own`."""
        given = self.options.tokens
        tokens = given if isinstance(given, tuple) else self.server.usual_tokens
        for token in sorted({*tokens, *own}) if own else tokens:
            shape = layer.shape.with_token(token)
            yield layer._replace(shape=shape, fills_bucket=not isinstance(given, tuple))

    def _listed(self, rows: Sequence[Row]) -> Iterator[Row]:
        """A list's rows. `--tokens` replaces each layer's token counts, and `all` adds to them."""
        rows = [self._requantised(self._completed(row)) for row in rows]
        if self.options.tokens is None:
            yield from self._with_routers(rows)
            return
        layers: dict[Shape, tuple[Row, set[int]]] = {}
        for row in rows:
            _, own = layers.setdefault(row.shape.layer(), (row, set()))
            if self.options.tokens == "all":
                own.add(row.shape.token)
        for first, own in layers.values():
            yield from self._with_routers(sorted(self._at_tokens(first, own), key=_token))

    def _completed(self, row: Row) -> Row:
        """A listed row with what the options add to it."""
        if not isinstance(row.shape, MoeShape):
            return row
        with blaming(row.source):
            shape = self.options.clamped(row.shape)
        unknown = unknowns.left_open(shape, row.unknown, self.options, row.source, self.notice)
        return row._replace(shape=shape, unknown=unknown)

    def _requantised(self, row: Row) -> Row:
        quant, shape = self.options.quant, row.shape
        if quant is None or not isinstance(shape, MoeShape) or quant == shape.quant:
            return row
        return row._replace(shape=shape.with_quant(quant), checkpoint=Checkpoint())

    def _modelled(self, model: Model, experts: Experts) -> Iterator[Row]:
        with blaming(model.source):
            layers = model.layers(experts, self.options, self.notice, self.server)
            layers = list(map(self.options.clamped, layers))
        for layer in layers:
            row = Row(layer, model.source, checkpoint=model.checkpoint(self.options.quant))
            yield from self._with_routers(list(self._at_tokens(row)), experts)

    def _with_routers(self, rows: Sequence[Row], experts: Experts | None = None) -> Iterator[Row]:
        """The rows, and if asked their routers, which score the routed experts of all ranks."""
        yield from rows
        for row in rows if self.options.with_router else ():
            if not isinstance(shape := row.shape, MoeShape):
                continue
            width = experts.hidden_size if experts else shape.model_dim - shape.hidden_pad
            shared = shape.shared_experts
            count = experts.routed.expert if experts else shape.global_experts - shared
            try:
                router = RouterShape(shape.token, width, count, shape.routes - shared)
            except InputError as error:
                reason = f"a router's {error.field} {error.reason}"
                raise InputError(reason, "with_router", source=row.source) from None
            yield row._replace(shape=router)

    def _logged(self, log: ServerLog) -> Iterator[Row | InputError]:
        """A log's rows. A model or `--tokens` adds token counts beyond those that were logged."""
        reading = LogReading(log, self._models, self.options, self.server, self.notice)
        for layer in reading.layers():
            if isinstance(layer, InputError):
                yield layer
                continue
            rows = list(layer.keys)
            if layer.experts or self.options.tokens is not None:
                rows = sorted([*rows, *self._at_tokens(layer.origin)], key=_token)
            elif len(rows) < len(Dialect.default_tokens):
                self.notice(
                    f"{log.source}: a log shows only the token buckets hit so far; "
                    "--tokens all, or a list, widens each layer"
                )
            yield from self._with_routers(list(map(self._requantised, rows)), layer.experts)


def _token(row: Row) -> int:
    return row.shape.token
