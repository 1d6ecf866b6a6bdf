"""Checks a config file that vLLM did not find against a model, which knows the rest."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import QUANTS
from moetune.tuner.sources.logs import MissingFile
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions

# The quantisations that a file name's `dtype` and `block_shape` stand for, the likeliest first.
_QUANTS_OF_FILE = {
    (None, False): ("bf16", "fp16", "int8_token", "mxfp4", "mxfp4_a8", "mxfp4_w"),
    ("fp8_w8a8", False): ("fp8_tensor", "fp8_token"),
    ("fp8_w8a8", True): ("fp8_block",),
    ("int8_w8a8", False): ("int8_token",),
}


def options_for(
    file: MissingFile, model: Model, experts: Experts, given: ShapeOptions, notice: Notice
) -> ShapeOptions | None:
    """The options under which vLLM looks for `file` to run `experts`, if there are any."""
    whole = experts.routed
    fusable = 0 if experts.unfusable else experts.shared
    for shared in (fusable,) if given.fuse_shared else (0, fusable):
        routed = file.expert - shared
        if min(routed, file.inter_dim) < 1:
            continue
        if whole.expert % routed or whole.inter_dim % file.inter_dim:
            continue
        ep, split = whole.expert // routed, whole.inter_dim // file.inter_dim
        if (given.ep or ep, given.tp or ep * split) != (ep, ep * split):
            continue
        # vLLM splits by experts or by width. Both at once is more likely another model.
        if ep > 1 and split > 1 and not given.ep:
            continue
        quant = _quant_for(file, model, experts, given.quant, notice)
        return replace(given, tp=ep * split, ep=ep, fuse_shared=bool(shared), quant=quant)
    return None


def mismatch(file: MissingFile, models: Sequence[Model], given: ShapeOptions) -> str:
    """Why `options_for` found nothing."""
    if not models:
        return (
            f"vLLM's line gives {file} but not the hidden size or top-k; "
            "name the model beside the log"
        )
    splits = [f"{name} {ranks}" for name, ranks in (("tp", given.tp), ("ep", given.ep)) if ranks]
    where = " and ".join(splits) or "any tp or ep"
    fused = " with a fused shared expert" * given.fuse_shared
    sizes = "; ".join(
        f"{model.source} has {experts.routed.expert} experts of width {experts.routed.inter_dim}"
        for model in models
        for experts in model.experts[:4]
    )
    return f"vLLM's {file} does not match the model at {where}{fused}: {sizes}"


def _quant_for(
    file: MissingFile, model: Model, experts: Experts, given: str | None, notice: Notice
) -> str | None:
    """The server may quantise a 16-bit checkpoint as it loads, so the log has the last word."""
    quants = _QUANTS_OF_FILE.get((file.dtype, file.is_blocked))
    logged = (file.dtype or "no dtype") + " in blocks" * file.is_blocked
    if quants is None:
        reason = f"the log's {file} has {logged}, which is none of {', '.join(QUANTS)}"
        raise InputError(reason, "quant")
    if file.is_per_channel:
        quants = tuple(quant for quant in quants if quant.endswith("_token")) or quants
    if given and given not in quants:
        raise InputError(f"{given} contradicts the log, whose {file} has {logged}", "quant")
    own = model.quantised(experts.routed, given, lambda _: None).quant
    if own in quants:
        return given
    notice(f"{model.source}: is in {own}, but the log has {logged}; tuning {quants[0]}")
    return quants[0]
