"""Lists, compiles and launches the configs of vLLM's Triton MoE."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.backends.json_configs.roofline import fastest
from moetune.kernels.backends.json_configs.runner import KEPT_GROUPS, ConfigRunner, moe_shape
from moetune.kernels.backends.json_configs.untuned import bucket
from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate, Group, Option, Space, frozen_params
from moetune.kernels.engines.vllm.allow_list import INTERLEAVED, activation_name
from moetune.kernels.engines.vllm.backend.installed import InstalledVllm
from moetune.kernels.engines.vllm.backend.precompile import precompile, specialisation
from moetune.kernels.engines.vllm.peer import VllmPeer
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.harness.runner import Launcher
from moetune.kernels.reference import MoeWeights, Numerics, activate
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS

TUNED_CLASSES = (":TritonExperts", ":TritonWNA16Experts")


class VllmRunner(ConfigRunner):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._group = lru_cache(KEPT_GROUPS)(self._make_group)
        self._peer = VllmPeer()
        self._numerics = lru_cache(self._make_numerics)

    @cached_property
    def vllm(self) -> InstalledVllm:
        return InstalledVllm()

    def space(self, shape: Shape) -> Space:
        shape = moe_shape(shape)
        groups, shipped = self._groups(shape), self.vllm.shipped(shape)
        starts = [*map(configs.candidate_of, self.vllm.borrowed(shape))]
        starts += fastest(groups) if self._has_roofline else ()
        return Space(
            groups,
            configs.candidate_of(self.vllm.default(shape)),
            configs.candidate_of(shipped) if shipped else None,
            starts=tuple(dict.fromkeys(starts)),
            peer=self._other_kernels(shape),
            bucket_tokens=self._bucket_ends(shape),
        )

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        if self._peer.owns(candidate):
            return self._peer.time(shape, count)
        return super().time(shape, candidate, count)

    def layer_notes(self, layer: Shape) -> str:
        return self.vllm.untuned(moe_shape(layer)).to_json()

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        stages = (stage,) if stage else (1, 2)
        precompile(moe_shape(shape), configs.config_of(candidate), device.arch, stages)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        shape = moe_shape(shape)
        config = configs.as_launched(configs.config_of(candidate), shape)
        with self.vllm.forcing(config), invalid_if_triton_refuses():
            yield Launcher(partial(self.vllm.fused_experts, shape))

    def arrange(self, shape: Shape, weights: MoeWeights) -> LoadedWeights:
        return self.vllm.as_loaded(moe_shape(shape), weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        return self._numerics(moe_shape(shape).layer())

    def _engine_version(self) -> str:
        return f"vllm={self.vllm.version}"

    def _bucket(self, shape: MoeShape) -> range:
        return bucket(shape.token, largest=2 * TOKENS[-1])

    def _specialisation(self, shape: MoeShape, block_m: int) -> Hashable:
        return specialisation(shape, block_m, self._arch)

    def _list_groups(self, shape: MoeShape) -> list[Group]:
        names = self._code_names(shape)
        return [self._group(shape.layer(), block_m, name) for block_m, name in names.items()]

    def _first_guesses(self, shape: MoeShape, gpu: Device) -> tuple[Candidate, ...]:
        return fastest(self._groups(shape)) if self._has_roofline else ()

    def _bucket_ends(self, shape: MoeShape) -> tuple[int, ...]:
        """The lowest and highest counts that use this entry, or near ones with the same code."""
        code, sorts_from = self._code_names(shape), configs.first_sorted_token(shape)
        counts = [t for t in self._bucket(shape) if (t < sorts_from) == (shape.token < sorts_from)]
        place, ends = counts.index(shape.token), []
        for inward in filter(None, (counts[:place], counts[:place:-1])):
            alike = (t for t in inward[:32] if self._code_names(shape.with_token(t)) == code)
            ends.append(next(alike, inward[0]))
        return tuple(ends)

    def _other_kernels(self, shape: MoeShape) -> Candidate | None:
        """The peer: what stock vLLM runs, unless that is the kernel being tuned."""
        peer = self._peer.candidate(shape) if self.torch_device == "cuda" else None
        return None if peer is None or peer.kernel_name1.endswith(TUNED_CLASSES) else peer

    def _make_group(self, layer: MoeShape, block_m: int, code_name: str) -> Group:
        grid = configs.grid(layer, self._arch, block_m, self._shared_memory)
        options = tuple(
            Option(
                configs.kernel_of(config),
                features=config,
                compile_key="-".join([code_name, *map(str, config.values())]),
                params=frozen_params(config),
            )
            for config in (configs.as_launched(entry, layer) for entry in grid)
        )
        return Group("vllm", block_m, (options,))

    def _make_numerics(self, layer: MoeShape) -> Numerics:
        is_quantised = layer.format.quantises_activations
        plain = partial(activate, activation=layer.act, gated=bool(layer.use_g1u1))
        return Numerics(
            partial(self.vllm.round_activations, layer) if is_quantised else None,
            torch_dtype(layer.dtype),
            _interleaved_swiglu if activation_name(layer) == INTERLEAVED else plain,
        )


def _interleaved_swiglu(projected: Tensor) -> Tensor:
    """vLLM's clamped SwiGLU reads w1's rows as gate and up in turn."""
    gates_first = torch.cat([projected[:, 0::2], projected[:, 1::2]], dim=1)
    return activate(gates_first, ACTIVATIONS["swiglu"], gated=True)
