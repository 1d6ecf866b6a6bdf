"""From the shapes of a source to the keys that one engine looks up."""

import re
from collections.abc import Iterable

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.tuner.sources.options import Notice

_MAX_LISTED = 8
_ARCHITECTURE = re.compile(r"gfx\w+|sm_\w+|cpu")
_FP8_FLAVOURS = "gfx942 (MI300) has fp8 keys of its own, unlike gfx950 (MI350) and sm_90"


def engine_shapes(
    shapes: Iterable[Shape], dialect: Dialect, arch: str | None, notice: Notice
) -> list[Shape]:
    """Each key once. Says what differs from the source, and refuses what the backend lacks."""
    arch = arch and arch.lower()
    keys: dict[Shape, None] = {}
    changes: dict[str, dict[str, None]] = {}
    for shape in shapes:
        key = dialect.engine_shape(shape, arch)
        if reason := dialect.refusal(key):
            raise InputError(f"{shape}: {reason}")
        keys[key] = None
        for name, given in shape.key().items():
            if given != getattr(key, name):
                changes.setdefault(name, {})[f"{given} to {getattr(key, name)}"] = None
    if not _ARCHITECTURE.fullmatch(arch or "") and any(_varies(key, dialect) for key in keys):
        if arch:
            raise InputError(f"give an architecture, not {arch!r:.40}: {_FP8_FLAVOURS}", "device")
        notice(f"{_FP8_FLAVOURS}; --device picks the architecture")
    for name, moves in changes.items():
        listed = ", ".join(list(moves)[:_MAX_LISTED]) + ", ..." * (len(moves) > _MAX_LISTED)
        if name == "token":
            notice(f"moved token counts to the buckets that {dialect.name} looks up: {listed}")
        else:
            notice(f"changed {name} to what {dialect.name} looks up: {listed}")
    return list(keys)


def _varies(key: Shape, dialect: Dialect) -> bool:
    return dialect.engine_shape(key, "gfx942") != dialect.engine_shape(key, "gfx950")
