"""Stock SGLang's Triton MoE, with the configs that it picks itself, as a sweep's peer."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.engines.common.peer import Call, StockPeer
from moetune.kernels.engines.sglang.backend import DIALECT
from moetune.kernels.engines.sglang.backend.installed import InstalledSglang
from moetune.kernels.engines.sglang.backend.weights import sglang_weights
from moetune.kernels.errors import MoetuneError
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import MoeShape, Shape


class SglangPeer(StockPeer):
    title = "SGLang"
    prefix = "sglang:"
    # On the other formats, stock SGLang runs kernels such as Marlin.
    quants = ("bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor", "int8_token")

    def may_run(self, shape: Shape) -> bool:
        """A fused shared expert is an ordinary one here. With AITER on, Triton is not stock."""
        if not isinstance(shape, MoeShape) or DIALECT.refusal(shape):
            return False
        uses_aiter = os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "true")
        return not uses_aiter and super().may_run(replace(shape, shared_experts=0))

    @cached_property
    def _sglang(self) -> InstalledSglang:
        return InstalledSglang()

    def _find_name(self, shape: MoeShape) -> str | None:
        try:
            self._sglang.require_layer(shape)
        except MoetuneError:  # An SGLang that cannot run the layer is no reason to stop a sweep.
            return None
        return "triton"

    def _load(self, shape: MoeShape) -> MoeWeights:
        self._sglang.forget_weights()
        self._sglang.start_builds(shape.layer())
        self._sglang.await_builds()
        return super()._load(shape)

    def _loaded_copy(self, shape: MoeShape, plain: MoeWeights) -> LoadedWeights:
        return sglang_weights(shape, plain)

    def _bind(
        self, shape: MoeShape, copies: list[LoadedWeights], cycle: Sequence[MoeInputs]
    ) -> list[Call]:
        calls = zip(copies, cycle, strict=True)
        return [partial(self._sglang.fused_experts, shape, *call) for call in calls]
