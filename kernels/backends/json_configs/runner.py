"""What the runners of the engines' Triton kernels share."""

import hashlib
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import triton

from moetune.kernels.backends.json_configs.configs import BLOCKS_M
from moetune.kernels.backends.json_configs.roofline import with_estimates
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate, Group
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.runner import TorchRunner
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape

KEPT_GROUPS = 64
ODD_TOKEN_REACH = 16


class ConfigRunner(TorchRunner):
    """Only the measuring process imports the engine; compilers do not."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._groups = lru_cache(KEPT_GROUPS)(self._make_groups)

    @abstractmethod
    def _engine_version(self) -> str:
        """`name=version` of the installed engine, which this imports."""

    @abstractmethod
    def _bucket(self, shape: MoeShape) -> range:
        """The token counts that an export would serve with this shape's winner."""

    @abstractmethod
    def _specialisation(self, shape: MoeShape, block_m: int) -> Hashable:
        """What the machine code depends on, besides the layer and the config."""

    @abstractmethod
    def _list_groups(self, shape: MoeShape) -> Sequence[Group]:
        """The shape's candidates, whose options have their configs as features."""

    @abstractmethod
    def _first_guesses(self, shape: MoeShape, gpu: Device) -> Sequence[Candidate]:
        """The starts that are found without importing the engine."""

    def device(self) -> Device:
        gpu = describe_gpu("triton")
        return replace(gpu, software=f"{gpu.software} {self._engine_version()}")

    def early_compiles(self, shapes: Sequence[Shape]) -> list[tuple[Device, Shape, Candidate]]:
        gpu = describe_gpu("triton")
        self._arch, first = gpu.arch, shapes[0].layer()
        by_code = {
            (guess, self._specialisation(shape, guess.block_m)): (gpu, shape, guess)
            for shape in map(moe_shape, shapes)
            if shape.layer() == first
            for guess in self._first_guesses(shape, gpu)
        }
        return [*by_code.values()]

    def memory_needed(self, shape: Shape) -> int:
        return super().memory_needed(shape.with_token(self._bucket(moe_shape(shape))[-1]))

    def odd_token(self, shape: Shape) -> int:
        """Another count of the bucket: if possible, one that needs no further compile."""
        shape = moe_shape(shape)
        bucket, code = self._bucket(shape), self._code_names(shape)
        nearby = range(shape.token - ODD_TOKEN_REACH, shape.token + ODD_TOKEN_REACH + 1)
        odd = [
            token
            for token in sorted(nearby, key=lambda token: abs(token - shape.token))
            if token in bucket and token.bit_count() > 1
        ]
        alike = (token for token in odd if self._code_names(shape.with_token(token)) == code)
        return next(alike, odd[0] if odd else shape.token)

    @cached_property
    def _arch(self) -> str:
        return self.device().arch

    @property
    def _has_roofline(self) -> bool:
        return self._arch.startswith("sm_")

    @cached_property
    def _shared_memory(self) -> int:
        return triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]

    def _code_names(self, shape: MoeShape) -> dict[int, str]:
        """For each BLOCK_SIZE_M, a name of what the machine code depends on but the config."""
        return {m: code_name(shape, self._specialisation(shape, m)) for m in BLOCKS_M}

    def _make_groups(self, shape: MoeShape) -> tuple[Group, ...]:
        groups = self._list_groups(shape)
        return with_estimates(shape, groups) if self._has_roofline else tuple(filter(len, groups))


def code_name(shape: MoeShape, specialisation: Hashable) -> str:
    """The start of a compile key."""
    return hashlib.sha256(repr((shape.layer(), specialisation)).encode()).hexdigest()[:12]


def moe_shape(shape: Shape) -> MoeShape:
    assert isinstance(shape, MoeShape), "the dialect refuses routers"
    return shape
