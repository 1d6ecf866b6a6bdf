"""Turns sources into the keys that one backend tunes, and reports the rows that it cannot."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moetune.kernels import backends
from moetune.kernels.backends.logs import MissingFile
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.engines import ENGINES, NO_ENGINE
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape, Shape, counted
from moetune.tuner.sources.expansion import Expansion, Part
from moetune.tuner.sources.limits import MAX_SHAPES, too_many_shapes
from moetune.tuner.sources.logs import ServerLog
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions, once_each, silent
from moetune.tuner.sources.rows import Row, Server
from moetune.tuner.sources.shape_lists import distinct
from moetune.tuner.sources.unknowns import UNKNOWNS

OwnInputs = Callable[[], tuple[Sequence[Shape], Settings]]

_MAX_LISTED = 8
_MAX_NAMED_ROWS = 20
_ARCHITECTURE = re.compile(r"gfx\w+|sm_\w+|cpu")
_FP8_FLAVOURS = "gfx942 (MI300) has fp8 keys of its own, unlike gfx950 (MI350) and sm_90"


class Keys(NamedTuple):
    """What one backend makes of some sources.

    `routers` are those that it leaves to another backend. `left_out` has a sentence for each
    valid row that it lacks. `settings` are for its runner. `gates` are those before `shapes`
    that the engine's plug-in could run.
    """

    shapes: list[Shape]
    routers: list[Shape]
    left_out: tuple[str, ...]
    settings: Settings
    gates: list[Shape]


@dataclass(frozen=True)
class Sources:
    """Parsed sources, or `own_inputs` for a backend such as `replay` that reads its own files."""

    parts: tuple[Part, ...]
    own_inputs: OwnInputs | None = None

    @property
    def logged_backend(self) -> str | None:
        """The backend whose keys a log holds, which `auto` should try first."""
        return next(
            (p.backend for p in self.parts if isinstance(p, ServerLog) and p.backend), None
        )

    def shapes(
        self,
        options: ShapeOptions,
        dialect: Dialect | None,
        notice: Notice,
        arch: str | None = None,
    ) -> list[Shape]:
        """Each shape once, as the engine calls it, but not yet a backend's key."""
        notice = once_each(notice)
        server, rows = self._rows(options, dialect, arch, notice)
        outcomes = list(_engine_calls(rows, server, notice))
        calls = [each[1] for each in outcomes if not isinstance(each, InputError)]
        lacking = {each.args: each for each in outcomes if isinstance(each, InputError)}
        _leave_out(list(lacking.values()), any(isinstance(c, MoeShape) for c in calls), notice)
        return distinct(calls)

    def keys(
        self, options: ShapeOptions, dialect: Dialect, arch: str | None, notice: Notice
    ) -> Keys:
        """The backend's keys. Raises InputError for bad input, or if it can tune no row."""
        notice = once_each(notice)
        server, rows = self._rows(options, dialect, arch, notice)
        kept: list[tuple[Row, Shape]] = []
        routers: list[Shape] = []
        lacking: dict[tuple[object, ...], InputError] = {}
        for outcome in _engine_calls(rows, server, notice):
            if isinstance(outcome, InputError):
                lacking.setdefault(outcome.args, outcome)
                continue
            row, shape = outcome
            if isinstance(shape, RouterShape) and shape.kind not in dialect.kinds:
                routers.append(shape)
            elif not (reason := _refusal(shape, dialect, server.arch)):
                kept.append(outcome)
            elif (place := (row.source, row.line, shape.layer(), reason)) not in lacking:
                reason = f"{shape}: {reason}. {_who_takes(row, server)}"
                lacking[place] = InputError(reason, line=row.line, source=row.source)
        left_out = _leave_out(list(lacking.values()), any(kept), notice)
        shapes = engine_shapes((shape for _, shape in kept), dialect, arch, notice)
        if server.engine is None:
            _report_other_engines([row for row, _ in kept], shapes, server, notice)
        settings = dict(self.own_inputs()[1]) if self.own_inputs else {}
        settings.update((UNKNOWNS[name].setting, True) for row, _ in kept for name in row.unknown)
        if server.engine:
            settings["engine"] = server.engine.name
        gates = (gate for row, shape in kept if (gate := server.gate(row, shape)))
        return Keys(distinct(shapes), distinct(routers), left_out, settings, distinct(gates))

    def unknown(self, options: ShapeOptions) -> list[str]:
        """The facts that some of the sources leave open."""
        if self.own_inputs:
            return []
        rows = Expansion(self.parts, options, Server(None, None, None), silent).unmodelled_rows()
        named = {name for row in rows for name in row.unknown}
        return [name for name in UNKNOWNS if name in named]

    def layer_behind(self, key: MoeShape, dialect: Dialect, notice: Notice) -> Shape:
        """The layer of these models that asks for a row whose file leaves sizes out.

        Raises InputError if none does.
        """
        models = tuple(part for part in self.parts if isinstance(part, Model))
        if not models:
            raise InputError("must be a model's config.json, its folder or its id", "model")
        sharing = (q for q in dialect.quants if dialect.table_key(key.with_quant(q)) == key)
        quants, block = tuple(sharing), key.quant_block if key.format.scaling == "tile" else 0
        engine = ENGINES[dialect.engines[0]].title if dialect.engines else dialect.name
        file = MissingFile(
            engine, key.expert, key.inter_dim, quants, quants[0], block, dialect.name
        )
        log = ServerLog("the table", missing_files={file: None})
        return Sources((log, *models)).shapes(ShapeOptions(tokens=(1,)), dialect, notice)[0]

    def _rows(
        self, options: ShapeOptions, dialect: Dialect | None, arch: str | None, notice: Notice
    ) -> tuple[Server, Iterable[Row | InputError]]:
        logs = [part for part in self.parts if isinstance(part, ServerLog)]
        # A list's rows are often keys already, so only a named engine changes them.
        may_guess = not all(isinstance(part, list) for part in self.parts)
        arch = arch and arch.lower()
        server = Server.choose(options.engine, dialect, arch, logs, may_guess=may_guess)
        if self.own_inputs:
            return server, _recorded(self.own_inputs, options)
        title = server.engine.title if server.engine else None
        if server.guess:
            notice(f"these are {title}'s keys, since {server.guess}; --engine picks another")
        elif title and options.engine and dialect is None:
            notice(f"these are the shapes that {title} gives the {server.backend} backend")
        elif title and options.engine and server.rule is None:
            notice(f"warning: nothing is known of how {title} calls the {server.backend} backend")
        return server, Expansion(self.parts, options, server, notice).rows()


def engine_shapes(
    shapes: Iterable[Shape], dialect: Dialect, arch: str | None, notice: Notice
) -> list[Shape]:
    """Each of a backend's keys once. Says what it changes, and refuses what the backend lacks."""
    arch = arch and arch.lower()
    keys = {shape: dialect.engine_shape(shape, arch) for shape in shapes}
    for shape, key in keys.items():
        if reason := dialect.refusal(key):
            raise InputError(f"{shape}: {reason}")
    if not _ARCHITECTURE.fullmatch(arch or "") and any(_varies(k, dialect) for k in keys.values()):
        if arch:
            raise InputError(f"give an architecture, not {arch!r:.40}: {_FP8_FLAVOURS}", "device")
        notice(f"{_FP8_FLAVOURS}; --device picks the architecture")
    for name, listed in _changes(keys.items()).items():
        if name == "token":
            notice(f"moved token counts to the buckets that {dialect.name} looks up: {listed}")
        else:
            notice(f"changed {name} to what {dialect.name} looks up: {listed}")
    return list(dict.fromkeys(keys.values()))


def _engine_calls(
    rows: Iterable[Row | InputError], server: Server, notice: Notice
) -> Iterator[tuple[Row, Shape] | InputError]:
    """Each row with each shape that the engine makes of it, or why it makes none."""
    pairs: dict[tuple[Shape, Shape], None] = {}
    for row in rows:
        if isinstance(row, InputError):
            yield row
            continue
        try:
            shapes = server.shapes(row, notice)
        except InputError as error:
            yield error.at(source=row.source, line=row.line)
            continue
        for shape in shapes:
            pairs[row.shape, shape] = None
            yield row, shape
        if len(pairs) > 2 * MAX_SHAPES:
            raise too_many_shapes()
    if server.engine:
        for name, listed in _changes(pairs).items():
            notice(f"changed {name} to what {server.engine.title} asks for: {listed}")


def _leave_out(errors: Sequence[InputError], has_others: bool, notice: Notice) -> tuple[str, ...]:
    """A sentence for each row that cannot be tuned. With no other rows, the first is raised."""
    if errors and not has_others:
        raise errors[0]
    sentences = tuple(f"left out {error}" for error in errors)
    for sentence in sentences[:_MAX_NAMED_ROWS]:
        notice(f"warning: {sentence}")
    if unnamed := sentences[_MAX_NAMED_ROWS:]:
        notice(f"warning: left out {counted(len(unnamed), 'more row')}")
    return sentences


def _recorded(read: OwnInputs, options: ShapeOptions) -> list[Row]:
    """The rows of a backend's own inputs. `--tokens` picks among them; other options fail."""
    for name, value in vars(options).items():
        if value and name != "tokens" and (name, value) != ("engine", NO_ENGINE):
            raise InputError("cannot change the shapes of a recorded landscape", name)
    shapes, _ = read()
    tokens = {shape.token for shape in shapes}
    chosen = set(options.tokens) if isinstance(options.tokens, tuple) else tokens
    if missing := sorted(chosen - tokens):
        raise InputError(f"{missing} are not among the recorded {sorted(tokens)}", "tokens")
    return [Row(shape, "", checkpoint=None) for shape in shapes if shape.token in chosen]


def _refusal(shape: Shape, dialect: Dialect, arch: str | None) -> str | None:
    key = dialect.engine_shape(shape, arch)
    is_known = arch is not None and _ARCHITECTURE.fullmatch(arch)
    return dialect.refusal(key) or (dialect.arch_refusal(key, str(arch)) if is_known else None)


def _keys_under(row: Row, server: Server, dialect: Dialect) -> list[Shape]:
    """A row's keys, or none if the engine or the backend refuses it."""
    try:
        shapes = server.shapes(row, silent)
    except InputError:
        return []
    keys = [dialect.engine_shape(shape, server.arch) for shape in shapes]
    return [] if any(map(dialect.refusal, keys)) else keys


def _who_takes(row: Row, server: Server) -> str:
    """Of the backends that the user's engine can call, those that can tune a row."""
    takers = []
    for other in backends.dialects():
        theirs = Server.choose(None, other, None)
        theirs = replace(theirs, engine=server.engine or theirs.engine)
        is_called = server.engine is None or theirs.rule is not None
        is_choice = other.needs_gpu and other.name != server.backend and is_called
        if is_choice and _keys_under(row, theirs, other):
            takers.append(other.name)
    return f"--backend {' or '.join(takers)} takes it" if takers else "No other backend takes it"


def _report_other_engines(
    rows: Sequence[Row], keys: Iterable[Shape], server: Server, notice: Notice
) -> None:
    """Where no engine is known, says which one would ask for keys that are not among `keys`."""
    dialect = server.dialect
    assert dialect is not None
    tuned = {tuple(key.key().values()) for key in keys}
    for engine in (each for each in ENGINES.values() if each.rule(dialect.name)):
        others = (
            (dialect.engine_shape(row.shape, server.arch), key)
            for row in rows
            for key in _keys_under(row, replace(server, engine=engine), dialect)
            if tuple(key.key().values()) not in tuned
        )
        if changes := "; ".join(f"{name} {moves}" for name, moves in _changes(others).items()):
            notice(
                f"warning: {engine.title} would ask for other keys ({changes}); "
                f"if it is your server, give --engine {engine.name}"
            )


def _changes(pairs: Iterable[tuple[Shape, Shape]]) -> dict[str, str]:
    """For each key column that differs within some pairs, a short list of how."""
    changes: dict[str, dict[str, None]] = {}
    for shape, key in pairs:
        for name, given in shape.key().items():
            if given != getattr(key, name):
                changes.setdefault(name, {})[f"{given} to {getattr(key, name)}"] = None
    return {
        name: ", ".join(list(moves)[:_MAX_LISTED]) + (", ..." if len(moves) > _MAX_LISTED else "")
        for name, moves in changes.items()
    }


def _varies(key: Shape, dialect: Dialect) -> bool:
    return dialect.engine_shape(key, "gfx942") != dialect.engine_shape(key, "gfx950")
