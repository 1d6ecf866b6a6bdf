"""What `whole_model` runs in each entrant's process. Each holds one real vLLM engine."""

import os
import random
import time
from importlib import import_module
from unittest.mock import patch

from tests.bench import seeded_models

BATCHES, PROMPT = (1, 8, 32, 128), 32
# The first and last steps fill and drain vLLM's pipeline, and are not timed.
STEPS, UNTIMED_STEPS = 32, 4
# A shorter prefill would time Python's launches, and not the GPU.
PREFILL_PROMPTS, PREFILL_PROMPT = 4, 4096
SCORED_PROMPTS = (8, 32, 128, 128, 128, 128)

llm = None
compiled_at_start = 0


def start(environment):
    os.environ.update(seeded_models.OFFLINE, VLLM_ENABLE_V1_MULTIPROCESSING="0", **environment)
    for module in ("vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker"):
        import_module(module)


def load(folder, layers, backend, is_timed):
    """Starts the engine, runs everything once, and says what it runs and how big it is."""
    global llm, compiled_at_start
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda _, model, __: seeded_models.fill(model, layers)
    started = time.perf_counter()
    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=2 * PREFILL_PROMPT,
        max_num_batched_tokens=PREFILL_PROMPTS * PREFILL_PROMPT,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=layers * 40 * 2**20,
        gpu_memory_utilization=0.02,  # only a check at start-up, given the cache's size
        moe_backend=backend,
        enforce_eager=not is_timed,
        compilation_config=seeded_models.graph_options(BATCHES) if is_timed else {"mode": 0},
    )
    start_up_s, compiled_at_start = time.perf_counter() - started, _compiled()
    weights = llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]
    kernels = (runner.routed_experts.quant_method.moe_kernel for runner in _runners())
    found = {
        "experts": "+".join(sorted({type(kernel.fused_experts).__name__ for kernel in kernels})),
        "loaded_gib": round(weights / 2**30, 3),
        "start_up_s": round(start_up_s),
    }
    if is_timed:
        time_round(seed=-1, steps=1)
    return found, logprobs()


def time_round(seed, steps=STEPS):
    """Milliseconds for a decode step at each batch size, and for one long prefill."""
    engine, draw, times = llm.llm_engine, random.Random(seed), {}
    step, ends = engine.step, []

    def noted_step():
        outputs = step()
        ends.append(time.perf_counter())
        return outputs

    for batch in BATCHES:
        with patch.object(engine, "step", noted_step):
            _generate(draw, batch, PROMPT, max_tokens=steps + 2 * UNTIMED_STEPS + 1)
        times[f"decode_{batch}"] = (ends[-UNTIMED_STEPS] - ends[-UNTIMED_STEPS - steps]) / steps
    started = time.perf_counter()
    _generate(draw, PREFILL_PROMPTS, PREFILL_PROMPT, max_tokens=1)
    times["prefill"] = time.perf_counter() - started
    return {name: 1e3 * seconds for name, seconds in times.items()}


def logprobs():
    draw, scored = random.Random(0), []
    for length in SCORED_PROMPTS:
        [output] = _generate(draw, 1, length, max_tokens=1, prompt_logprobs=0)
        scored += [next(iter(at.values())).logprob for at in output.prompt_logprobs[1:]]
    return scored


def late_compiles():
    """Runs a MoE layer at every kind of batch, and counts our compiles since start-up."""
    import torch
    from vllm.forward_context import set_forward_context

    runner, most = _runners()[0], PREFILL_PROMPTS * PREFILL_PROMPT
    x = torch.randn(most, runner.moe_config.hidden_dim, dtype=torch.bfloat16, device="cuda")
    padding = x.new_zeros(most, dtype=torch.bool)
    for tokens in (*range(1, 520), *range(520, most, 331), most):
        logits = x[:tokens, : runner.moe_config.num_experts].contiguous()
        with set_forward_context(None, llm.llm_engine.vllm_config, is_padding=padding):
            runner._forward_impl(x[:tokens], logits, None)
    return _compiled() - compiled_at_start


def planted_faults():
    """The log-probabilities with gate and up swapped, and with the down bias dropped."""
    layers, found = [runner.routed_experts for runner in _runners()], {}
    _swap_gate_and_up(layers)
    found["swapped"] = logprobs()
    _swap_gate_and_up(layers)
    if hasattr(layers[0], "w2_bias"):
        for layer in layers:
            layer.w2_bias.data.zero_()
        found["no_bias"] = logprobs()
    return found


def _swap_gate_and_up(layers):
    import torch

    for layer in layers:
        for name, parameter in layer.named_parameters():
            if name.startswith("w13_"):
                rows = 2 if parameter.dtype == torch.int32 else 1  # arranged MXFP4
                data = (
                    parameter.data.view(torch.uint8) if parameter.itemsize == 1 else parameter.data
                )
                data.copy_(data.roll(data.size(rows) // 2, rows))


def _generate(draw, count, length, **sampling):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": draw.choices(range(100_000), k=length)} for _ in range(count)]
    settings = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
    return llm.generate(prompts, settings, use_tqdm=False)


def _runners():
    from vllm.model_executor.layers.fused_moe import MoERunner

    return llm.apply_model(lambda model: [m for m in model.modules() if isinstance(m, MoERunner)])[
        0
    ]


def _compiled():
    from moetune.kernels.moe import layer
    from moetune.kernels.router import launch

    kernels = [
        v for name, v in {**vars(layer), **vars(launch)}.items() if name.endswith("_kernel")
    ]
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())
