"""Turns a log's missed lookups into layers. A model supplies what a line leaves out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moetune.kernels.backends.logs import Log
from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8_FNUZ, MoeShape, counted
from moetune.tuner.sources.models import matching
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.rows import Row, Server, as_loaded


class LoggedLayer(NamedTuple):
    """A layer's logged `keys`, and the `origin` that gives its keys at other token counts."""

    origin: Row
    keys: Sequence[Row] = ()
    experts: Experts | None = None  # Set if a model matches the layer.


@dataclass(frozen=True)
class LogReading:
    log: Log
    models: Sequence[Model]
    options: ShapeOptions
    server: Server
    notice: Notice

    def layers(self) -> Iterator[LoggedLayer | InputError]:
        """The log's layers, and an error for each line whose format no backend tunes."""
        log = self.log
        if log.first_damage:
            self._say(
                f"skipped {counted(log.damaged, 'MoE line')}; the first is {log.first_damage}"
            )
        layers: dict[MoeShape, dict[MoeShape, int | None]] = {}
        for (_, key), line in log.misses.items():
            layers.setdefault(key.layer(), {}).setdefault(key, line)
        yield from (self._keyed_layer(layer, lines) for layer, lines in layers.items())
        yield from self._missing_files()

    def _keyed_layer(self, layer: MoeShape, lines: Mapping[MoeShape, int | None]) -> LoggedLayer:
        source, first_line = self.log.source, next(iter(lines.values()))
        fit = matching.for_key(layer, self.models, self.options, self.log.engine)
        calls = [matching.as_called(layer, fit)] if fit else self._possible_calls(layer)
        origins = [Row(shape, source, first_line) for call in calls for shape in as_loaded(call)]
        if fit:
            self._say(str(fit))
            modelled = fit.layer.with_fp8_of("gfx942" if layer.q_dtype_w == FP8_FNUZ else "")
            origins.insert(0, Row(modelled, source, first_line, fit.checkpoint))
        # Where the engine's rules explain none of these, the key stays as it is at every count.
        origins.append(Row(calls[0], source, first_line, checkpoint=None))
        for origin in origins:
            found = {self.server.call_behind(key, origin): line for key, line in lines.items()}
            keys = [Row(key, source, line, checkpoint=None) for key, line in found.items() if key]
            if None not in found:
                break
        return LoggedLayer(origin, keys, fit.experts if fit else None)

    def _possible_calls(self, key: MoeShape) -> list[MoeShape]:
        """The calls that may lie behind a key, which omits `ep`, shared experts and routes."""
        if key.expert < key.topk and not self.options.ep:
            self._say(
                "a key has fewer experts than its top-k, so the server splits them over ranks; "
                "give --ep, or the fewest ranks that fit are assumed"
            )
        shared = int(bool(self.options.fuse_shared))
        call = replace(key, ep=self.options.ep or key.ep, shared_experts=shared)
        possible = range(shared + 1, call.global_experts + 1)
        extras = [extra for extra in (1, -1) if call.ep > 1 and call.topk + extra in possible]
        return [call, *(replace(call, extra_routes=extra) for extra in extras)]

    def _missing_files(self) -> Iterator[LoggedLayer | InputError]:
        log, unmatched = self.log, []
        for file, line in log.missing_files.items():
            engine = ENGINES.get(file.engine.lower())
            if engine and (unread := engine.refusals.get(file.backend)):
                self.notice(f"warning: {log.source} is {engine.title}'s, and {unread}")
            if not file.quants:
                reason = f"{file} is for {file.quant_words}, which no backend tunes"
                yield InputError(reason, line=line, source=log.source)
                continue
            fits = matching.for_file(file, self.models, self.options, self.notice)
            if not fits:
                unmatched.append(file)
            for fit in fits:
                self._say(str(fit))
                origin = Row(fit.layer, log.source, line, fit.checkpoint)
                yield LoggedLayer(origin, experts=fit.experts)
        if not unmatched:
            return
        reason = matching.mismatch(unmatched[0], self.models, self.options)
        if len(unmatched) == len(log.missing_files) and not log.misses:
            raise InputError(reason, source=log.source)
        self._say(f"left out {len(unmatched)} of {unmatched[0].engine}'s lines: {reason}")

    def _say(self, text: str) -> None:
        self.notice(f"{self.log.source}: {text}")
