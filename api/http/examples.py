"""The examples on `/docs`. They run in order on any database, and change no real result.

The first queues a small CPU sweep under a label of its own. The others act on that sweep alone,
and the last withdraws it. It is promoted to a second label, since a sweep cannot run under a
reviewed one.
"""

LABEL = "docs-example"
PROMOTED_LABEL = "docs-example-reviewed"
SWEEP = f"label:{LABEL}"

_LAYER = {"model_dim": 256, "inter_dim": 128, "expert": 8, "topk": 2}
SWEEP_EXAMPLES = {
    "preset": {"preset": "demo", "backend": "cpu", "budget": 2, "label": LABEL},
    "shapes": {
        "shapes": [{"token": 16, **_LAYER}, {"token": 128, **_LAYER}],
        "backend": "cpu",
        "budget": 10,
        "dry_run": True,
    },
    "routers": {
        "routers": [{"token": 16, "model_dim": 512, "expert": 32}],
        "backend": "cpu",
        "dry_run": True,
    },
    "text": {
        "text": "token,model_dim,inter_dim,expert,topk\n16,256,128,8,2\n",
        "backend": "cpu",
        "dry_run": True,
    },
    "model": {
        "model": {
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        },
        "backend": "cpu",
        "tp": 2,
        "tokens": [1, 16, 128],
        "dry_run": True,
    },
}
TABLE_EXAMPLE = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1,block_m,ksplit,kernelName1,kernelName2,us,run_1stage\n"
    "256,16,7168,256,257,9,ActivationType.Silu,torch.bfloat16,torch.float4_e2m1fn_x2,"
    "torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0,32,0,"
    "flydsl_moe1_afp4_wfp4_bf16_t32x128x256,flydsl_moe2_afp4_wfp4_bf16_t32x128x256_atomic,0,0\n"
)

_PINNED: dict[str, object] = {"label": LABEL}
_WITHOUT_QUERY = """
    launch_sweep cancel_sweep resume_sweep get_report promote_sweep restore_sweep withdraw_sweep
    roll_back list_labels identify_database list_benches
    list_history list_filters list_imports decode_file liveness prometheus_metrics
""".split()  # noqa: SIM905
_FILTERED = """
    list_winners list_exports export_with_notes
    export_tuned_fmoe export_router export_trials export_bundle export_optuna
""".split()  # noqa: SIM905
# Each route's example query, by its name. A route that is not here has no example.
QUERIES: dict[str, dict[str, object]] = {
    **{name: {} for name in _WITHOUT_QUERY},
    **dict.fromkeys(_FILTERED, _PINNED),
    "list_sweeps": {"progress": "false", "limit": 5},
    "get_sweep": {"wait": 5},
    "list_trials": {"limit": 3},
    "best_moe": {"token": 16, **_LAYER, **_PINNED},
    "best_router": {"token": 128, "model_dim": 256, "expert": 8, **_PINNED},
    "diff": {"old": SWEEP, "new": SWEEP},
    "delete_label": {"label": PROMOTED_LABEL},
    "import_file": {"dry_run": "true"},
}
