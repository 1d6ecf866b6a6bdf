"""The manual's table of model families, and one tiny config from which to build their layers."""

from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"

EXPERTS, TOPK, WIDTH = 8, 2, 256
SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), WIDTH),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("top_k", "num_experts_per_tok"), TOPK),
}
# The families' many names for the same few settings.
CONFIG = {
    **SIZES,
    **dict.fromkeys(("moe_intermediate_size", "expert_hidden_dim", "share_expert_dim"), WIDTH),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), WIDTH),
    **dict.fromkeys(("num_experts_per_token", "moe_top_k", "moe_k", "top_k_experts"), TOPK),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), 1),
    **dict.fromkeys(("n_group", "num_expert_group", "topk_group"), 1),
    **dict.fromkeys(("norm_topk_prob", "norm_expert_weight", "route_norm"), True),
    **dict.fromkeys(("routed_scaling_factor", "moe_router_scaling_factor"), 2.5),
    "moe_shared_expert_intermediate_size": WIDTH,
    "moe_num_experts": EXPERTS,
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-6,
    "use_bias": False,
    "vocab_size": 16,
    "num_hidden_layers": 2,
}


def model_families():
    """Each row's cells by their column's heading, by the family's name."""
    lines = PAGE.read_text().partition("\n| Family |")[2].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name: dict(zip(headings, cells, strict=True)) for name, *cells in rows}


def activation_cell(act):
    return f"`{act.kind}`" + ", clamped" * bool(act.limit)
