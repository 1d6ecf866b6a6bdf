"""The server's options under which the plug-in serves.

The self-check sees one call of one layer, and so cannot see what these options do. Each list
names what is known to be harmless, so that anything new in vLLM is refused.
"""

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moetune.kernels.engines.common.plugin import refuse_any, require_defaults
from moetune.kernels.runtime.tensors import HALVES

# These hand over unquantised tokens in a plain list.
ALL_TO_ALLS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_v2")
# These read a checkpoint. Others bring weights that a server has laid out for its own kernels.
LOAD_FORMATS = (
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt",
    "runai_streamer", "safetensors",
)  # fmt: skip
# The fields that we read, or that do not bear on the experts. Any other must have its default.
MOE_FIELDS = (
    "num_experts", "num_local_experts", "num_logical_experts", "experts_per_token",
    "hidden_dim", "hidden_dim_unpadded", "intermediate_size", "intermediate_size_per_partition",
    "intermediate_size_per_partition_unpadded", "intermediate_pad", "tp_shard_with_padding",
    "activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "has_bias",
    "activation_situ_beta", "activation_situ_linear_beta", "qat_activation_key",
    "device", "in_dtype", "router_logits_dtype", "max_num_tokens", "max_capture_size",
    "routing_method", "has_hash_routing", "require_decomposed_backend",
    "require_partial_expert_execution", "require_routing_replay_capture",
    "moe_parallel_config", "elastic_ep_max_dp_size", "skip_final_all_reduce",
    "shared_expert_prefix",
)  # fmt: skip
PARALLEL_FIELDS = (
    "tp_size", "pcp_size", "dp_size", "ep_size", "sp_size",
    "tp_rank", "pcp_rank", "dp_rank", "ep_rank", "use_ep", "all2all_backend", "enable_eplb",
)  # fmt: skip
KERNEL_FIELDS = (
    "ir_op_priority", "enable_flashinfer_autotune", "enable_flashinfer_mm_encoder_autotune",
    "enable_rocm_segmented_attn_autotune", "enable_rocm_aiter_gemm_warmup", "amd_kernels",
    "enable_cutedsl_warmup", "enable_jit_warmup", "deepep_v2_do_cpu_sync", "moe_backend",
    "step5_attention_backend", "sparse_indexer_topk_backend", "flashinfer_sparse_mla_kernel",
    "linear_backend", "linear_backend_per_quant", "rdna_hybrid_w4a16_prefill_dequant",
    "b12x_moe_uncompressed_scales",
)  # fmt: skip


def require_plain_deployment(server: VllmConfig, config: FusedMoEConfig) -> None:
    """Raises Unsupported if an option has vLLM use a layer in a way that we do not follow."""
    parallel, load_format = config.moe_parallel_config, server.load_config.load_format
    exchanges = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    refusals = {
        f"--moe-backend {config.moe_backend} was asked for": config.moe_backend != "auto",
        "LoRA is enabled": config.is_lora_enabled,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "elastic expert parallelism is enabled": server.parallel_config.enable_elastic_ep,
        f"--load-format {load_format} may bring weights in another kernel's layout": (
            load_format not in LOAD_FORMATS
        ),
        "model sharing copies weights between servers in their kernels' layout": (
            getattr(server, "model_share_config", None) is not None
        ),
        "weight transfer may write into the weights as vLLM's own kernels lay them out": (
            server.weight_transfer_config is not None
        ),
        f"the all-to-all backend {parallel.all2all_backend} has a format of its own": (
            exchanges and parallel.all2all_backend not in ALL_TO_ALLS
        ),
        f"the activations are {config.in_dtype}": config.in_dtype not in HALVES,
        "additional_config is no dict, so the compile cache cannot be keyed": (
            not isinstance(server.additional_config, dict)
        ),
    }
    refuse_any(refusals)
    require_defaults(config, MOE_FIELDS)
    require_defaults(parallel, PARALLEL_FIELDS)
    require_defaults(server.kernel_config, KERNEL_FIELDS)
