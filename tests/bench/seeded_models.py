"""Public models' configs, and seeded weights that make a fault in their experts show."""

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
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Part of one rank of DeepSeek-V3 at TP8, without its all-reduce.
DEEPSEEK_V3_RANK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "moe_intermediate_size": 256,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 16384,
    "max_position_embeddings": 16384,
    "num_nextn_predict_layers": 0,
    "quantization_config": BLOCK_FP8,
}
# The first twelve layers of Gemma 4 26B-A4B's language model.
GEMMA_4_LAYERS = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "head_dim": 256,
    "sliding_window": 1024,
    "vocab_size": 262144,
    # With tied random weights, a token would always be followed by itself.
    "tie_word_embeddings": False,
}
# Qwen's own FP8 checkpoint keeps its routers in bf16.
QWEN3_GATES = [f"model.layers.{n}.mlp.gate" for n in range(QWEN3_30B["num_hidden_layers"])]
MODELS = {
    "gpt-oss-20b": GPT_OSS_20B,
    "qwen3-30b-fp8": {
        **QWEN3_30B,
        "quantization_config": {**BLOCK_FP8, "modules_to_not_convert": QWEN3_GATES},
    },
    # Half its layers, so that two servers fit on one GPU.
    "qwen3-30b-half": {**QWEN3_30B, "num_hidden_layers": 24},
    "deepseek-v3-rank": DEEPSEEK_V3_RANK,
    "gemma-4-layers": GEMMA_4_LAYERS,
}
# The root mean square of MXFP4's sixteen values.
E2M1_RMS = 2.93


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def fill(named_tensors, layers):
    """Seeds every tensor by its name, so that each process gets the same model.

    vLLM's own dummy weights are so small that every token takes the same experts. Here the
    routers are decisive, the activations are far from linear, and the experts together make
    about a quarter of the residual stream.
    """
    import torch

    down = 0.2 / math.sqrt(layers)
    gains = {"w13_": 2, "w2_": down, ".gate.": 2, ".router.": 2, "o_proj": 0.1}
    for name, parameter in named_tensors:
        if parameter.dtype in (torch.int32, torch.int64):
            continue
        torch.manual_seed(zlib.crc32(name.encode()))
        data = parameter.data
        gain = next((gain for part, gain in gains.items() if part in name), 0.45)
        if "weight_scale" in name and data.dtype == torch.uint8:
            exponent = 127 + round(math.log2(gain / E2M1_RMS / math.sqrt(32 * data.size(-1))))
            data.random_(exponent - 1, exponent + 2)
        elif "weight_scale" in name:
            spread = torch.empty_like(data, dtype=torch.float32).uniform_(0.75, 1.25)
            data.copy_(spread * (gain / math.sqrt(128 * data.size(-1))))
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
