"""What configs call each number, and the few facts that no key states."""

import re
from dataclasses import dataclass

# Where multimodal models keep their language model, and where some keep their MoE keys.
LANGUAGE_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
MOE_SECTIONS = ("ffn_config", "moe", "moe_config")

HIDDEN_SIZE = ("hidden_size", "d_model", "n_embd", "dim")
LATENT_SIZE = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
EXPERTS = (
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
    "moe_num_experts",
    "num_routed_experts",
    "num_moe_experts",
)
# A plain `top_k` is a sampling setting.
TOPK = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
    "moe_router_topk",
    "n_activated_experts",
)
EXPERT_WIDTH = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "moe_ffn_hidden_size",
    "expert_hidden_dim",
    "moe_inter_dim",
    "ffn_config.ffn_hidden_size",
)
# The experts' width in Mixtral and its kin, and the dense MLP's in models with a key above.
MLP_WIDTH = ("intermediate_size", "hidden_dim")
DENSE_WIDTH = (
    "dense_intermediate_size",
    "intermediate_size_mlp",
    "prefix_dense_intermediate_size",
)
LEADING_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks")
SIGNS_OF_DENSE_LAYERS = (
    "n_routed_experts",
    *LEADING_DENSE_LAYERS,
    "decoder_sparse_step",
    "moe_layer_start_index",
    "moe_layers_enum",
    "enable_moe_block",
)
SHARED_EXPERTS = (
    "n_shared_experts",
    "num_shared_experts",
    "num_shared_expert",
    "moe_num_shared_experts",
)
SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)
# The sizes that may be listed layer by layer, each with its several keys.
SIZES = (EXPERTS, TOPK, EXPERT_WIDTH, MLP_WIDTH, SHARED_EXPERTS, SHARED_WIDTH)
PER_LAYER = tuple(key for keys in SIZES for key in keys)
# The prefixes of the sizes that a checkpoint's own draft model, for speculation, has anew.
DRAFT_PREFIXES = ("dspark_", "mtp_")
MOE_SWITCHES = ("enable_moe_block", "use_moe", "is_moe")
DTYPE = ("dtype", "torch_dtype")

# The most specific first: Gemma's configs can hold a stale `hidden_act` too.
ACTIVATION = (
    "mlp_hidden_act",
    "hidden_activation",
    "ffn_act_fn",
    "hidden_act",
    "activation_function",
    "activation_func",
)
ACTIVATION_NAMES = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu", "geglu"), "gelu"),
    **dict.fromkeys(("gelu_tanh", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "swigluoai": "swiglu",
    "situ": "situv2",
    "relu2": "relu2",
}
# The clamps that are listed layer by layer: the routed experts', and the shared one's.
LISTED_LIMIT = ("swiglu_limits", "expert_swiglu_limit_list")
SHARED_LIMIT = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
# Inkling 2 names no activation, and this key makes it SiTU.
GATE_SOFTCAP = "mlp_gate_softcap"
# The keys for each field of an Activation.
ACTIVATION_CONSTANTS = {
    "limit": (*LISTED_LIMIT, "swiglu_limit"),
    "alpha": ("swiglu_alpha",),
    "up_offset": ("swiglu_beta",),
    "gate_cap": ("activation_situ_beta", GATE_SOFTCAP),
    "up_cap": ("activation_situ_linear_beta", "mlp_up_softcap"),
}
USUAL_BLOCKS = ("mlp", "block_sparse_moe")


@dataclass(frozen=True)
class Family:
    """What a family's code fixes.

    `mlp_width` says whose width `intermediate_size` is. `gate_and_up` is the key that may give
    the two projections' width together. With `clamps_last`, a limit applies after SiLU.
    `limit` holds where a config has no key for one. `blocks` are the modules that may hold the
    experts. With `has_own_kernels`, the engines run the experts on kernels that read no table.
    """

    activation: str | None = None
    is_gated: bool = True
    clamps_last: bool = False
    weights_input: bool = False
    shared_experts: int = 0
    shared_width: tuple[str, ...] = SHARED_WIDTH
    mlp_width: str | None = None
    gate_and_up: tuple[str, ...] = ()
    limit: float | None = None
    blocks: tuple[str, ...] = USUAL_BLOCKS
    has_own_kernels: bool = False


# By the start of `model_type` or `architectures`, as `folded` spells it. The first match counts.
FAMILIES = {
    "gptoss": Family("swiglu"),
    "minimaxm3": Family("swiglu"),
    "grok": Family("gelu"),
    "llama4": Family(weights_input=True, shared_experts=1, blocks=("feed_forward",)),
    "hyv4": Family(limit=10.0),
    "inkling2": Family(mlp_width="experts", has_own_kernels=True),
    "deepseekv4": Family(mlp_width="dense", blocks=("ffn", "mlp")),
    "nemotronh": Family("relu2", is_gated=False, mlp_width="dense", blocks=("mixer",)),
    "step": Family(clamps_last=True, mlp_width="dense", blocks=("moe",)),
    "bailing": Family(clamps_last=True, mlp_width="dense"),
    "hunyuan": Family(shared_experts=1, shared_width=MLP_WIDTH),
    "zaya": Family(gate_and_up=("ffn_hidden_size_list", "ffn_hidden_size")),
    **dict.fromkeys(("gemma", "diffusiongemma"), Family("gelu_tanh", mlp_width="dense")),
    **dict.fromkeys(("nemotron", "ergo"), Family("relu2", is_gated=False, mlp_width="dense")),
    **dict.fromkeys(("jamba", "lfm2"), Family(blocks=("feed_forward",))),
    **dict.fromkeys(("cohere", "inkling"), Family(mlp_width="experts")),
    "kimi": Family(mlp_width="dense"),
    **dict.fromkeys(
        ("deepseek", "qwen", "glm", "ernie"), Family(mlp_width="dense", blocks=("mlp",))
    ),
}


def folded(model: str) -> str:
    """A model's type or class, without case or punctuation."""
    return re.sub(r"[\W_]+", "", model[:100].lower())


def family_of(model: str) -> Family | None:
    return next((FAMILIES[name] for name in FAMILIES if folded(model).startswith(name)), None)
