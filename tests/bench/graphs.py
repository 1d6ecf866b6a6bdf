"""How the kernel benchmarks time: CUDA graphs, taking turns."""

import csv
import sys
from statistics import median

import torch

ROUNDS, WARM_UPS, REPLAYS = 3, 3, 7


def capture(calls):
    """A function that replays the calls once, and gives the time of one in microseconds."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()

    def replay_us():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return replay_us


def race(graphs):
    """Each graph's median. The order alternates, so that heat and drift touch all alike."""
    times = {name: [] for name in graphs}
    for turn in range(ROUNDS):
        for name in list(graphs)[:: -1 if turn % 2 else 1]:
            times[name] += [graphs[name]() for _ in range(WARM_UPS + REPLAYS)][WARM_UPS:]
    return {name: round(median(taken), 1) for name, taken in times.items()}


def ceilings():
    """Bytes read, and bf16 operations done, in a microsecond."""
    data = torch.randn(2**29, device="cuda")
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    us = race({"read": capture([data.sum]), "multiply": capture([lambda: square @ square])})
    bandwidth, rate = 2**31 / us["read"], 2 * 8192**3 / us["multiply"]
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s")
    return bandwidth, rate


def record(path, columns, rows):
    """Writes and prints each row as it comes, and returns them all."""
    kept = []
    with path.open("w", newline="", buffering=1) as file:
        tables = [csv.DictWriter(out, columns, lineterminator="\n") for out in (file, sys.stdout)]
        for table in tables:
            table.writeheader()
        for row in rows:
            kept.append(row)
            for table in tables:
                table.writerow(row)
    return kept
