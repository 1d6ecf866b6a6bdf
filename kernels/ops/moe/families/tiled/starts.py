"""The pairs of tiled kernels that a search begins with."""

from dataclasses import replace

from moetune.kernels.ops.moe.family import Start, StartTable, starts_in
from moetune.kernels.ops.moe.workload import Workload

# The pairs that did well on an H100, by the bits of a weight.
_MEASURED: dict[int, StartTable] = {
    16: {
        48: (
            ("swap_t{}x32x128_w4_s4", "swap_t{}x128x128_w4_s3_tma"),
            ("swap_t{}x32x256_w4_s4", "swap_t{}x64x128_w4_s4_tma"),
        ),
        80: (("tile_t{}x64x64_w4_s4_tma", "tile_t{}x128x64_w4_s4_g8_tma"),),
        128: (("tile_t{}x128x64_w8_s4_g8_tail", "tile_t{}x256x64_w8_s4_g8_tma_tail"),),
        160: (("tile_t{}x64x64_w4_s5_g8", "tile_t{}x128x64_w8_s5_g1024"),),
    },
    8: {
        48: (
            ("swap_t{}x64x256_w4_s3_tma", "swap_t{}x128x256_w4_s3_r4"),
            ("swap_t{}x32x256_w4_s5", "swap_t{}x64x256_w4_s3_r4"),
        ),
        80: (("tile_t{}x64x128_w4_s3_tma_tail", "tile_t{}x64x256_w4_s3_g8_r16_tma_tail"),),
        160: (),
    },
    4: {
        16: (
            ("swap_t{}x32x256_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
            ("swap_t{}x64x128_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
            ("swap_t{}x32x128_w4_s5", "swap_t{}x64x128_w4_s4"),
        ),
        80: (("swap_t{}x64x128_w4_s4", "swap_t{}x64x256_w4_s3_r16"),),
        160: (("swap_t{}x64x128_w8_s4_g8_tail", "swap_t{}x128x128_w8_s3_g8_tail"),),
    },
}
# Not measured: small tiles that fit every chip.
_PORTABLE: StartTable = {
    160: (
        ("tile_t{}x64x64_w4_s2", "tile_t{}x128x64_w4_s2"),
        ("swap_t{}x32x128_w4_s2", "swap_t{}x64x128_w4_s2"),
    ),
}
# Not measured either: the tiles that AITER's own MXFP4 kernels use most.
_SCALED: StartTable = {160: (("scaled_t{}x64x256_w4_s2", "scaled_t{}x128x256_w4_s2"),)}


def tiled_starts(workload: Workload, block_m: int) -> list[Start]:
    table = _MEASURED[workload.layer.format.bits] if workload.is_measured else _PORTABLE
    starts = []
    for gate_up, down, _ in starts_in(table, block_m):
        # Keeping tokens on chip for many tiles pays only where K is short.
        if down.repeat > 4 and workload.layer.inter_dim > down.block_k:
            down = replace(down, block_n=128, block_k=128, repeat=1, tma=False)
        starts.append(Start(gate_up, down))
    return starts


def scaled_starts(workload: Workload, block_m: int) -> list[Start]:
    return starts_in(_SCALED, block_m)
