"""Sources that have been read, and the shapes that they stand for under some options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moetune.kernels.backends.logs import Log, MissingFile
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape, Shape
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.matching import mismatch, options_for
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.shape_lists import distinct, require_whole_blocks

Part = list[Shape] | Model | Log


@dataclass(frozen=True)
class Sources:
    parts: tuple[Part, ...]

    def shapes(
        self, options: ShapeOptions, dialect: Dialect | None, notice: Notice
    ) -> list[Shape]:
        """Each shape once, not yet an engine's key. `dialect` gives the usual token counts."""
        usual = (dialect or Dialect).default_tokens
        tokens = options.tokens if isinstance(options.tokens, tuple) else usual
        return distinct(_Expansion(self.parts, options, tokens, notice).shapes())


@dataclass(frozen=True)
class _Expansion:
    parts: tuple[Part, ...]
    options: ShapeOptions
    tokens: tuple[int, ...]
    notice: Notice

    def shapes(self) -> Iterator[Shape]:
        models = [part for part in self.parts if isinstance(part, Model)]
        logs = [part for part in self.parts if isinstance(part, Log)]
        if not models:
            self._refuse_model_options(logs)
        for part in self.parts:
            if isinstance(part, Log):
                yield from self._logged(part, models)
            elif not isinstance(part, Model):
                yield from self._listed(part, widen=self.options.tokens == "all")
            # Beside a log of missing files, a model only fills in what their names lack.
            elif not any(log.missing_files for log in logs):
                for experts in part.experts:
                    yield from self._modelled(part, experts, self.options)

    def _refuse_model_options(self, logs: Sequence[Log]) -> None:
        """Listed sizes are one rank's already; ignoring these options would tune the wrong key."""
        options = self.options
        given = {"tp": (options.tp or 1) > 1, "ep": (options.ep or 1) > 1}
        if logs:
            if given["tp"] and any(log.misses for log in logs):
                self.notice("logged sizes are one rank's already, so --tp changes nothing")
            return
        for name, is_given in {**given, "fuse_shared": options.fuse_shared}.items():
            if is_given:
                raise InputError("applies to models; listed shapes are one rank's already", name)

    def _listed(self, shapes: Sequence[Shape], *, widen: bool) -> Iterator[Shape]:
        """`--tokens` replaces each layer's token counts, or widens them."""
        if quant := self.options.quant:
            shapes = [s.with_quant(quant) if isinstance(s, MoeShape) else s for s in shapes]
            for shape in shapes:
                require_whole_blocks(shape, "; use another --quant")
        if self.options.tokens is None:
            yield from shapes
            yield from self._routers(shapes)
            return
        layers: dict[Shape, set[int]] = {}
        for shape in shapes:
            layers.setdefault(shape.layer(), set()).update([shape.token] * widen)
        for layer, own in layers.items():
            spread = [layer.with_token(token) for token in sorted(own.union(self.tokens))]
            yield from spread
            yield from self._routers(spread)

    def _modelled(self, model: Model, experts: Experts, options: ShapeOptions) -> Iterator[Shape]:
        try:
            layer = model.layer(experts, options, self.notice)
            shapes = [layer.with_token(token) for token in self.tokens]
            yield from shapes
            yield from self._routers(shapes, experts.hidden_size)
        except InputError as error:
            raise error.at(source=model.source) from None

    def _routers(self, shapes: Sequence[Shape], hidden_size: int | None = None) -> Iterator[Shape]:
        """A router scores every rank's routed experts, and never picks a shared one."""
        for shape in shapes if self.options.with_router else ():
            if not isinstance(shape, MoeShape):
                continue
            try:
                yield RouterShape(
                    shape.token,
                    hidden_size or shape.model_dim - shape.hidden_pad,
                    shape.global_experts - shape.shared_experts,
                    shape.topk - shape.shared_experts,
                )
            except InputError as error:
                raise InputError(
                    f"a router's {error.field} {error.reason}", "with_router"
                ) from None

    def _logged(self, log: Log, models: Sequence[Model]) -> Iterator[Shape]:
        if log.first_damage:
            lines = f"{log.damaged} MoE line{'s' * (log.damaged > 1)}"
            self.notice(f"{log.source}: skipped {lines}; the first is {log.first_damage}")
        if log.misses:
            if not self.options.ep and any(shape.ep > 1 for _, shape in log.misses):
                self.notice(
                    f"{log.source}: a key has fewer experts than its top-k, so the server splits "
                    "them over ranks; give --ep, or the fewest ranks that fit are assumed"
                )
            if self.options.tokens is None:
                self.notice(
                    f"{log.source}: a log shows only the token buckets hit so far; "
                    "--tokens all, or a list, widens each layer"
                )
            yield from self._listed([self._in_use(shape) for _, shape in log.misses], widen=True)
        if log.missing_files:
            yield from self._missing_files(log, models)

    def _in_use(self, key: MoeShape) -> MoeShape:
        """A logged key does not show that other ranks share its tokens, or a shared expert."""
        shared = int(self.options.fuse_shared)
        return replace(key, ep=self.options.ep or key.ep, shared_experts=shared)

    def _missing_files(self, log: Log, models: Sequence[Model]) -> Iterator[Shape]:
        unmatched = []
        for file in log.missing_files:
            fits = list(self._fits(file, models))
            unmatched += [file] * (not fits)
            for fit in fits:
                yield from self._modelled(*fit)
        if not unmatched:
            return
        reason = mismatch(unmatched[0], models, self.options)
        if len(unmatched) == len(log.missing_files) and not log.misses:
            raise InputError(reason, source=log.source)
        lines = f"{len(unmatched)} of {unmatched[0].engine}'s lines"
        self.notice(f"{log.source}: left out {lines}: {reason}")

    def _fits(
        self, file: MissingFile, models: Sequence[Model]
    ) -> Iterator[tuple[Model, Experts, ShapeOptions]]:
        for model in models:
            for experts in model.experts:
                if options := options_for(file, model, experts, self.options, self.notice):
                    yield model, experts, options
