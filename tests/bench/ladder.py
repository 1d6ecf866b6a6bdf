"""Tunes our MoE kernels on the ladder's 22 cases, and times them beside vLLM's.

    python -m tests.bench.ladder tune QUANT [SWEEP OPTIONS]
    python -m tests.bench.ladder compare OUT.csv [--table CSV] [--vllm-folder DIR]

`tune` is `moetune sweep` on one quantisation's cases. `compare` needs a Hopper GPU and vLLM.
It runs `runtime.fused_moe` from the shipped table, unless it is given another.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

from moetune.kernels.shapes import MoeShape

TOKENS = (1, 16, 128, 512, 4096)
R1 = partial(MoeShape, 1, 7168, topk=9, shared_experts=1)
LADDER = [
    ("Qwen3-30B-A3B", MoeShape(1, 2048, 768, 128, 8), TOKENS),
    ("Mixtral-8x7B TP2", MoeShape(1, 4096, 7168, 8, 2), TOKENS),
    ("DeepSeek-V3 TP8", MoeShape(1, 7168, 256, 256, 8).with_quant("fp8_block"), TOKENS),
    ("DeepSeek-R1 257x256", R1(256, 257).with_quant("mxfp4_w"), (16, 128, 512)),
    ("DeepSeek-R1 33x512", R1(512, 33).with_quant("mxfp4_w"), (16, 128, 512)),
    ("DeepSeek-R1 33x2048", R1(2048, 33).with_quant("mxfp4_w"), (512,)),
]
A4W4 = "mxfp4"
ROUTINGS = 8
TIMES = ("peer_us", "us", "tuned_vllm_us", "a4w4_us", "floor_us")
COLUMNS = ("model", "quant", "token", *TIMES, "error")


def tune(quant, options):
    rows = [
        layer.with_quant(quant).with_token(token).columns()
        for _, layer, tokens in LADDER
        if layer.quant == ("mxfp4_w" if quant == A4W4 else quant)
        for token in tokens
    ]
    lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
    text = "".join(",".join(line) + "\n" for line in lines)
    command = [
        sys.executable,
        "-m",
        "moetune.api.cli",
        "sweep",
        "-",
        "--backend",
        "triton",
        *options,
    ]
    return subprocess.run(command, input=text, text=True).returncode


def measure(table, vllm_folder):
    import torch

    from moetune.kernels.harness.problems import MoeProblem
    from moetune.kernels.runtime import fused_moe, prepare
    from tests.bench import graphs, peers

    torch.set_default_device("cuda")
    ceilings = graphs.ceilings()
    for model, layer, tokens in LADDER:
        problem = MoeProblem(layer, "cuda")
        plain = problem.weights()
        scales = {"w1_scale": plain.w1_scale, "w2_scale": plain.w2_scale}
        w1, w2 = prepare(plain.w1, plain.w2, quant=layer.quant, **scales)
        ours = partial(fused_moe, w1=w1, w2=w2, table=table)
        peer = peers.PEERS[layer.quant](plain)
        for token in tokens:
            calls = problem.timing_inputs(token, ROUTINGS)
            entrants = {}
            folders = {"peer_us": None}
            if vllm_folder and layer.quant != "mxfp4_w":
                folders["tuned_vllm_us"] = vllm_folder
            for column, folder in folders.items():
                peers.use_tuned_folder(folder)
                entrants[column] = graphs.capture([partial(peer, *call[:3]) for call in calls])
            quants = {"us": layer.quant} | ({"a4w4_us": A4W4} if layer.quant == "mxfp4_w" else {})
            errors = {}
            for column, quant in quants.items():
                runs = [partial(ours, **call._asdict(), quant=quant) for call in calls]
                errors[column] = _error(layer.with_quant(quant), plain, calls[0], runs[0]())
                entrants[column] = graphs.capture(runs)
            case = {"model": model, "quant": layer.quant, "token": token}
            floor_us = _floor_us(problem, calls, *ceilings)
            yield {**case, **graphs.race(entrants), "floor_us": floor_us, "error": errors["us"]}


def _error(layer, plain, inputs, out):
    """Raises where the output breaks the accuracy rules."""
    from moetune.kernels.harness.problems import MoeProblem
    from moetune.kernels.reference import Numerics

    judge = MoeProblem(layer, "cuda").judge(plain, inputs, Numerics.of(layer.quant, out.dtype))
    return round(judge(out), 4)


def _floor_us(problem, calls, bandwidth, rate):
    """The longer of reading the chosen experts once, and multiplying at the card's peak."""
    layer, tokens = problem.shape, len(calls[0].x)
    active = mean(call.topk_ids.unique().numel() for call in calls)
    moved = problem.weight_bytes() * active / layer.expert + 4 * tokens * layer.model_dim
    operations = 6 * tokens * layer.topk * layer.model_dim * layer.inter_dim
    peak = rate * (2 if layer.quant == "fp8_block" else 1)
    return round(max(moved / bandwidth, operations / peak), 1)


def summarise(rows):
    for quant in [*dict.fromkeys(row["quant"] for row in rows), "all"]:
        cases = [row for row in rows if quant in (row["quant"], "all")]
        gains = [row["peer_us"] / row["us"] for row in cases]
        ours, peer = (
            geometric_mean(r[key] / r["floor_us"] for r in cases) for key in ("us", "peer_us")
        )
        print(
            f"{quant}: {geometric_mean(gains):.3f}x the peer, {min(gains):.3f}x at least;"
            f" {ours:.2f}x the floor, where the peer takes {peer:.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    tuning, comparing = commands.add_parser("tune"), commands.add_parser("compare")
    tuning.add_argument("quant", choices=("bf16", "fp8_block", "mxfp4_w", A4W4))
    tuning.add_argument("options", nargs=argparse.REMAINDER)
    comparing.add_argument("out", type=Path)
    comparing.add_argument("--table")
    comparing.add_argument("--vllm-folder", help="of a sweep with --backend vllm")
    arguments = parser.parse_args()
    if arguments.command == "tune":
        return tune(arguments.quant, arguments.options)
    from tests.bench.graphs import record

    summarise(record(arguments.out, COLUMNS, measure(arguments.table, arguments.vllm_folder)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
