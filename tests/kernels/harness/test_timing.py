import gc

import pytest
import torch

from moetune.kernels.harness.timing import GraphClock


@pytest.mark.gpu
def test_a_discarded_graph_does_not_spoil_a_later_capture():
    clock, counter = GraphClock(), torch.zeros(1, device="cuda")
    held = [[clock.stopwatch([counter.neg])]]
    held[0].append(held[0])  # As a failed candidate's traceback does, it refers to itself.

    def call():
        if torch.cuda.is_current_stream_capturing():
            held.clear()
            garbage = [[] for _ in range(500_000)]
            del garbage
        counter.add_(1)

    gc.freeze()  # With few live objects, the allocations above collect every generation.
    try:
        clock.stopwatch([call])()
    finally:
        gc.unfreeze()
    assert counter.item() == 3
    assert gc.isenabled()
