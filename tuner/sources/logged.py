"""Turns a log's missed lookups into layers. A model supplies what a line leaves out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8_FNUZ, MoeShape, counted
from moetune.tuner.sources import unknowns
from moetune.tuner.sources.logs import ServerLog
from moetune.tuner.sources.models import matching
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.rows import Row, Server, as_loaded

# DeepSeek-V4's and GLM-5.3's. AITER keeps one 16-bit row for a key, whatever the limit.
USUAL_LIMIT = 10.0


class LoggedLayer(NamedTuple):
    """A layer's logged `keys`, and the `origin` that gives its keys at other token counts."""

    origin: Row
    keys: Sequence[Row] = ()
    experts: Experts | None = None  # Set if a model matches the layer.


@dataclass(frozen=True)
class LogReading:
    log: ServerLog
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
        if self.options.ep and self.options.ep < log.ranks.least_ep:
            reason = (
                f"{self.options.ep} contradicts the log, which has EP{max(log.ranks.ep_ranks)}"
            )
            raise InputError(reason, "ep", source=log.source)
        for layer, lines in layers.items():
            fits = matching.for_key(layer, log, self.models, self.options)
            yield from (self._keyed_layer(layer, lines, fit) for fit in fits)
            if not fits:
                yield self._keyed_layer(layer, lines, None)
        yield from self._missing_files()

    def _keyed_layer(
        self, layer: MoeShape, lines: Mapping[MoeShape, int | None], fit: matching.Fit | None
    ) -> LoggedLayer:
        first = Row(layer, self.log.source, next(iter(lines.values())))
        if fit:
            self._say(str(fit))
        calls = [matching.as_called(layer, fit)] if fit else self._possible_calls(layer)
        calls = [self._clamped(call, layer) for call in calls]
        if not fit:
            first = first._replace(unknown=self._unknown(calls[0]))
        origins = [first._replace(shape=shape) for call in calls for shape in as_loaded(call)]
        if fit:
            modelled = fit.layer.with_fp8_of("gfx942" if layer.q_dtype_w == FP8_FNUZ else "")
            if modelled.act_type == layer.act_type:
                modelled = modelled.with_act(calls[0].act)
            origins.insert(0, first._replace(shape=modelled, checkpoint=fit.checkpoint))
        # Where the engine's rules explain none of these, the key stays as it is at every count.
        origins.append(first._replace(shape=calls[0], checkpoint=None))
        for origin in origins:
            found = {self.server.call_behind(key, origin): line for key, line in lines.items()}
            if None not in found:
                break
        logged = first._replace(checkpoint=None)
        keys = [logged._replace(shape=key, line=line) for key, line in found.items() if key]
        return LoggedLayer(origin, keys, fit.experts if fit else None)

    def _possible_calls(self, key: MoeShape) -> list[MoeShape]:
        """The calls that may lie behind a key, which omits `ep`, shared experts and routes."""
        shared = key.shared_experts or int(bool(self.options.fuse_shared))
        call = replace(key, ep=self.options.ep or self._logged_ep(key), shared_experts=shared)
        possible = range(shared + 1, call.global_experts + 1)
        extras = [extra for extra in (1, -1) if call.ep > 1 and call.topk + extra in possible]
        return [call, *(replace(call, extra_routes=extra) for extra in extras)]

    def _logged_ep(self, key: MoeShape) -> int:
        ranks = self.log.ranks
        if not self._has_bare_keys:
            return key.ep
        if key.ep > (ranks.likely_ep or 1):
            self._say(
                "a key has fewer experts than its top-k, so the server splits them over ranks; "
                "give --ep, or the fewest ranks that fit are assumed"
            )
        elif ranks.certain_ep and ranks.certain_ep > 1:
            self._say(f"the server splits its experts over {ranks.certain_ep} ranks")
        elif ranks.ep_ranks:
            self._say(
                f"has lines from expert-parallel ranks up to EP{max(ranks.ep_ranks)}, so ep "
                f"{ranks.likely_ep} is assumed; if the server has another, give --ep"
            )
        return max(key.ep, ranks.likely_ep or 1)

    def _unknown(self, call: MoeShape) -> tuple[str, ...]:
        """The facts that neither the log nor an option tells."""
        names = list(unknowns.UNKNOWNS) if self._has_bare_keys else []
        if names and self.log.ranks.likely_ep:
            names.remove("ep")
        return unknowns.left_open(call, names, self.options, self.log.source, self.notice)

    def _clamped(self, call: MoeShape, key: MoeShape) -> MoeShape:
        """The call with its clamp, which a line may show without giving the limit."""
        call = self.options.clamped(call)
        if call.act.limit or key not in self.log.clamped_layers:
            return call
        if self.options.swiglu_limit == 0:
            reason = "0 contradicts the log, in which AITER runs its kernels for a clamped layer"
            raise InputError(reason, "swiglu_limit", source=self.log.source)
        self.notice(
            f"warning: {self.log.source}: shows that the model clamps SiLU but not the limit, so "
            f"{USUAL_LIMIT:g} is assumed; give --swiglu-limit, or name the model beside the log"
        )
        return replace(call, swiglu_limit=USUAL_LIMIT)

    @property
    def _has_bare_keys(self) -> bool:
        """Whether the lines are AITER's. The plug-ins' give the whole workload."""
        return self.log.backend == "aiter"

    def _missing_files(self) -> Iterator[LoggedLayer | InputError]:
        log, unmatched = self.log, []
        for file, line in log.missing_files.items():
            engine = ENGINES.get(file.engine.lower())
            if engine and (unread := engine.refusals.get(self.server.backend or "")):
                self.notice(f"warning: {log.source} is {engine.title}'s, and {unread}")
            if not file.quants:
                reason = f"{file} is for {file.quant_words}, which no backend tunes"
                yield InputError(reason, line=line, source=log.source)
                continue
            fits = matching.for_file(file, log, self.models, self.options, self.notice)
            if not fits:
                unmatched.append(file)
            elif file.stand_in:
                self._say(f"for {file}, {file.engine} reads {file.stand_in}; a sweep races that")
            for fit in fits:
                self._say(str(fit))
                origin = Row(self.options.clamped(fit.layer), log.source, line, fit.checkpoint)
                yield LoggedLayer(origin, experts=fit.experts)
        if not unmatched:
            return
        reason = matching.mismatch(unmatched[0], self.models, self.options)
        if len(unmatched) == len(log.missing_files) and not log.misses:
            raise InputError(reason, source=log.source)
        self._say(f"left out {len(unmatched)} of {unmatched[0].engine}'s lines: {reason}")

    def _say(self, text: str) -> None:
        self.notice(f"{self.log.source}: {text}")
