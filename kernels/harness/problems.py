"""Test problems: seeded weights and inputs for a shape, and a check of the output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moetune.kernels.harness.accuracy import check_gate, check_output, check_routes
from moetune.kernels.quant import Scales, quantize_weight, scale_size
from moetune.kernels.quant.w8a8 import FP8_BLOCK
from moetune.kernels.reference import MoeInputs, MoeWeights, Numerics, moe_reference, router_scores
from moetune.kernels.shapes import MoeShape, RouterShape, Shape
from moetune.kernels.specs import FORMATS

# Weights are drawn this many values at a time, which bounds their fp32 temporaries.
CHUNK_VALUES = 2**24
ROUTER_ALPHA = 0.75
SCALE_DTYPES = {"fp32": torch.float32, "e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}
# Most per-tensor FP8 checkpoints fix their activations' scale. Under this one, none of ours clip.
STATIC_ACTIVATION_SCALE = 0.25
# Inputs grow no further than this to reach a clamp, so that products stay within fp16's range.
LARGEST_GAIN = 32.0
BIAS_SIZE = 0.25


class Routes(Enum):
    """How a test case routes its tokens. `SATURATED` routes equally, and has large inputs."""

    EQUAL = "equal routing weights"  # No expert is light enough to be dropped unseen.
    UNEQUAL = "unequal routing weights"
    LOPSIDED = "lopsided routing"
    SATURATED = "inputs that reach the activation's clamp"


class RouterWeights(NamedTuple):
    expert_ground: Tensor | None
    alpha: float


class RouterInputs(NamedTuple):
    logits: Tensor
    hidden: Tensor | None


def saturating_gain(shape: Shape) -> float | None:
    """The size of inputs of which a third project beyond the activation's clamp, if it has one.

    Inputs of size 1 never reach a limit such as 10, so they would pass a kernel that ignores it.
    """
    if not isinstance(shape, MoeShape):
        return None
    bounds = [each for each in (shape.act.limit, shape.act.gate_cap, shape.act.up_cap) if each]
    return min(max(bounds), LARGEST_GAIN) if bounds else None


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


class Problem(ABC):
    """Makes the data of one layer. Creating one allocates nothing."""

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def weights(self) -> Any: ...

    @abstractmethod
    def inputs(self, token: int, routing: Routes, seed: int = 0) -> Any: ...

    @abstractmethod
    def timing_inputs(self, token: int, count: int) -> list[Any]:
        """The calls that a timing cycles through."""

    @abstractmethod
    def outline(self, token: int) -> tuple[Any, Any]:
        """Weights and inputs with no values, to compile with on the meta device."""

    @abstractmethod
    def judge(self, weights: Any, inputs: Any, numerics: Numerics) -> Callable[[Any], float]:
        """A function that gives an output's error, or raises WrongResult."""

    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def working_bytes(self, token: int) -> int:
        """A bound on what inputs, workspaces and the reference take."""

    def _empty(self, dtype: torch.dtype, *size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def _normal(self, seed: int) -> Callable[..., Tensor]:
        # The meta device has no generator, and draws no values.
        generator = torch.Generator(self.device.replace("meta", "cpu")).manual_seed(seed)
        return lambda *size: torch.randn(size, generator=generator, device=self.device)


class MoeProblem(Problem):
    def __init__(self, shape: MoeShape, device: str) -> None:
        super().__init__(device)
        self.shape = shape
        self.format = shape.format
        self.w1_rows = shape.inter_dim * (1 + shape.use_g1u1)

    def weights(self) -> MoeWeights:
        shape = self.shape
        w1, w1_scale = self._weight(self.w1_rows, shape.model_dim, stage=1)
        w2, w2_scale = self._weight(shape.model_dim, shape.inter_dim, stage=2)
        return MoeWeights(self.format.name, w1, w2, w1_scale, w2_scale)

    def with_biases(self, weights: MoeWeights) -> MoeWeights:
        """The weights with an fp32 bias for each projection, which is zero in the padding."""
        shape, normal = self.shape, self._normal(seed=-3)
        gate_up = normal(shape.expert, self.w1_rows // shape.inter_dim, shape.inter_dim)
        gate_up[..., shape.inter_dim - shape.intermediate_pad :] = 0
        down = normal(shape.expert, shape.model_dim)
        down[:, shape.model_dim - shape.hidden_pad :] = 0
        return weights._replace(w1_bias=BIAS_SIZE * gate_up.flatten(1), w2_bias=BIAS_SIZE * down)

    def inputs(self, token: int, routing: Routes, seed: int = 0) -> MoeInputs:
        normal = self._normal(seed)
        x = normal(token, self.shape.model_dim)
        if routing is Routes.SATURATED:
            x, routing = x * (saturating_gain(self.shape) or 1), Routes.EQUAL
        x = x.to(torch_dtype(self.shape.dtype))
        if self.shape.hidden_pad:
            x[:, -self.shape.hidden_pad :] = 0
        return MoeInputs(x, *self._routes(token, routing, normal), self._expert_map())

    def timing_inputs(self, token: int, count: int) -> list[MoeInputs]:
        first, normal = self.inputs(token, Routes.UNEQUAL), self._normal(seed=1)
        routes = [self._routes(token, Routes.UNEQUAL, normal) for _ in range(count)]
        return [first._replace(topk_weights=weights, topk_ids=ids) for weights, ids in routes]

    def outline(self, token: int) -> tuple[MoeWeights, MoeInputs]:
        shape = self.shape
        w1, w1_scale = self._weight_outline(self.w1_rows, shape.model_dim)
        w2, w2_scale = self._weight_outline(shape.model_dim, shape.inter_dim)
        inputs = MoeInputs(
            self._empty(torch_dtype(shape.dtype), token, shape.model_dim),
            self._empty(torch.float32, token, shape.routes),
            self._empty(torch.int32, token, shape.routes),
            self._empty(torch.int32, shape.global_experts) if shape.ep > 1 else None,
        )
        return MoeWeights(self.format.name, w1, w2, w1_scale, w2_scale), inputs

    def judge(
        self, weights: MoeWeights, inputs: MoeInputs, numerics: Numerics
    ) -> Callable[[Tensor], float]:
        reference = partial(
            moe_reference,
            weights,
            activation=self.shape.act,
            doweight_stage1=bool(self.shape.doweight_stage1),
            block=self.shape.quant_block,
        )
        expected, quantise = reference(inputs, numerics=numerics), numerics.quantise
        check = partial(
            check_output,
            expected=expected,
            sum_error=numerics.sum_error,
            padding=self.shape.hidden_pad,
        )
        if quantise is None:
            return check

        @cache  # Most outputs pass without it.
        def unrounded() -> Tensor:
            x = inputs.x if numerics.own_input_rounding else quantise(inputs.x)
            return reference(inputs._replace(x=x), numerics=Numerics())

        return partial(check, unrounded=unrounded)

    def weight_bytes(self) -> int:
        shape, size = self.shape, self.format.bits / 8
        if self.format.four_bit:
            scale_bytes = 2 + shape.zero_points / 2 if self.format.weights == "int4" else 1
            size += scale_bytes / (shape.quant_block or shape.model_dim)
        return int(shape.expert * shape.model_dim * (self.w1_rows + shape.inter_dim) * size)

    def working_bytes(self, token: int) -> int:
        shape = self.shape
        drawing = 32 * self._chunk_experts(self.w1_rows * shape.model_dim) * self.w1_rows
        per_token = shape.routes * 8 * (shape.model_dim + 2 * self.w1_rows) + 40 * shape.model_dim
        return drawing * shape.model_dim + token * (per_token + 16 * shape.global_experts)

    def _chunk_experts(self, values_each: int) -> int:
        return min(max(CHUNK_VALUES // values_each, 1), self.shape.expert)

    def _weight(
        self, rows: int, columns: int, stage: int
    ) -> tuple[Tensor, Tensor | Scales | None]:
        shape, normal = self.shape, self._normal(seed=-stage)
        dtype = torch.uint8 if self.format.four_bit else torch_dtype(shape.q_dtype_w)
        quantize = partial(quantize_weight, zero_points=bool(shape.zero_points))
        step, chunks = self._chunk_experts(rows * columns), []
        for first in range(0, shape.expert, step):
            count = min(step, shape.expert - first)
            # Blocks differ in magnitude, so that a misread scale shows.
            gain = normal(count, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)).tanh() / 4 + 1
            gain = gain.repeat_interleave(FP8_BLOCK, 1)[:, :rows] * columns**-0.5
            gain = gain.repeat_interleave(FP8_BLOCK, 2)[..., :columns]
            drawn = self._with_zero_padding(normal(count, rows, columns).mul_(gain), stage == 1)
            chunks.append(quantize(drawn, self.format.name, dtype, shape.quant_block))
        values, scales = zip(*chunks, strict=True)
        return torch.cat(values), _joined(scales)

    def _weight_outline(self, rows: int, columns: int) -> tuple[Tensor, Tensor | Scales | None]:
        shape = self.shape
        size = scale_size(self.format.name, rows, columns, shape.quant_block)
        if self.format.four_bit:
            weight = self._empty(torch.uint8, shape.expert, rows, columns // 2)
        else:
            weight = self._empty(torch_dtype(shape.q_dtype_w), shape.expert, rows, columns)
        if size is None:
            return weight, None
        blocks = self._empty(SCALE_DTYPES[self.format.scale_dtype], shape.expert, *size)
        if "global_scale" in self.format.extras:
            global_scale = self._empty(torch.float32, shape.expert, 1, 1)
            return weight, Scales(blocks, global_scale=global_scale)
        if shape.zero_points and "zero_points" in self.format.extras:
            return weight, Scales(blocks, self._empty(torch.uint8, *blocks.shape))
        return weight, blocks

    def _with_zero_padding(self, weight: Tensor, is_w1: bool) -> Tensor:
        """Zeroes the layer's padding, as in a model, since engines may skip it."""
        shape = self.shape
        by_inter = weight.unflatten(1, (-1, shape.inter_dim)) if is_w1 else weight.mT
        by_inter[..., shape.inter_dim - shape.intermediate_pad :, :] = 0
        by_inter[..., shape.model_dim - shape.hidden_pad :] = 0
        return weight

    def _routes(
        self, token: int, routing: Routes, normal: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        shape, shared = self.shape, self.shape.shared_experts
        routed = shape.global_experts - shared
        scores = normal(token, routed)
        if routing is Routes.LOPSIDED:
            scores -= 3 * torch.arange(1, routed + 1, device=self.device).log()
        elif routing is Routes.EQUAL:
            scores[0, 0] += 100  # Under expert parallelism, this rank gets some work.
        ids = scores.topk(shape.routes - shared).indices
        always = torch.arange(routed, routed + shared, device=self.device).expand(token, -1)
        weights = torch.cat([normal(*ids.shape).softmax(-1), torch.ones_like(always)], dim=1)
        if routing is Routes.EQUAL:
            weights.fill_(0.5)
        return weights, torch.cat([ids, always], dim=1).int()

    def _expert_map(self) -> Tensor | None:
        """The map of a rank that holds the first routed experts, and the shared ones."""
        shape = self.shape
        if shape.ep == 1:
            return None
        local = torch.arange(shape.expert, dtype=torch.int32, device=self.device)
        routed = shape.expert - shape.shared_experts
        elsewhere = local.new_full((shape.global_experts - shape.expert,), -1)
        return torch.cat([local[:routed], elsewhere, local[routed:]])


class RouterProblem(Problem):
    def __init__(self, shape: RouterShape, device: str) -> None:
        super().__init__(device)
        self.shape, self.dtype = shape, torch_dtype(shape.dtype)

    def weights(self) -> RouterWeights:
        shape = self.shape
        if not shape.grounded:
            return RouterWeights(None, ROUTER_ALPHA)
        ground = self._normal(seed=-1)(shape.expert, shape.model_dim) * shape.model_dim**-0.5
        return RouterWeights(ground.to(self.dtype), ROUTER_ALPHA)

    def inputs(self, token: int, routing: Routes, seed: int = 0) -> RouterInputs:
        shape, normal = self.shape, self._normal(seed)
        logits = normal(token, shape.expert)
        if routing is Routes.LOPSIDED:
            logits[:, : max(shape.expert // 2 - shape.topk, 0)] = -torch.inf
        hidden = normal(token, shape.model_dim).to(self.dtype) if shape.grounded else None
        return RouterInputs(logits.to(self.dtype), hidden)

    def timing_inputs(self, token: int, count: int) -> list[RouterInputs]:
        return [self.inputs(token, Routes.UNEQUAL, seed) for seed in range(count)]

    def outline(self, token: int) -> tuple[RouterWeights, RouterInputs]:
        shape = self.shape
        ground, hidden = (
            self._empty(self.dtype, rows, shape.model_dim) if shape.grounded else None
            for rows in (shape.expert, token)
        )
        logits = self._empty(self.dtype, token, shape.expert)
        return RouterWeights(ground, ROUTER_ALPHA), RouterInputs(logits, hidden)

    def judge(
        self, weights: RouterWeights, inputs: RouterInputs, numerics: Numerics
    ) -> Callable[[tuple[Tensor, Tensor]], float]:
        return lambda out: check_routes(*out, *inputs, *weights)

    def weight_bytes(self) -> int:
        shape = self.shape
        return bool(shape.grounded) * shape.expert * shape.model_dim * self.dtype.itemsize

    def working_bytes(self, token: int) -> int:
        shape = self.shape
        width = 64 * bool(shape.grounded) * shape.model_dim + 96 * shape.expert
        return token * width + 8 * self.weight_bytes()


class GateProblem(RouterProblem):
    """A gate reads only the hidden states and the ground."""

    def inputs(self, token: int, routing: Routes, seed: int = 0) -> RouterInputs:
        logits, hidden = super().inputs(token, routing, seed)
        assert hidden is not None
        if routing is Routes.LOPSIDED:
            hidden = hidden[:1] + hidden / 8
        return RouterInputs(logits, hidden)

    def judge(
        self, weights: RouterWeights, inputs: RouterInputs, numerics: Numerics
    ) -> Callable[[Any], float]:
        zeros = torch.zeros_like(inputs.logits)
        return partial(check_gate, expected=router_scores(zeros, inputs.hidden, weights[0], 1.0))


def as_checkpointed(weights: MoeWeights, shape: Shape) -> MoeWeights:
    """The weights with the scales that checkpoints have: INT4's in 16 bits, and static FP8's."""
    format = FORMATS[weights.quant]

    def held(scale: Tensor | Scales | None) -> Tensor | Scales | None:
        if scale is None:
            return None
        scales = Scales.of(scale)
        if format.weights == "int4":
            return scales._replace(blocks=scales.blocks.to(torch_dtype(shape.dtype)))
        if "input_scale" in format.extras:
            static = scales.blocks.new_full((1,), STATIC_ACTIVATION_SCALE)
            return scales._replace(input_scale=static)
        return scale

    return weights._replace(w1_scale=held(weights.w1_scale), w2_scale=held(weights.w2_scale))


def copied(value: Any) -> Any:
    """A deep copy of a tensor, or of a named tuple of tensors."""
    if isinstance(value, tuple):
        return value._make(map(copied, value))  # type: ignore[attr-defined]
    return value.clone() if torch.is_tensor(value) else value


def _joined(chunks: Sequence[Any]) -> Any:
    """Concatenates the scales of consecutive chunks of experts."""
    if isinstance(chunks[0], Scales):
        return Scales(*map(_joined, zip(*chunks, strict=True)))
    return None if chunks[0] is None else torch.cat(list(chunks))


def problem_for(shape: Shape, device: str) -> Problem:
    if isinstance(shape, MoeShape):
        return MoeProblem(shape, device)
    return (GateProblem if shape.is_gate else RouterProblem)(shape, device)
