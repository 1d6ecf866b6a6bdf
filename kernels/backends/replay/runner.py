"""A runner that answers from a landscape, one timing at a time."""

from collections import Counter, defaultdict

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.roofline import fastest, with_estimates
from moetune.kernels.backends.protocol import Runner, Settings
from moetune.kernels.backends.replay.landscape import (
    CONFIG_COLUMNS,
    Config,
    Recording,
    Samples,
    read_landscape,
)
from moetune.kernels.candidates import Candidate, Group, Option, Space, frozen_params
from moetune.kernels.errors import InputError, InvalidCandidate
from moetune.kernels.ops.chips import SHARED_BYTES
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape, Shape

ARCH = "sm_90"


class ReplayRunner(Runner):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not settings.get("landscapes"):
            raise InputError("the replay backend needs a landscape file as its source", "backend")
        self._landscape = read_landscape(settings["landscapes"])
        self._replayed: Counter[tuple[Shape, Candidate]] = Counter()

    def device(self) -> Device:
        return Device("replay", 0, "replay", f"landscape={self._landscape.digest}")

    def space(self, shape: Shape) -> Space:
        """The recorded grid, less the tiles that overflow shared memory, as on a live GPU.

        Every other failure has to be found by trying. A landscape does not name its GPU, so
        the limit is an H100's, and is dropped if a tile beyond it ran.
        """
        assert isinstance(shape, MoeShape)
        recording = self._recording(shape)
        needs = {c: configs.least_shared_memory(_named(c), shape, ARCH) for c in recording.samples}
        too_big = {config for config, needed in needs.items() if needed > SHARED_BYTES[ARCH]}
        if any(recording.samples[config].runs for config in too_big):
            too_big.clear()
        by_block_m = defaultdict(list)
        for config in sorted(recording.samples.keys() - too_big):
            by_block_m[config[0]].append(_option(config))
        groups = (Group(configs.KERNEL, m, (tuple(each),)) for m, each in by_block_m.items())
        estimated = with_estimates(shape, groups)
        return Space(estimated, candidate_of(recording.default), starts=fastest(estimated))

    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> None:
        self._samples(shape, candidate)

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        us1, us2 = self._samples(shape, candidate)
        start = self._replayed[shape, candidate]
        self._replayed[shape, candidate] += count
        pairs = ((us1[i % len(us1)], us2[i % len(us2)]) for i in range(start, start + count))
        return [Timing(sum(pair), pair) for pair in pairs]

    def _recording(self, shape: Shape) -> Recording:
        if not isinstance(shape, MoeShape) or shape not in self._landscape.recordings:
            raise InputError(f"the landscape does not hold {shape}")
        return self._landscape.recordings[shape]

    def _samples(self, shape: Shape, candidate: Candidate) -> Samples:
        samples = self._recording(shape).samples.get(config_of(candidate))
        if samples is None:
            raise InvalidCandidate("the landscape does not hold this config")
        if not samples.runs:
            raise InvalidCandidate("this config could not run when it was recorded")
        return samples


def candidate_of(config: Config) -> Candidate:
    return configs.candidate_of(_named(config))


def config_of(candidate: Candidate) -> Config:
    params = dict(candidate.params)
    return tuple(value for name in CONFIG_COLUMNS if isinstance(value := params.get(name), int))


def _option(config: Config) -> Option:
    features = _named(config)
    return Option(configs.KERNEL, features, "-".join(map(str, config)), frozen_params(features))


def _named(config: Config) -> configs.Config:
    return dict(zip(CONFIG_COLUMNS, config, strict=True))
