"""How much input moetune takes. Each limit lies well above real use."""

MAX_SHAPES = 10_000
MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_TABLE_ROWS = 200_000
MAX_TABLE_CELLS = 4_000_000
MAX_LAYERS = 1024
MAX_JSON_DEPTH = 64
