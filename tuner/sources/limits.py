"""How many shapes and layers moetune takes. Each limit lies well above real use."""

from moetune.kernels.errors import InputError

MAX_SHAPES = 10_000
MAX_LAYERS = 1024


def too_many_shapes() -> InputError:
    return InputError(f"more than {MAX_SHAPES:,} shapes, the limit for a sweep")
