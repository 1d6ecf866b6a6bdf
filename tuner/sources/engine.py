"""From the shapes of a source to the keys that one engine looks up."""

from collections.abc import Iterable

from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import RouterShape, Shape
from moetune.tuner.sources.options import Notice

_MAX_LISTED = 8


def engine_shapes(
    shapes: Iterable[Shape], dialect: Dialect, arch: str | None, notice: Notice
) -> list[Shape]:
    """Each key once. Says what differs from the source, and refuses what the backend lacks.

    An engine that has no router leaves those to moetune's own kernel.
    """
    keys: dict[Shape, None] = {}
    changes: dict[tuple[str, str], dict[str, None]] = {}
    for shape in shapes:
        is_left = isinstance(shape, RouterShape) and shape.kind not in dialect.kinds
        engine = backends.dialect("triton") if is_left else dialect
        key = engine.engine_shape(shape, arch)
        if reason := engine.refusal(key):
            raise InputError(f"{shape}: {reason}")
        keys[key] = None
        for name, given in shape.key().items():
            if given != getattr(key, name):
                move = f"{given} to {getattr(key, name)}"
                changes.setdefault((engine.name, name), {})[move] = None
    for (backend, name), moves in changes.items():
        listed = ", ".join(list(moves)[:_MAX_LISTED]) + ", ..." * (len(moves) > _MAX_LISTED)
        if name == "token":
            notice(f"moved token counts to the buckets that {backend} looks up: {listed}")
        else:
            notice(f"changed {name} to what {backend} looks up: {listed}")
    return list(keys)
