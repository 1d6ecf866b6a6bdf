import pytest

from moetune.tuner.pools import Slot
from moetune.tuner.sweep.assignment import Assignment
from moetune.tuner.sweep.layer_job import LayerJob
from tests.tuner.simulated.workbench import layer

LONG, SHORT = layer(1, 2, 4, 8, 16, 32), layer(3, 5, model_dim=128)


def dealing(gpus, *layers):
    assignment = Assignment([LayerJob(shapes, None, False) for shapes in layers])
    slots = [Slot(f"GPU {index}") for index in range(gpus)]
    for slot in slots:
        assignment.join(slot)
    return assignment, slots


def tokens(assignment, slot):
    return [shape.token for own in assignment.shares(slot).values() for shape in own]


@pytest.mark.parametrize(
    "dealt",
    [
        [[1, 2, 4, 8, 16, 32]],
        [[1, 2, 4, 8, 16, 32], [3, 5]],
        [[1, 4, 16], [2, 8, 32], [3, 5]],
        [[1], [2], [4], [8], [16], [32], [3], [5], []],
    ],
)
def test_layers_are_shared_out_only_among_gpus_that_would_idle(dealt):
    assignment, slots = dealing(len(dealt), LONG, SHORT)
    for slot in slots:
        assignment.claim(slot)
    assert [tokens(assignment, slot) for slot in slots] == dealt


def test_the_shapes_of_a_gpu_that_never_comes_go_to_one_that_holds_their_layer():
    assignment, (first, second) = dealing(2, LONG)
    assignment.claim(first)
    assert assignment.claim(first) is None
    assignment.leave(second)
    assignment.claim(first)
    assert sorted(tokens(assignment, first)) == [shape.token for shape in LONG]


def test_a_gpu_opens_further_layers_only_up_to_its_fair_share():
    assignment, (first, second) = dealing(2, *(layer(1, model_dim=64 * n) for n in range(1, 5)))
    assignment.claim(first)
    assert assignment.claim(first, one_more=True) is None
    assignment.claim(second)
    assert [bool(assignment.claim(first, one_more=True)) for _ in range(2)] == [True, False]


def test_a_layer_gets_its_share_of_the_time():
    assignment, (slot,) = dealing(1, LONG, SHORT)
    assignment.claim(slot)
    assert assignment.time_share(slot) == 6 / 8
    assignment.claim(slot, one_more=True)
    assert assignment.time_share(slot) == 1


def test_a_gpu_may_claim_shapes_that_have_failed_meanwhile():
    assignment, (first, second) = dealing(2, SHORT)
    job = assignment.claim(first)
    job.undecided.pop()
    assert assignment.claim(second) is job
    assert (tokens(assignment, second), assignment.time_share(second)) == ([], 1)
    assert not assignment.has_unclaimed
