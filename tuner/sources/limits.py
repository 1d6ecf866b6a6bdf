"""How many shapes and layers moetune takes. Each limit lies well above real use."""

MAX_SHAPES = 10_000
MAX_LAYERS = 1024
