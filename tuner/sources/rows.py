"""A shape that a source asks for, and what the serving engine makes of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from moetune.kernels.backends.aiter.keys import with_gate_mode
from moetune.kernels.backends.logs import Log
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.engines import ENGINES, Checkpoint, Engine, Layer
from moetune.kernels.engines.common.keys import (
    USE_ANOTHER_SPLIT,
    Rule,
    gate_of,
    require_whole_blocks,
)
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.sources.options import Notice, silent

_NAME_THE_ENGINE = f"servers differ on such a layer, so give --engine {' or '.join(ENGINES)}"


@contextmanager
def blaming(source: str | None) -> Iterator[None]:
    """Names `source` in any InputError that names none."""
    try:
        yield
    except InputError as error:
        raise error.at(source=source) from None


class Row(NamedTuple):
    """One shape, and where it was read.

    With no `checkpoint` it is a key that a server has used, so no engine's rules apply to it.
    With `fills_bucket`, its token count stands for every count that rounds up to it.
    One that `is_listed` comes from a list of shapes, so it may be a key already.
    `unknown` names the facts about its call that its source does not give.
    """

    shape: Shape
    source: str
    line: int | None = None
    checkpoint: Checkpoint | None = Checkpoint()
    fills_bucket: bool = False
    is_listed: bool = False
    unknown: tuple[str, ...] = ()


@dataclass(frozen=True)
class Server:
    """An engine, if one is known, running one backend's kernels on one architecture.

    `guess` says why this engine was taken among several, where the user named none.
    """

    engine: Engine | None
    backend: str | None
    arch: str | None
    dialect: Dialect | None = None
    guess: str | None = None

    @classmethod
    def choose(
        cls,
        given: str | None,
        dialect: Dialect | None,
        arch: str | None,
        logs: Sequence[Log] = (),
        *,
        may_guess: bool = False,
    ) -> "Server":
        """The engine that was given, or else the one that the backend implies.

        For a backend that several engines call, `may_guess` takes a log's or the installed one.
        """
        engine = ENGINES.get(given or "")
        if dialect is None:
            files = [file for log in logs for file in log.missing_files]
            if files and not given:
                return cls(ENGINES.get(files[0].engine.lower()), files[0].backend, arch)
            logged = next((log.backend for log in logs if log.backend), None)
            return cls(engine, (logged or engine.usual_backend(arch)) if engine else None, arch)
        if engine and dialect.name in engine.refusals:
            raise InputError(engine.refusals[dialect.name], "engine")
        callers, guess = [ENGINES[name] for name in dialect.engines], None
        if not callers and any(log.backend == dialect.name for log in logs):
            # Its own lines show that some engine has been told to call it.
            callers = [each for each in ENGINES.values() if each.rule(dialect.name)]
        if not given and len(callers) == 1:
            engine = callers[0]
        elif not given and may_guess:
            engine, guess = _guessed(callers, logs)
        return cls(engine, dialect.name, arch, dialect, guess)

    @property
    def rule(self) -> Rule | None:
        return self.engine.rule(self.backend) if self.engine and self.backend else None

    @property
    def likely_arch(self) -> str | None:
        """The architecture, or AITER's newest where only that backend tells the vendor."""
        is_amd = (self.arch or "").startswith("gfx")
        return "gfx950" if self.backend == "aiter" and not is_amd else self.arch

    @property
    def usual_tokens(self) -> tuple[int, ...]:
        own = self.engine.usual_tokens(self.backend) if self.engine and self.backend else None
        return own or (self.dialect or Dialect).default_tokens

    def shapes(self, row: Row, note: Notice) -> list[Shape]:
        """What the engine asks its backend for. Raises InputError if it loads no such layer."""
        shape, checkpoint, rule = row.shape, row.checkpoint, self.rule
        if not isinstance(shape, MoeShape) or checkpoint is None:
            return [shape]
        if rule is None:
            is_rigid = shape.format.scaling == "tile"  # A backend may pad other formats.
            advice = USE_ANOTHER_SPLIT if self.engine else _NAME_THE_ENGINE
            return [require_whole_blocks(shape, advice) if is_rigid else shape]
        if row.is_listed and (self.guess or self._is_asked_for(row, shape)):
            return [shape]
        # The activation type may change within a bucket, which then has two keys.
        lowest = shape.token // 2 + 1
        is_split = row.fills_bucket and self.dialect and self.dialect.bucket(lowest) == shape.token
        calls = [shape.with_token(lowest), shape] if is_split else [shape]
        keys = (rule(Layer(call, checkpoint, self.arch, note)) for call in calls)
        return list(dict.fromkeys(key.with_token(shape.token) for key in keys))

    def gate(self, row: Row, shape: Shape) -> Shape | None:
        """The key of the gate before one of a row's `shapes`, if the plug-in could run it."""
        if not (self.engine and self.dialect and self.dialect.has_gates and row.checkpoint):
            return None
        if not isinstance(shape, MoeShape) or not self.engine.yields_gate(row.checkpoint):
            return None
        return gate_of(shape.with_token(self.dialect.bucket(shape.token)))

    def call_behind(self, key: MoeShape, origin: Row) -> MoeShape | None:
        """`key` with the workload that the engine gives `origin`, if that leads to this key."""
        row = origin._replace(shape=origin.shape.with_token(key.token), fills_bucket=True)
        try:
            shapes = self.shapes(row, silent)
        except InputError:
            return None
        wanted = key.with_fp8_of("").key()  # in one FP8 flavour
        calls = (shape for shape in shapes if isinstance(shape, MoeShape))
        found = next((call for call in calls if call.with_fp8_of("").key() == wanted), None)
        return replace(found, **key.key()) if found else None

    def _is_asked_for(self, row: Row, key: MoeShape) -> bool:
        """Whether an MXFP4 row is already a key that the engine gives some checkpoint."""
        origins = as_loaded(key)
        return len(origins) > 1 and any(
            self.call_behind(key, Row(origin, row.source)) == key for origin in origins
        )


def as_loaded(key: MoeShape) -> list[MoeShape]:
    """The layers that a checkpoint may hold for a key. A server may pick MXFP4's activations."""
    if not key.format.mxfp4:
        return [key]
    if key.q_dtype_a == key.dtype:  # A log omits the gates' layout, which 16 bits may imply.
        key = with_gate_mode(key)
    return [key.with_quant(quant) for quant in ("mxfp4_w", "mxfp4", "mxfp4_a8")]


def _guessed(callers: Sequence[Engine], logs: Sequence[Log]) -> tuple[Engine | None, str | None]:
    logged = [engine for engine in callers if any(log.engine == engine.name for log in logs)]
    likely = logged or [engine for engine in callers if engine.is_installed()]
    if len(likely) != 1:
        return None, None
    return likely[0], "it wrote the log" if logged else "it is installed here"
