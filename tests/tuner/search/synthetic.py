"""Made-up two-stage layers, whose best candidate is known without trying them all."""

from functools import cache
from itertools import product
from math import ceil, exp, log2
from random import Random

from moetune.kernels.candidates import Group, Option, Space
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.results import Timing
from moetune.kernels.shapes import MoeShape

KNOBS = {
    "block_n": (32, 64, 128, 256),
    "block_k": (64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5),
    "flag": (0, 1),
}

# Like the space of moetune's Triton kernels: 48 groups, in families that differ twofold.
OWN_KERNELS = {"families": "abc", "one_stage": (), "family_spread": 0.35, "names": (600, 1200)}


def layer(*tokens):
    return [MoeShape(token, 7168, 256, 257, 9) for token in tokens]


class SyntheticRunner:
    """Each `seed` is another kernel library, with its own optima, cliffs and quirks.

    A stage's time is a bowl in its knobs that drifts with the token count, times the cost of
    padding to block_m. `names` is the number of options per stage, over all groups.
    """

    def __init__(
        self,
        seed=0,
        *,
        names=(450, 760),
        families=("tiled", "streamed"),
        block_ms=(16, 32, 64, 128),
        one_stage=("fused",),
        stage_times=True,
        family_spread=0.06,
        noise=0.003,
        broken=lambda candidate: False,
    ):
        self.seed, self.stage_times, self.noise = seed, stage_times, noise
        self._random, self._family_spread = Random(seed), family_spread
        self._features, self._one_stage, self._broken = {}, one_stage, broken
        groups = []
        for family, block_m in product(families, block_ms):
            lists = len(families) * len(block_ms)
            stages = tuple(
                self._options(family, block_m, stage, ceil(count / lists))
                for stage, count in enumerate(names)
            )
            for ksplit, non_temporal in product((0, 2), (False, True)):
                groups.append(Group(family, block_m, stages, ksplit, non_temporal))
        for family, block_m in product(one_stage, block_ms[:2]):
            groups.append(Group(family, block_m, (self._options(family, block_m, 0, 30),)))
        self.groups = tuple(groups)
        self.space, self.best_us = cache(self.space), cache(self.best_us)

    def space(self, shape):
        """The starts are what a kernel's author might guess: fair, and seldom the best."""
        starts = {}
        for group in sorted(self.groups, key=lambda group: self._padding(shape, group.block_m)):
            if group.family not in starts:
                ranked = (self._ranked(shape, group, s) for s in range(len(group.stages)))
                starts[group.family] = group.candidate(*(r[len(r) // 5][1] for r in ranked))
        default, *others = starts.values()
        return Space(self.groups, default, starts=tuple(others))

    def check(self, shape, candidate, *, thorough=False):
        if self._broken(candidate):
            raise InvalidCandidate("does not compile")
        if self.true_us(shape, candidate) == float("inf"):
            raise InvalidCandidate("out of shared memory")

    def time(self, shape, candidate, count):
        timings = []
        for _ in range(count):
            stages = [
                us * exp(self._random.gauss(0, self.noise)) for us in self._times(shape, candidate)
            ]
            timings.append(Timing(sum(stages) + 5, tuple(stages) if self.stage_times else ()))
        return timings

    def true_us(self, shape, candidate):
        return sum(self._times(shape, candidate)) + 5

    def best_us(self, shape):
        return 5 + min(
            sum(self._ranked(shape, group, stage)[0][0] for stage in range(len(group.stages)))
            for group in self.groups
        )

    def _options(self, family, block_m, stage, count):
        grid = Random(f"{family}{stage}").sample(list(product(*KNOBS.values())), count)
        options = []
        for values in sorted(grid):
            name = "_".join(map(str, (family, stage, block_m, *values)))
            features = dict(zip(KNOBS, values, strict=True))
            self._features[name] = (family, features)
            options.append(Option(name, features, name))
        return tuple(options)

    def _ranked(self, shape, group, stage):
        times = [(self._stage_us(shape, group, stage, o.name), o) for o in group.stages[stage]]
        return sorted(times, key=lambda pair: pair[0])

    def _times(self, shape, candidate):
        names = filter(None, (candidate.kernel_name1, candidate.kernel_name2))
        return [self._stage_us(shape, candidate, s, name) for s, name in enumerate(names)]

    def _padding(self, shape, block_m):
        rows = shape.token * shape.topk / shape.expert
        blocks = ceil(rows / block_m)
        return (1 + 0.3 * (blocks - 1)) * (1 + block_m / 400)

    def _stage_us(self, shape, settings, stage, name):
        family, knobs = self._features[name]
        tile_bytes = (settings.block_m + knobs["block_n"]) * knobs["block_k"]
        if tile_bytes * knobs["stages"] > 300_000:
            return float("inf")
        size = log2(shape.token) / 6 - 1

        def draw(*what):
            return _normal((self.seed, family, stage, *what))

        loss = self._family_spread * (draw("family") + draw("trend") * size) + 0.015 * draw(name)
        offsets = []
        for knob, values in KNOBS.items():
            ideal = (len(values) - 1) / 2 + 0.7 * draw(knob) + 0.6 * draw(knob, "drift") * size
            offsets.append(values.index(knobs[knob]) - ideal)
            loss += 0.04 * exp(0.7 * draw(knob, "weight")) * offsets[-1] ** 2
        loss += 0.03 * (offsets[0] - offsets[2]) ** 2
        loss += 0.7 * (settings.block_m * knobs["block_n"] / knobs["warps"] > 4096)  # spills
        loss += bool(settings.ksplit) * (0.03 + 0.08 * size + 0.03 * draw("ksplit"))
        loss += settings.use_non_temporal_load * (0.02 * size + 0.01 * draw("nt"))
        work = (60, 40)[stage] if family not in self._one_stage else 115
        return work * shape.token**0.4 * self._padding(shape, settings.block_m) * exp(loss)


@cache
def _normal(what):
    return Random(repr(what)).gauss(0, 1)
