"""Sources that have been read, and the shapes that they stand for under some options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape, Shape
from moetune.tuner.sources.logs import Log, MissingFile
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.shape_lists import distinct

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
            # Beside a vLLM log, a model only fills in what the log's lines lack.
            elif not any(log.missing_files for log in logs):
                for index in range(len(part.experts)):
                    yield from self._modelled(part, index, self.options)

    def _refuse_model_options(self, logs: Sequence[Log]) -> None:
        """Listed sizes are one rank's already; ignoring these options would tune the wrong key."""
        if logs:
            return
        options = self.options
        given = {"tp": (options.tp or 1) > 1, "ep": (options.ep or 1) > 1}
        for name, is_given in {**given, "fuse_shared": options.fuse_shared}.items():
            if is_given:
                raise InputError("applies to models; listed shapes are one rank's already", name)

    def _listed(self, shapes: Sequence[Shape], *, widen: bool) -> Iterator[Shape]:
        """`--tokens` replaces each layer's token counts, or widens them."""
        if quant := self.options.quant:
            shapes = [s.with_quant(quant) if isinstance(s, MoeShape) else s for s in shapes]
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

    def _modelled(self, model: Model, index: int, options: ShapeOptions) -> Iterator[Shape]:
        experts = model.experts[index]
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
        return replace(key, ep=self.options.ep or 1, shared_experts=int(self.options.fuse_shared))

    def _missing_files(self, log: Log, models: Sequence[Model]) -> Iterator[Shape]:
        unmatched = []
        for file in log.missing_files:
            shapes = list(self._fitting(file, models))
            unmatched += [file] * (not shapes)
            yield from shapes
        if not unmatched:
            return
        reason = self._mismatch(unmatched[0], models)
        if len(unmatched) == len(log.missing_files) and not log.misses:
            raise InputError(reason, source=log.source)
        self.notice(f"{log.source}: left out {len(unmatched)} of vLLM's lines: {reason}")

    def _fitting(self, file: MissingFile, models: Sequence[Model]) -> Iterator[Shape]:
        for model in models:
            for index, experts in enumerate(model.experts):
                if options := model.options_for(experts, file, self.options, self.notice):
                    yield from self._modelled(model, index, options)

    def _mismatch(self, file: MissingFile, models: Sequence[Model]) -> str:
        if not models:
            return (
                f"vLLM's line gives {file} but not the hidden size or top-k; "
                "name the model beside the log"
            )
        given = {"tp": self.options.tp, "ep": self.options.ep}
        where = " and ".join(f"{name} {value}" for name, value in given.items() if value)
        where = (
            where or "any tp or ep"
        ) + " with a fused shared expert" * self.options.fuse_shared
        sizes = "; ".join(
            f"{model.source} has {whole.expert} experts of width {whole.inter_dim}"
            for model in models
            for whole in (experts.routed for experts in model.experts[:4])
        )
        return f"vLLM's {file} does not match the model at {where}: {sizes}"
