"""The recorded landscapes, with the answers that the search may not see."""

from copy import copy
from dataclasses import replace
from pathlib import Path

from moetune.kernels.backends.replay.landscape import read_landscape
from moetune.kernels.backends.replay.runner import ReplayRunner
from moetune.tuner.search.encoding import ESTIMATE

LANDSCAPES = sorted((Path(__file__).parents[2] / "data/landscapes").glob("*.csv.gz"))


class Recorded:
    def __init__(self, path):
        self.path = Path(path)
        self.recordings = read_landscape([path]).recordings
        self.shapes = list(self.recordings)
        self._best_us = {
            shape: min(samples.true_us for samples in recording.samples.values())
            for shape, recording in self.recordings.items()
        }

    def runner(self):
        return ReplayRunner({"landscapes": [self.path]})

    def true_us(self, shape, config):
        return self.recordings[shape].samples[config].true_us

    def ratio(self, shape, config):
        """A config's true time over the exhaustive best."""
        return self.true_us(shape, config) / self._best_us[shape]


def without_estimates(runner):
    def plain(option):
        features = {name: value for name, value in option.features.items() if name != ESTIMATE}
        return replace(option, features=features)

    def space(shape):
        whole = runner.space(shape)
        groups = (replace(g, stages=(tuple(map(plain, g.stages[0])),)) for g in whole.groups)
        return replace(whole, groups=tuple(groups), starts=())

    stripped = copy(runner)
    stripped.space = space
    return stripped
