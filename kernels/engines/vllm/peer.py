"""Times the experts class that stock vLLM picks for a layer, so that a sweep can compare."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.harness.timing import Clock, GraphClock, Stopwatch, WallClock
from moetune.kernels.reference import MoeInputs, MoeWeights, moe_reference
from moetune.kernels.results import Timing
from moetune.kernels.shapes import MoeShape, Shape

PREFIX = "vllm:"
QUANTS = (
    *("bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor"),
    *("int8_token", "int4_w", "int8_w", "mxfp4_w", "nvfp4_w"),
)
# Other kernels round differently. This only shows that the peer computes the same layer.
ERROR_LIMIT = 0.15
# The peer loads only where this many copies of the weights fit beside the sweep's own.
SPARE_COPIES = 4


def is_peer(candidate: Candidate) -> bool:
    return candidate.kernel_name1.startswith(PREFIX)


def may_have_peer(shape: Shape) -> bool:
    """Whether vLLM is installed and has such layers. Naming the peer then imports it."""
    if not isinstance(shape, MoeShape) or shape.shared_experts or shape.doweight_stage1:
        return False
    return shape.quant in QUANTS and find_spec("vllm") is not None


class StockPeer:
    """Stock vLLM's kernels as a sweep's peer. It keeps one layer's weights and one graph.

    `moe_backend` is vLLM's option of that name.
    """

    def __init__(self, device: str = "cuda", moe_backend: str = "auto") -> None:
        self._device, self._moe_backend = device, moe_backend
        self._layer: Shape | None = None
        self._copies: list[Any] = []
        self._timed: tuple[Shape, Stopwatch, object] | None = None
        self._name = cache(self._find_name)

    def candidate(self, shape: Shape) -> Candidate | None:
        """The class's name as a candidate, or None where vLLM is absent or has no such layer."""
        name = self._name(shape.layer()) if may_have_peer(shape) else None
        return Candidate(PREFIX + name) if name else None

    def time(self, shape: Shape, count: int) -> list[Timing]:
        """`count` timings, on the weights and routings that the sweep's own kernels get."""
        assert isinstance(shape, MoeShape)
        try:
            if self._timed is None or self._timed[0] != shape:
                # vLLM may move its workspace for a new size, which spoils any older graph.
                self._timed = None
                problem = MoeProblem(shape, self._device)
                calls = self.calls(shape, problem.timing_inputs(shape.token, self._clock.cycle))
                # A graph holds addresses, not tensors, so the calls must outlive it.
                self._timed = shape, self._clock.stopwatch(calls), calls
            return [Timing(self._timed[1]()) for _ in range(count)]
        except Exception as error:  # vLLM's kernels and compilers raise errors of every kind
            raise InvalidCandidate(f"vLLM's own kernels failed: {error!r:.400}") from error

    def calls(self, shape: MoeShape, cycle: Sequence[MoeInputs]) -> list[Callable[[], Tensor]]:
        """The layer's call for each of the inputs. Raises if it computes another layer."""
        from vllm.utils.flashinfer import autotune

        plain = None if shape.layer() == self._layer else self._load(shape)
        copies = [self._copies[index % len(self._copies)] for index in range(len(cycle))]
        calls: list[Callable[[], Tensor]] = [
            partial(_as_served, layer.server_config, shape.token, _call(layer, inputs))
            for layer, inputs in zip(copies, cycle, strict=True)
        ]
        if "flashinfer" in copies[0].quant_method.experts_cls.__module__:
            with autotune():  # as a server does when it starts
                calls[0]()
        if plain is not None:
            _require_same_layer(calls[0](), shape, plain, cycle[0])
            self._layer = shape.layer()
        return calls

    def _find_name(self, shape: MoeShape) -> str | None:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        try:
            return self._build(shape, "meta").quant_method.experts_cls.__name__
        except Exception:  # a vLLM that cannot build the layer is no reason to stop a sweep
            return None

    def _build(self, shape: MoeShape, device: str) -> Any:
        from vllm.config import set_current_vllm_config

        from moetune.kernels.engines.vllm import stock

        config = stock.server_config(self._device, expert_parallel=shape.ep > 1)
        config.kernel_config.moe_backend = self._moe_backend
        with set_current_vllm_config(config), torch.device(device):
            unsplit = replace(shape, expert=shape.global_experts, ep=1)
            layer = stock.build_layer(unsplit, ranks=shape.ep).routed_experts
        layer.server_config = config
        return layer

    def _load(self, shape: MoeShape) -> MoeWeights:
        from vllm.config import set_current_vllm_config
        from vllm.v1.worker import workspace

        from moetune.kernels.engines.vllm import stock

        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device(self._device))
        self._layer, self._copies = None, []
        problem = MoeProblem(shape, self._device)
        if self._device == "cuda":
            torch.cuda.empty_cache()
            if torch.cuda.mem_get_info()[0] < SPARE_COPIES * problem.weight_bytes():
                raise MemoryError("its weights would leave the sweep too little memory")
        plain = problem.weights()
        # Weights that fit in the cache are copied, so that a cycle's calls do not warm it.
        wanted = -(-3 * self._clock.cache_bytes // problem.weight_bytes())
        for _ in range(min(max(wanted, 1), self._clock.cycle)):
            layer = self._build(shape, self._device)
            with set_current_vllm_config(layer.server_config):
                stock.load_weights(layer, plain)
            self._copies.append(layer)
        return plain

    @cached_property
    def _clock(self) -> Clock:
        return GraphClock() if self._device == "cuda" else WallClock()


def _as_served(config: Any, tokens: int, call: Callable[[], Tensor]) -> Tensor:
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_current_vllm_config(config), set_forward_context(None, config, tokens):
        return call()


def _call(layer: Any, inputs: MoeInputs) -> Callable[[], Tensor]:
    x = F.pad(inputs.x, (0, layer.hidden_size - inputs.x.size(1)))
    if not layer.quant_method.is_monolithic:
        return partial(layer.forward_modular, x, inputs.topk_weights, inputs.topk_ids)
    # Such a class routes as it sorts, so it gets logits that lead to the same choices.
    logits = inputs.topk_weights.new_full((len(x), layer.global_num_experts), -100)
    logits.scatter_(1, inputs.topk_ids.long(), inputs.topk_weights.log())
    return partial(layer.forward_monolithic, x, logits.to(x.dtype))


def _require_same_layer(
    out: Tensor, shape: MoeShape, plain: MoeWeights, inputs: MoeInputs
) -> None:
    expected = moe_reference(plain, inputs, activation=shape.act, block=shape.quant_block)
    if not (out[:, : shape.model_dim] - expected).norm() <= ERROR_LIMIT * expected.norm():
        raise ValueError("their output is not the reference's")
