"""Checks a config file that an engine did not find against a model, which knows the rest."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.kernels.backends.logs import MissingFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import QUANTS
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice, ShapeOptions


def options_for(
    file: MissingFile, model: Model, experts: Experts, given: ShapeOptions, notice: Notice
) -> ShapeOptions | None:
    """The options under which the engine looks for `file` to run `experts`, if there are any."""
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
        # A server splits by experts or by width. Both at once is more likely another model.
        if ep > 1 and split > 1 and not given.ep:
            continue
        quant = _quant_for(file, model, experts, given.quant, notice)
        return replace(given, tp=ep * split, ep=ep, fuse_shared=bool(shared), quant=quant)
    return None


def mismatch(file: MissingFile, models: Sequence[Model], given: ShapeOptions) -> str:
    """Why `options_for` found nothing."""
    if not models:
        return (
            f"{file.engine}'s line gives {file} but not the hidden size or top-k; "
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
    return f"{file.engine}'s {file} does not match the model at {where}{fused}: {sizes}"


def _quant_for(
    file: MissingFile, model: Model, experts: Experts, given: str | None, notice: Notice
) -> str | None:
    """The server may quantise a 16-bit checkpoint as it loads, so the log has the last word."""
    quants, logged = file.quants, file.quant_words
    if not quants:
        reason = f"the log's {file} has {logged}, which is none of {', '.join(QUANTS)}"
        raise InputError(reason, "quant")
    if given and given not in quants:
        raise InputError(f"{given} contradicts the log, whose {file} has {logged}", "quant")
    own = model.quantised(experts.routed, given, lambda _: None).quant
    if own in quants:
        return given
    notice(f"{model.source}: is in {own}, but the log has {logged}; tuning {quants[0]}")
    return quants[0]
