"""What `whole_model` runs in each entrant's process. Each holds one real vLLM engine."""

import gc
import os
import random
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from statistics import median
from unittest.mock import patch

from tests.bench import seeded_models

BATCHES, PROMPT = (1, 8, 32, 128), 32
# The first and last steps fill and drain vLLM's pipeline, and are not timed.
STEPS, UNTIMED_STEPS = 16, 4
# A shorter prefill would time Python's launches, and not the GPU.
PREFILL_PROMPTS, PREFILL_PROMPT = 4, 4096
MOST_TOKENS = PREFILL_PROMPTS * PREFILL_PROMPT
SCORED_PROMPTS, SCORED_STEPS = (8, 32, 128, 128, 128, 128), 8
# The prefill's keys and values take at most 32 MiB of this.
KV_BYTES_PER_LAYER = 40 * 2**20

llm = None
compiled_at_start = 0


def answer_calls(connection, environment, log):
    """Runs each function that the parent sends, and replies with its result and its error."""
    os.setpgid(0, 0)  # The parent can then end this process's compilers with it.
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    for name in [name for name in os.environ if name.startswith("MOETUNE_")]:
        del os.environ[name]
    os.environ.update(seeded_models.OFFLINE, VLLM_ENABLE_V1_MULTIPROCESSING="0", **environment)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))


def start(folder, layers, distinct_layers):
    """Starts the engine in vLLM's default mode, and says what it runs and how big it is."""
    global llm, compiled_at_start
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(loader, model, config):
        seeded_models.fill(model.named_parameters(), layers)

    DummyModelLoader.load_weights, started = load_weights, time.perf_counter()
    with sharing_experts(distinct_layers) if distinct_layers else nullcontext():
        llm = LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=2 * PREFILL_PROMPT,
            max_num_batched_tokens=MOST_TOKENS,
            max_num_seqs=max(BATCHES),
            enable_prefix_caching=False,
            kv_cache_memory_bytes=layers * KV_BYTES_PER_LAYER,
            # Given the cache's size, vLLM only checks that this share is free at the start.
            gpu_memory_utilization=0.02,
        )
    start_up_s, compiled_at_start = time.perf_counter() - started, _compiled()
    weights = llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]
    kernels = (runner.routed_experts.quant_method.moe_kernel for runner in _runners())
    return {
        "experts": "+".join(sorted({type(kernel.fused_experts).__name__ for kernel in kernels})),
        "loaded_gib": round(weights / 2**30, 2),
        "start_up_s": round(start_up_s, 1),
    }


@contextmanager
def sharing_experts(distinct):
    """In a model loaded inside, layer i holds the expert tensors of layer i mod `distinct`.

    They are shared from the moment that a layer is built, so the full model is never in memory.
    vLLM lays weights out in place, so each layer has a copy of its own during that step.
    """
    from vllm.model_executor.layers.fused_moe import MoERunner
    from vllm.model_executor.model_loader import utils

    layers, laid_out = [], []
    build, loading_context = MoERunner.__init__, utils.device_loading_context

    def share(layer):
        _point_to(layers[layers.index(layer) % distinct], layer)

    def build_and_share(runner, *args, **kwargs):
        build(runner, *args, **kwargs)
        if not laid_out:  # Later layers are the plug-in's own, and no part of the model.
            layers.append(runner.routed_experts)
            share(runner.routed_experts)

    @contextmanager
    def with_own_copy(module, device):
        is_shared = module in layers
        if is_shared:
            laid_out.append(module)
            for parameter in _expert_parameters(module).values():
                parameter.data = parameter.data.clone()
        with loading_context(module, device):
            yield module
        if is_shared:
            share(module)

    with (
        patch.object(MoERunner, "__init__", build_and_share),
        patch.object(utils, "device_loading_context", with_own_copy),
    ):
        yield
    if laid_out != layers:
        raise RuntimeError("vLLM did not lay out each layer once and in order, as sharing needs")


def _point_to(source, layer):
    for name, parameter in _expert_parameters(layer).items():
        parameter.data = getattr(source, name).data
    for prefix in ("w13", "w2"):
        # Stock gpt-oss reads its weights and scales through triton_kernels' wrappers.
        if (weight := getattr(layer, f"{prefix}_weight_triton", None)) is not None:
            scale = getattr(layer.quant_method, f"{prefix}_precision_config").weight_scale
            weight.storage.data = getattr(source, f"{prefix}_weight").data
            scale.storage.data = getattr(source, f"{prefix}_weight_scale").data


def _expert_parameters(layer):
    named = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in named if name.startswith(("w13_", "w2_"))}


def score_twice():
    """The log-probabilities of the prompts and of the decoded tokens, from two equal runs."""
    runs = [_score(), _score()]
    time_round(seed=-1, steps=1)  # Sampling has kernels of its own to compile.
    _release_activations()
    return runs


def _score():
    draw, prompted, decoded = random.Random(0), [], []
    # The largest batch goes first, so that the others reuse its memory.
    for count, length in ((PREFILL_PROMPTS, PREFILL_PROMPT), *((n, PROMPT) for n in BATCHES)):
        prompts = _prompts(draw, count, length)
        for output in _generate(prompts, max_tokens=SCORED_STEPS, temperature=0, logprobs=0):
            [text] = output.outputs
            steps = zip(text.token_ids, text.logprobs, strict=True)
            decoded += [(token, scores[token].logprob) for token, scores in steps]
    for length in SCORED_PROMPTS:
        [output] = _generate(_prompts(draw, 1, length), max_tokens=1, prompt_logprobs=0)
        prompted += [next(iter(at.values())).logprob for at in output.prompt_logprobs[1:]]
    return {"prompt": prompted, "decode": decoded}


def time_round(seed, steps=STEPS):
    """Milliseconds for one long prefill, and for a decode step at each batch size."""
    draw = random.Random(seed)
    times = {"prefill": time_prefill(seed)}
    for batch in BATCHES:
        times[f"decode_{batch}"], times[f"host_{batch}"] = _time_decode(draw, batch, steps)
    return times


def time_prefill(seed):
    prompts = _prompts(random.Random(seed), PREFILL_PROMPTS, PREFILL_PROMPT)
    started = time.perf_counter()
    _generate(prompts, max_tokens=1)
    return 1e3 * (time.perf_counter() - started)


def _time_decode(draw, batch, steps):
    """The median step, and the part of it in which the host works and does not wait for the GPU.

    A step takes a few milliseconds, so one stall of the host would swamp a mean.
    """
    core = llm.llm_engine.engine_core.engine_core
    wait, waits = core._wait_for_output, []

    def noted_wait(future):
        started, output = time.perf_counter(), wait(future)
        waits.append((started, time.perf_counter()))
        return output

    with patch.object(core, "_wait_for_output", noted_wait):
        _generate(_prompts(draw, batch, PROMPT), max_tokens=steps + 2 * UNTIMED_STEPS + 1)
    timed = list(pairwise(waits[-UNTIMED_STEPS - steps - 1 : -UNTIMED_STEPS]))
    step = median(end - last_end for (_, last_end), (_, end) in timed)
    host = median(start - last_end for (_, last_end), (start, _) in timed)
    return 1e3 * step, 1e3 * host


def finish():
    """The memory that timing took, and how many of our kernels have compiled since start-up."""
    import torch

    reserved = torch.cuda.memory_reserved()
    if "MOETUNE_VLLM" in os.environ:
        if not compiled_at_start:
            raise RuntimeError("no compiled kernel of ours was found, so none can be counted")
        with torch.inference_mode():
            _run_every_kind_of_batch(_runners()[0])
    _release_activations()
    late = _compiled() - compiled_at_start
    return {"reserved_gib": round(reserved / 2**30, 2), "late_compiles": late}


def _run_every_kind_of_batch(runner):
    """The gate and the shared experts are left out, since vLLM compiles theirs for each size."""
    import torch
    from vllm.forward_context import set_forward_context

    sizes = runner.moe_config
    x = torch.randn(MOST_TOKENS, sizes.hidden_dim, dtype=sizes.in_dtype, device=sizes.device)
    logits_dtype = getattr(runner.gate, "out_dtype", None) or x.dtype
    logits = x[:, : sizes.num_experts].to(logits_dtype).contiguous()
    padding = x.new_zeros(MOST_TOKENS, dtype=torch.bool)
    with (
        patch.multiple(runner, gate=None, _shared_experts=None),
        set_forward_context(None, llm.llm_engine.vllm_config, is_padding=padding),
    ):
        for tokens in (*range(MOST_TOKENS, 520, -331), *range(min(520, MOST_TOKENS), 0, -1)):
            runner._forward_impl(x[:tokens], logits[:tokens], None)


def _release_activations():
    """Leaves the GPU idle, and gives the neighbours the memory that the next call can retake."""
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _prompts(draw, count, length):
    words = range(min(100_000, llm.llm_engine.model_config.get_vocab_size()))
    return [{"prompt_token_ids": draw.choices(words, k=length)} for _ in range(count)]


def _generate(prompts, **sampling):
    from vllm import SamplingParams

    settings = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
    return llm.generate(prompts, settings, use_tqdm=False)


def _runners():
    from vllm.model_executor.layers.fused_moe import MoERunner

    [modules] = llm.apply_model(lambda model: list(model.modules()))
    return [module for module in modules if isinstance(module, MoERunner)]


def _compiled():
    """How many binaries of moetune's kernels this process holds."""
    from moetune.kernels.ops.launch import Kernel

    modules = [module for name, module in sys.modules.items() if name.startswith("moetune.")]
    members = (member for module in modules for member in vars(module).values())
    kernels = {each for each in members if isinstance(each, Kernel)}
    caches = (cache for kernel in kernels for cache in kernel.function.device_caches.values())
    return sum(len(binaries) for binaries, *_ in caches)
