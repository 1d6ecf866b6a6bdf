"""The ladder's layers and token counts, and the routings that it times them on."""

from dataclasses import replace
from functools import partial
from statistics import mean

import torch

from moetune.kernels.harness.problems import (
    STATIC_ACTIVATION_SCALE,
    MoeProblem,
    Routes,
    torch_dtype,
)
from moetune.kernels.reference import Numerics
from moetune.kernels.shapes import GELU_TANH, SWIGLU, MoeShape


def layer_shape(model_dim, inter_dim, experts, topk, quant="bf16", **fields):
    return MoeShape(1, model_dim, inter_dim, experts, topk, **fields).with_quant(quant)


qwen3_30b = partial(layer_shape, 2048, 768, 128, 8)
r1 = partial(layer_shape, 7168, topk=9, quant="mxfp4_w", shared_experts=1)
gpt_oss = partial(layer_shape, 2880, topk=4, quant="mxfp4_w", act_type=SWIGLU)
v4_flash = partial(layer_shape, 4096, topk=6, quant="mxfp4_w", swiglu_limit=10.0)
gemma4 = partial(layer_shape, 2816, experts=128, topk=8, act_type=GELU_TANH)

TOKENS = (1, 16, 128, 512, 4096)
DECODE_TOKENS = (1, 8, 32, 128)
HELD_OUT_TOKENS = (1, 3, 24, 72, 200, 900, 3000, 8192)
SUITES = {
    "main": [
        ("Qwen3-30B-A3B", qwen3_30b(), TOKENS),
        ("Mixtral-8x7B TP2", layer_shape(4096, 7168, 8, 2), TOKENS),
        ("DeepSeek-V3 TP8", layer_shape(7168, 256, 256, 8, "fp8_block"), TOKENS),
        ("DeepSeek-R1 257x256", r1(256, 257), (16, 128, 512)),
        ("DeepSeek-R1 33x512", r1(512, 33), (16, 128, 512)),
        ("DeepSeek-R1 33x2048", r1(2048, 33), (512,)),
    ],
    "prefill": [
        ("Qwen3-30B-A3B", qwen3_30b("fp8_block"), (4096,)),
        ("gpt-oss-20b", gpt_oss(2880, 32), (8192,)),
    ],
    "four_bit": [("Qwen3-30B-A3B", qwen3_30b(quant), TOKENS) for quant in ("int4_w", "nvfp4_w")],
    "mx_activations": [
        ("DeepSeek-R1 33x512", r1(512, 33, quant=quant), (16, 128, 512))
        for quant in ("mxfp4", "mxfp4_a8")
    ],
    "flagships": [
        ("DeepSeek-V4-Flash TP4", v4_flash(512, 256), DECODE_TOKENS),
        ("Gemma 4 26B", gemma4(704), DECODE_TOKENS),
    ],
    "many_narrow": [("Qwen3-Next-80B TP2", layer_shape(2048, 256, 512, 10), (72, 320, 900))],
    # These judge the untuned default, so none may be in its recording or have shipped rows.
    "held_out": [
        ("DeepSeek-V2-Lite", layer_shape(2048, 1408, 64, 6), HELD_OUT_TOKENS),
        ("Phi-3.5-MoE TP4", layer_shape(4096, 1600, 16, 2), HELD_OUT_TOKENS),
        ("OLMoE-1B-7B", layer_shape(2048, 1024, 64, 8, "fp8_block"), HELD_OUT_TOKENS),
        ("dots.llm1", layer_shape(4096, 1408, 128, 6, "fp8_token"), HELD_OUT_TOKENS),
        ("gpt-oss-120b TP4", gpt_oss(768, 128), HELD_OUT_TOKENS),
    ],
    # Other sizes with no shipped rows, at token counts between those above.
    "unseen": [
        (name, layer, (2, 6, 12, 48, 128, 320, 640, 1500))
        for name, layer in {
            "Ling-flash TP4": layer_shape(4096, 256, 256, 8),
            "ERNIE-4.5-21B": layer_shape(2560, 1536, 64, 6),
            "GLM-4.5-Air TP4": layer_shape(4096, 352, 128, 8),
            "DBRX TP8": layer_shape(6144, 1344, 16, 4),
            "Qwen3-Next-80B": layer_shape(2048, 512, 512, 10, "fp8_block"),
            "Hunyuan-A13B TP4": layer_shape(4096, 768, 64, 8, "fp8_tensor"),
            "Qwen1.5-MoE": layer_shape(2048, 1408, 60, 4, "fp8_token"),
            "LFM2-8B-A1B": layer_shape(2048, 1792, 32, 4, "int4_w"),
        }.items()
    ],
}

# An expert's popularity is its rank to the power of minus this.
ZIPF_EXPONENTS = {"uniform": 0.0, "zipf": 1.0}
# A sweep draws its routings from seeds 0 and 1.
UNSEEN_SEED = 1000


def as_vllm_runs(layer):
    """The layer as vLLM runs it on Hopper, where a shared expert is one like any other.

    MXFP4's activations stay in 16 bits there.
    """
    if layer.quant in ("mxfp4", "mxfp4_a8"):
        layer = layer.with_quant("mxfp4_w")
    return replace(layer, shared_experts=0)


def our_numerics(layer):
    """How our kernels round on a layer whose weights are `as_checkpointed`."""
    dtype, block = torch_dtype(layer.dtype), layer.quant_block
    return Numerics.of(layer.quant, dtype, block=block, input_scale=STATIC_ACTIVATION_SCALE)


def drawn_inputs(shape, routing, count, device, seed=UNSEEN_SEED):
    """`count` calls' inputs. Each ranks the experts anew, as a model's layers do."""
    first = MoeProblem(shape, device).inputs(shape.token, Routes.UNEQUAL, seed)
    routed = shape.global_experts - shape.shared_experts
    generator = torch.Generator(device).manual_seed(seed)
    shared = torch.arange(routed, shape.global_experts, device=device).expand(shape.token, -1)
    cycle = []
    for _ in range(count):
        ranks = torch.randperm(routed, generator=generator, device=device) + 1.0
        popularity = (ranks ** -ZIPF_EXPONENTS[routing]).expand(shape.token, -1)
        chosen = popularity.multinomial(shape.routes - shape.shared_experts, generator=generator)
        ids = torch.cat([chosen, shared], 1).to(first.topk_ids)
        # They sum to one, since some peers route for themselves, with a softmax.
        weights = torch.randn(ids.shape, generator=generator, device=device).softmax(1)
        cycle.append(first._replace(topk_weights=weights, topk_ids=ids))
    return cycle


def floor_us(shape, cycle, bytes_per_us, bf16_flop_per_us):
    """The longer of reading the chosen experts once, and multiplying at the card's peak."""
    active = mean(inputs.topk_ids.unique().numel() for inputs in cycle)
    weights = MoeProblem(shape, "meta").weight_bytes() * active / shape.expert
    moved = weights + 4 * shape.token * shape.model_dim
    flop = 6 * shape.token * shape.topk * shape.model_dim * shape.inter_dim
    peak = bf16_flop_per_us * (2 if shape.quant.startswith("fp8") else 1)
    return round(max(moved / bytes_per_us, flop / peak), 1)
