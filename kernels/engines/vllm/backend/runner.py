"""Lists, compiles and launches the configs of vLLM's Triton MoE."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch
import triton
from torch import Tensor

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.configs import BLOCKS_M, TOKENS
from moetune.kernels.backends.json_configs.roofline import fastest, with_estimates
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.candidates import Candidate, Group, Option, Space, frozen_params
from moetune.kernels.engines.vllm.backend.installed import InstalledVllm
from moetune.kernels.engines.vllm.backend.precompile import precompile, specialisation
from moetune.kernels.engines.vllm.peer import VllmPeer
from moetune.kernels.engines.vllm.weights import VllmWeights
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.reference import MoeWeights, Numerics, activate
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS

KEPT_GROUPS = 64
TUNED_CLASSES = (":TritonExperts", ":TritonWNA16Experts")


class VllmRunner(TorchRunner):
    """Measures vLLM's kernel. Only the measuring process imports vLLM; compilers do not."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._group = lru_cache(KEPT_GROUPS)(self._make_group)
        self._peer = VllmPeer()
        self._groups = lru_cache(KEPT_GROUPS)(self._make_groups)
        self._numerics = lru_cache(self._make_numerics)

    @cached_property
    def vllm(self) -> InstalledVllm:
        return InstalledVllm()

    def device(self) -> Device:
        device = describe_gpu("triton")
        return replace(device, software=f"{device.software} vllm={self.vllm.version}")

    def early_compiles(self, shapes: Sequence[Shape]) -> list[tuple[Device, Shape, Candidate]]:
        """The roofline's starts, which are found without importing vLLM."""
        gpu = describe_gpu("triton")
        self._arch, first = gpu.arch, shapes[0].layer()
        own = [_moe(shape) for shape in shapes if shape.layer() == first and self._has_roofline]
        return [(gpu, shape, start) for shape in own for start in fastest(self._groups(shape))]

    def space(self, shape: Shape) -> Space:
        shape = _moe(shape)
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

    def memory_needed(self, shape: Shape) -> int:
        return super().memory_needed(shape.with_token(_bucket(shape.token)[-1]))

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        if self._peer.owns(candidate):
            return self._peer.time(shape, count)
        return super().time(shape, candidate, count)

    def layer_notes(self, layer: Shape) -> str:
        return self.vllm.untuned(_moe(layer)).to_json()

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        stages = (stage,) if stage else (1, 2)
        precompile(_moe(shape), configs.config_of(candidate), device.arch, stages)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        config = configs.as_launched(configs.config_of(candidate), _moe(shape))
        with self.vllm.forcing(config), invalid_if_triton_refuses():
            yield Launcher(partial(self.vllm.fused_experts, _moe(shape)))

    def arrange(self, shape: Shape, weights: MoeWeights) -> VllmWeights:
        return self.vllm.as_loaded(_moe(shape), weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        return self._numerics(_moe(shape).layer())

    def odd_token(self, shape: Shape) -> int:
        """Another count of the bucket: if possible, one that needs no further compile."""
        shape = _moe(shape)
        tuned, nearby = {*TOKENS, shape.token}, range(shape.token - 16, shape.token + 17)
        odd = [
            token
            for token in sorted(nearby, key=lambda token: abs(token - shape.token))
            if token > 0 and token.bit_count() > 1 and nearest_bucket(token, tuned) == shape.token
        ]
        code = self._code_names(shape)
        alike = (token for token in odd if self._code_names(shape.with_token(token)) == code)
        return next(alike, odd[0] if odd else shape.token)

    def _bucket_ends(self, shape: MoeShape) -> tuple[int, ...]:
        """The lowest and highest counts that use this entry, or near ones with the same code."""
        code, sorts_from = self._code_names(shape), configs.first_sorted_token(shape)
        counts = [
            t for t in _bucket(shape.token) if (t < sorts_from) == (shape.token < sorts_from)
        ]
        place, ends = counts.index(shape.token), []
        for inward in filter(None, (counts[:place], counts[:place:-1])):
            alike = (t for t in inward[:32] if self._code_names(shape.with_token(t)) == code)
            ends.append(next(alike, inward[0]))
        return tuple(ends)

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
        """For each BLOCK_SIZE_M, a digest of what the machine code depends on but the config."""
        traits = {m: (shape.layer(), specialisation(shape, m, self._arch)) for m in BLOCKS_M}
        return {m: hashlib.sha256(repr(traits[m]).encode()).hexdigest()[:12] for m in BLOCKS_M}

    def _other_kernels(self, shape: MoeShape) -> Candidate | None:
        """The peer: what stock vLLM runs, unless that is the kernel being tuned."""
        peer = self._peer.candidate(shape) if self.torch_device == "cuda" else None
        return None if peer is None or peer.kernel_name1.endswith(TUNED_CLASSES) else peer

    def _make_groups(self, shape: MoeShape) -> tuple[Group, ...]:
        names = self._code_names(shape)
        groups = [self._group(shape.layer(), block_m, name) for block_m, name in names.items()]
        return with_estimates(shape, groups) if self._has_roofline else tuple(filter(len, groups))

    def _make_group(self, layer: MoeShape, block_m: int, code_name: str) -> Group:
        options = tuple(
            Option(
                configs.kernel_of(config),
                features=config,
                compile_key="-".join([code_name, *map(str, config.values())]),
                params=frozen_params(config),
            )
            for config in configs.grid(layer, self._arch, block_m, self._shared_memory)
        )
        return Group("vllm", block_m, (options,))

    def _make_numerics(self, layer: MoeShape) -> Numerics:
        is_quantised = layer.format.quantises_activations
        return Numerics(
            partial(self.vllm.round_activations, layer) if is_quantised else None,
            torch_dtype(layer.dtype),
            _interleaved_swiglu if layer.activation == "swiglu" else None,
        )


def _bucket(token: int) -> range:
    """The counts that are nearer to `token` than to a usual one, up to twice the last of those."""
    below = max((usual for usual in TOKENS if usual < token), default=0)
    above = min((usual for usual in TOKENS if usual > token), default=None)
    last = (token + above) // 2 if above else max(token, 2 * TOKENS[-1])
    return range((below + token) // 2 + 1, last + 1)


def _moe(shape: Shape) -> MoeShape:
    assert isinstance(shape, MoeShape), "the dialect refuses routers"
    return shape


def _interleaved_swiglu(projected: Tensor) -> Tensor:
    """vLLM's clamped SwiGLU reads w1's rows as gate and up in turn."""
    gates_first = torch.cat([projected[:, 0::2], projected[:, 1::2]], dim=1)
    return activate(gates_first, ACTIVATIONS["swiglu"], gated=True)
