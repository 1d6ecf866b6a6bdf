"""Three public models' configs, and seeded weights that make a fault in their experts show."""

import json
import math
import zlib

# Keeps vLLM on this machine: no statistics, no downloads, no probe for an outside address.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
MODELS = {
    "gpt-oss-20b": GPT_OSS_20B,
    "qwen3-30b-fp8": {**QWEN3_30B, "quantization_config": BLOCK_FP8},
    "qwen3-30b": QWEN3_30B,
}
# The root mean square of MXFP4's sixteen values.
E2M1_RMS = 2.93


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def graph_options(batches):
    """Decode runs in full CUDA graphs. vLLM 0.35's torch.compile mode needs torch 2.14."""
    sizes = {"cudagraph_capture_sizes": list(batches)} if batches else {}
    return {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **sizes}


def fill(model, layers):
    """Seeds every parameter by its name, so that each process gets the same model.

    vLLM's own dummy weights are so small that every token takes the same experts. Here the
    routers are decisive, the activations are far from linear, and the experts together make
    about a quarter of the residual stream.
    """
    import torch

    down = 0.2 / math.sqrt(layers)
    gains = {"w13_": 2, "w2_": down, ".gate.": 2, ".router.": 2, "o_proj": 0.1}
    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        data = parameter.data
        gain = next((gain for part, gain in gains.items() if part in name), 0.45)
        if "weight_scale" in name and data.dtype == torch.uint8:
            exponent = 127 + round(math.log2(gain / E2M1_RMS / math.sqrt(32 * data.size(-1))))
            data.random_(exponent - 1, exponent + 2)
        elif "weight_scale" in name:
            data.uniform_(0.75, 1.25).mul_(gain / math.sqrt(128 * data.size(-1)))
        elif data.dtype == torch.uint8:
            data.random_(0, 256)
        elif data.dtype == torch.float8_e4m3fn:
            data.copy_(torch.randn_like(data, dtype=torch.bfloat16))
        elif "scale" in name or "norm" in name:
            data.fill_(1)
        elif "embed" in name:
            data.normal_()
        elif name.endswith(("w13_bias", "w2_bias")):
            data.normal_(std=1 if "w13" in name else 2 * down)
        else:
            data.normal_(std=gain / math.sqrt(data.size(-1)) if data.dim() > 1 else 0.01)
