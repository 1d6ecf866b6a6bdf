"""Lists, compiles and launches the configs of SGLang's Triton MoE."""

import json
import math
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial

from torch import Tensor

from moetune.kernels.backends.json_configs.configs import GROUPED_KERNEL, KERNEL, TOKENS
from moetune.kernels.backends.json_configs.roofline import fastest
from moetune.kernels.backends.json_configs.runner import ConfigRunner, moe_shape
from moetune.kernels.backends.json_configs.untuned import bucket
from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate, Group, Space
from moetune.kernels.engines.sglang.backend import pairs, shipped
from moetune.kernels.engines.sglang.backend.installed import InstalledSglang
from moetune.kernels.engines.sglang.backend.precompile import (
    precompile,
    share_across_batches,
    specialisation,
)
from moetune.kernels.engines.sglang.backend.space import FAMILIES, groups_of, on_grid
from moetune.kernels.engines.sglang.backend.weights import sglang_weights
from moetune.kernels.engines.sglang.file_names import finer_block
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.problems import STATIC_ACTIVATION_SCALE, torch_dtype
from moetune.kernels.harness.runner import Launcher
from moetune.kernels.quant import round_activations
from moetune.kernels.reference import MoeWeights, Numerics
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import MoeShape, Shape

LARGEST_BATCH = 16384  # SGLang's chunks of prefill, on the largest GPUs
# In a wider bucket, experts fill up whole tiles in between, so its ends need not be its worst.
NARROW_BUCKET = 32
IGNORED_FOLDER = (
    "SGLANG_MOE_CONFIG_DIR is ignored: a sweep races SGLang as it is shipped. To race that folder "
    "and keep its files, give it as --baseline and --merge"
)


class SglangRunner(ConfigRunner):
    input_scale = STATIC_ACTIVATION_SCALE

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ignores_folder = "SGLANG_MOE_CONFIG_DIR" in os.environ
        self._split_numerics = lru_cache(self._make_split_numerics)

    @cached_property
    def sglang(self) -> InstalledSglang:
        sglang = InstalledSglang()
        # An earlier export's rows must not come back as SGLang's own, where nothing bars them.
        sglang.use_folder(None)
        for name in (KERNEL, GROUPED_KERNEL):
            share_across_batches(getattr(sglang.kernels, name))
        return sglang

    def space(self, shape: Shape) -> Space:
        shape = moe_shape(shape)
        self.sglang.require_layer(shape)
        self.sglang.start_builds(shape.layer())
        untuned = self.sglang.untuned(shape.layer())
        warnings = [IGNORED_FOLDER] * self._ignores_folder
        if self.sglang.has_deep_tile(shape):
            warnings.append(
                f"SGLang's own {untuned.file_name} computes wrong results, with a BLOCK_SIZE_K "
                "above the weights' block. The sweep and its export lower that to the block"
            )
        return Space(
            self._groups(shape),
            pairs.candidate_of(self.sglang.default(shape)),
            pairs.candidate_of(untuned.at(shape.token)) if untuned.shipped_tokens else None,
            starts=self._first_guesses(shape, self._gpu),
            bucket_tokens=self._bucket_tokens(shape),
            warnings=tuple(warnings),
        )

    def shipped_table(self) -> str:
        return json.dumps(shipped.shipped_files())

    def layer_notes(self, layer: Shape) -> str:
        return self.sglang.untuned(moe_shape(layer).layer()).to_json()

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        stages = (stage,) if stage else (1, 2)
        precompile(moe_shape(shape), pairs.config_of(candidate), device.arch, stages)

    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> float:
        self.sglang.await_builds()
        return super().check(shape, candidate, thorough=thorough)

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        self.sglang.await_builds()
        return super().time(shape, candidate, count)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        shape, pair, sglang = moe_shape(shape), pairs.config_of(candidate), self.sglang
        if 0 < pairs.scale_block(shape) < max(e["BLOCK_SIZE_K"] for e in pairs.entries_of(pair)):
            raise InvalidCandidate("its BLOCK_SIZE_K is above the weights' block")
        with sglang.forcing(pair), invalid_if_triton_refuses():
            yield Launcher(
                partial(sglang.fused_experts, shape), partial(sglang.without_down, shape)
            )

    def arrange(self, shape: Shape, weights: MoeWeights) -> LoadedWeights:
        self.sglang.forget_weights()
        return sglang_weights(moe_shape(shape), weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        layer = moe_shape(shape).layer()
        is_split = finer_block(layer) != layer.quant_block
        return self._split_numerics(layer) if is_split else super().numerics(shape, candidate)

    def _engine_version(self) -> str:
        return f"sglang={self.sglang.version}"

    def _bucket(self, shape: MoeShape) -> range:
        untuned = self.sglang.untuned(shape.layer())
        return bucket(
            shape.token, LARGEST_BATCH, {*TOKENS, *untuned.shipped_tokens}, untuned.borders
        )

    def _bucket_tokens(self, shape: MoeShape) -> tuple[int, ...]:
        """The ends of the counts that use this shape's pair, and those halfway to a far end."""
        served, token = self._bucket(shape), shape.token
        ends = {served[0], served[-1]}
        halfway = {math.isqrt(token * end) for end in ends if abs(end - token) >= NARROW_BUCKET}
        # The ends come first, since they turn most challengers down.
        return *sorted(ends - {token}, reverse=True), *sorted(halfway)

    def _specialisation(self, shape: MoeShape, block_m: int) -> Hashable:
        return tuple(
            specialisation(shape, block_m, self._arch, stage, down_tma=down_tma)
            for stage in (1, 2)
            for down_tma in (False, True)
        )

    def _list_groups(self, shape: MoeShape) -> list[Group]:
        return groups_of(shape, self._arch, self._shared_memory)

    def _first_guesses(self, shape: MoeShape, gpu: Device) -> tuple[Candidate, ...]:
        """Similar layers' pairs, and the roofline's best with and without TMA."""
        guesses = [on_grid(pair, shape, self._arch) for pair in shipped.borrowed(shape, gpu.name)]
        for has_tma, family in FAMILIES.items() if self._has_roofline else ():
            for best in fastest([g for g in self._groups(shape) if g.family == family], 1):
                guesses.append(pairs.config_of(best) | {pairs.TMA: has_tma})
        return tuple(dict.fromkeys(map(pairs.candidate_of, guesses)))

    @cached_property
    def _gpu(self) -> Device:
        return self.device()

    def _make_split_numerics(self, layer: MoeShape) -> Numerics:
        def quantise(rows: Tensor) -> Tensor:
            block = math.gcd(layer.quant_block, rows.size(1))
            return round_activations(rows, "fp8_block", torch_dtype(layer.q_dtype_a), block)

        return Numerics(quantise, torch_dtype(layer.dtype))
