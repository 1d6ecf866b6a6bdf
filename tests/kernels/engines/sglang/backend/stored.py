"""Stored SGLang winners, for tests that need no SGLang."""

from moetune.db import Target
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.results import Decision, Device
from moetune.kernels.shapes import MoeShape

H100 = Target("sglang", Device("sm_90", 132, "NVIDIA H100 80GB HBM3", "triton=3.8.0 sglang=1.0.1"))
QWEN = MoeShape(1, 2048, 768, 128, 8).with_quant("fp8_block")
NAME = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128].json"


def entry(block_m, group=1, **settings):
    tile = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128}
    return {**tile, "GROUP_SIZE_M": group, "num_warps": 4, "num_stages": 3, **settings}


def pair(block_m, group=1, down_tma=False):
    down = entry(block_m, BLOCK_SIZE_N=128, USE_TMA=down_tma)
    return pairs.pair_of(entry(block_m, group), down, QWEN)


UNTUNED = Untuned(NAME, [1], [pair(64, 32)], [])


def store(database, shape, winner, notes=None, shipped=None, target=H100):
    with database.sweeps.add({shape: target}, {}) as claim:
        database.sweeps.keep_layer_notes(target, shape, notes or UNTUNED.to_json())
        if shipped:
            database.sweeps.keep_shipped_table(claim.sweep_id, shipped)
        decision = Decision(shape, pairs.candidate_of(winner), 90.0, 100.0, is_default=False)
        database.winners.add(claim.sweep_id, target, decision)
    return claim.sweep_id
