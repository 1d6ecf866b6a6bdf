"""Shape lists that have a name."""

from moetune.kernels.shapes import MoeShape, RouterShape, Shape, require_choice
from moetune.tuner.sources.rows import Row


def _r1(token: int, inter_dim: int, expert: int) -> MoeShape:
    return MoeShape(token, 7168, inter_dim, expert, 9, shared_experts=1).with_quant("mxfp4")


PRESETS: dict[str, tuple[Shape, ...]] = {
    # Small enough for the cpu backend to tune while one watches.
    "demo": (
        *(MoeShape(token, 256, 128, 8, 2) for token in (1, 16, 128)),
        *(MoeShape(token, 128, 64, 17, 5, shared_experts=1) for token in (16, 128)),
        RouterShape(128, 256, 8),
    ),
    # DeepSeek-R1 as on GPU MODE's amd-moe-mxfp4 leaderboard.
    "r1-mxfp4": (
        *(_r1(token, 256, 257) for token in (16, 128, 512)),
        *(_r1(token, 512, 33) for token in (16, 128, 512)),
        _r1(512, 2048, 33),
    ),
}


def preset_rows(name: object) -> list[Row]:
    name = require_choice("preset", name, PRESETS)
    return [Row(shape, name, checkpoint=None) for shape in PRESETS[name]]
