from dataclasses import replace

from moetune.kernels.results import Device
from moetune.kernels.shapes import RouterShape
from moetune.tuner.sweep.hints import Hints
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import layer


def test_each_similar_layer_gives_its_nearest_token_count_and_the_likest_comes_first():
    hints = Hints(Device("sim", 8, "A", ""), ())
    hints.add(layer(16, model_dim=1024)[0], kernel(0))
    hints.add(layer(8, model_dim=128)[0], kernel(1))
    hints.add(layer(512, model_dim=128)[0], kernel(2))
    hints.add(RouterShape(16, 64, 8), kernel(3))

    few, many = layer(16, 256)
    assert hints.near([few, many]) == {few: (kernel(1), kernel(0)), many: (kernel(2), kernel(0))}


def test_the_nearest_layers_are_found_among_thousands():
    hints = Hints(Device("sim", 8, "A", ""), ())
    for width in range(1, 3000):
        hints.add(layer(16, model_dim=width)[0], kernel(width))

    (found,) = hints.near(layer(16, model_dim=1500), others_only=True).values()
    assert set(found) == {kernel(width) for width in (1498, 1499, 1501, 1502)}


def test_a_layer_far_away_in_size_is_never_compared_however_alike_it_is():
    hints, (shape,) = Hints(Device("sim", 8, "A", ""), ()), layer(16, model_dim=1000)
    for width in range(1001, 1200):
        hints.add(replace(shape, model_dim=width, expert=1024), kernel(0))
    hints.add(replace(shape, model_dim=1200), kernel(1))

    assert hints.near([shape]) == {shape: (kernel(0),)}
