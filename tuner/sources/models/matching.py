"""Works out from a logged key or file name how a server split a model over its ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from moetune.kernels.backends.logs import MissingFile
from moetune.kernels.engines import ENGINES, ONLINE, Checkpoint
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import ACTIVATION_COLUMNS, MoeShape, counted, q_types_by_block
from moetune.kernels.specs import FORMATS
from moetune.tuner.sources.logs import ServerLog
from moetune.tuner.sources.models.experts import Experts
from moetune.tuner.sources.models.ranks import Model, described, share_of
from moetune.tuner.sources.options import Notice, ShapeOptions, silent

# Engines pad a width to a multiple of one of these.
ALIGNMENTS = (1, 32, 64, 128, 256)
MOST_WIDTH_SHARDS = 128
# Unless --ep is given, more redundant experts than this share are taken for another model's.
MOST_REDUNDANT = 0.25


class Split(NamedTuple):
    """A split over ranks. The logging rank has `routed` experts, and `surplus` are redundant."""

    tp: int
    ep: int
    routed: int
    shared: int
    surplus: int


class Fit(NamedTuple):
    """A model's layer on the rank that wrote a line, before any padding."""

    model: Model
    experts: Experts
    split: Split
    layer: MoeShape
    checkpoint: Checkpoint

    def __str__(self) -> str:
        tp, ep, _, _, surplus = self.split
        redundant = f" with {counted(surplus, 'redundant expert')}" if surplus else ""
        return (
            f"is {self.model.source} at tp {tp} and ep {ep}{redundant}, "
            f"where a rank has {described(self.layer)}"
        )


def for_key(
    key: MoeShape, log: ServerLog, models: Sequence[Model], given: ShapeOptions
) -> list[Fit]:
    """The layers that lead to a whole key: one model's, which differ only in their clamps."""
    both_ways = log.engine is None or ENGINES[log.engine].splits_both_ways
    fits_width = partial(_pads_to, key.inter_dim, ALIGNMENTS)
    fits = []
    for model, experts in _kinds_of_layer(models):
        whole = experts.routed
        if not _pads_to(key.model_dim, ALIGNMENTS, whole.model_dim):
            continue
        splits = _splits(experts, key.expert, fits_width, given, both_ways=both_ways)
        # Under expert parallelism, a dummy slot may have been added or taken away.
        splits = [s for s in splits if abs(whole.topk + s.shared - key.topk) <= (s.ep > 1)]
        if splits:
            quant = _quant_behind(key, model, experts)
            quantised = model.quantised(whole, quant, silent)
            fits.append(_fit(model, experts, _likeliest(splits, log), quantised, quant))
    fits = [fit for fit in fits if fit.layer.act_type == key.act_type] or fits
    if _states_constants(key):
        fits = [fit for fit in fits if fit.layer.act == key.act] or fits
    return [fit for fit in fits if fit.model is fits[0].model and fit.split == fits[0].split]


def as_called(key: MoeShape, fit: Fit) -> MoeShape:
    """A logged key, with the workload and the clamp that the model gives it."""
    layer, extra = fit.layer, fit.layer.topk - key.topk
    call = replace(key, ep=layer.ep, shared_experts=layer.shared_experts, extra_routes=extra)
    if _states_constants(key):
        return call
    if layer.act_type == key.act_type:
        return call.with_act(layer.act)
    return replace(call, swiglu_limit=layer.act.limit or 0.0)


def for_file(
    file: MissingFile, log: ServerLog, models: Sequence[Model], given: ShapeOptions, notice: Notice
) -> list[Fit]:
    """Each layer of the models for which the engine looks for `file`."""
    engine = ENGINES.get(file.engine.lower())
    both_ways = bool(given.ep) or engine is None or engine.splits_both_ways
    fits = []
    for model, experts in _kinds_of_layer(models):
        quant = _quant_for(file, model, experts, given.quant)
        is_online = model.checkpoint(quant).method == ONLINE

        def fits_width(width: int, is_online: bool = is_online) -> bool:
            # A shard that ends inside a block is padded, unless smaller blocks fit it.
            is_padded = file.block and (is_online or width % 32)
            return _pads_to(file.inter_dim, [file.block if is_padded else 1], width)

        splits = _splits(experts, file.expert, fits_width, given, both_ways=both_ways)
        if not splits:
            continue
        if given.quant and given.quant not in file.quants:
            reason = f"{given.quant} contradicts the log, whose {file} has {file.quant_words}"
            raise InputError(reason, "quant")
        if quant != given.quant:
            own = _own_quant(model, experts) or "another format"
            notice(
                f"{model.source}: is in {own}, but the log has {file.quant_words}; tuning {quant}"
            )
        whole = _in_blocks(model.quantised(experts.routed, quant, silent), file.block)
        fits.append(_fit(model, experts, _likeliest(splits, log), whole, quant))
    return fits


def mismatch(file: MissingFile, models: Sequence[Model], given: ShapeOptions) -> str:
    """Why `for_file` found nothing."""
    if not models:
        return (
            f"{file.engine}'s line gives {file} but not the hidden size or top-k; "
            "name the model beside the log"
        )
    named = [f"{name} {ranks}" for name, ranks in (("tp", given.tp), ("ep", given.ep)) if ranks]
    where = " and ".join(named) or f"any split that {file.engine} makes"
    fused = " with a fused shared expert" if given.fuse_shared else ""
    layers = list(_kinds_of_layer(models))[:4]
    sizes = "; ".join(
        f"{model.source} has {experts.routed.expert} experts of width {experts.routed.inter_dim}"
        for model, experts in layers
    )
    exact, free = partial(_pads_to, file.inter_dim, [1]), ShapeOptions()
    others = [
        s for _, each in layers for s in _splits(each, file.expert, exact, free, both_ways=True)
    ]
    hint = f". --tp {others[0].tp} --ep {others[0].ep} would match" if others else ""
    return f"{file.engine}'s {file} does not match the model at {where}{fused}: {sizes}{hint}"


def _splits(
    experts: Experts,
    held: int,
    fits_width: Callable[[int], bool],
    given: ShapeOptions,
    *,
    both_ways: bool,
) -> list[Split]:
    """The splits that leave a rank `held` experts of a fitting width, the likeliest first."""
    whole = experts.routed
    fusable = 0 if experts.unfusable else experts.shared
    divisors = (n for n in range(1, MOST_WIDTH_SHARDS + 1) if whole.inter_dim % n == 0)
    shardings = [shards for shards in divisors if fits_width(whole.inter_dim // shards)]
    found = [
        Split(ep * shards, ep, held - shared, shared, surplus)
        for shared in {True: {fusable}, False: {0}, None: {0, fusable}}[given.fuse_shared]
        for ep, surplus in _rank_counts(whole.expert, held - shared, given)
        for shards in shardings
        if given.tp in (None, ep * shards) and (both_ways or 1 in (ep, shards))
        # Only an engine that splits both ways copies experts without splitting them.
        if both_ways or ep > 1 or not surplus
    ]

    def strangeness(split: Split) -> tuple[int, ...]:
        is_exact = split.routed * split.ep == whole.expert
        # Servers run on a power of two of GPUs, or on whole nodes of eight.
        is_usual = split.tp.bit_count() == 1 or split.tp % 8 == 0
        # More shards mean more padding, and people choose round numbers of redundant experts.
        shards, roundness = split.tp // split.ep, split.surplus & -split.surplus
        oddities = (split.surplus > 0, split.tp.bit_count(), -roundness, split.shared)
        return not is_exact, not is_usual, shards, *oddities

    return sorted(found, key=strangeness)


def _likeliest(splits: Sequence[Split], log: ServerLog) -> Split:
    return next((split for split in splits if log.ranks.allows(split.ep)), splits[0])


def _states_constants(key: MoeShape) -> bool:
    return any(getattr(key, column) for column in ACTIVATION_COLUMNS)


def _rank_counts(experts: int, routed: int, given: ShapeOptions) -> Iterator[tuple[int, int]]:
    """Each expert-parallel size at which a rank holds `routed`, with its redundant experts."""
    if routed < 1:
        return
    allowance = experts if given.ep or given.tp else int(experts * MOST_REDUNDANT)
    fewest, most = max(experts // (routed + 1), 1), min((experts + allowance) // routed + 1, 4096)
    for ep in [given.ep] if given.ep else range(fewest, max(most, min(experts, 4096)) + 1):
        surplus = routed * ep - experts
        is_usual = bool(given.ep or given.tp) or ep.bit_count() == 1 or ep % 8 == 0
        if given.redundant_experts is not None and surplus == given.redundant_experts:
            yield ep, surplus
        elif given.redundant_experts:
            continue
        elif abs(surplus) < ep and (not surplus or is_usual or ep < 8):
            yield ep, 0  # Some ranks may hold one expert more than others.
        elif 0 < surplus <= allowance and is_usual and given.redundant_experts is None:
            yield ep, surplus


def _fit(model: Model, experts: Experts, split: Split, whole: MoeShape, quant: str | None) -> Fit:
    layer = share_of(whole, split.routed, split.tp, split.ep, split.shared)
    return Fit(model, experts, split, layer, model.checkpoint(quant))


def _kinds_of_layer(models: Sequence[Model]) -> Iterator[tuple[Model, Experts]]:
    return ((model, experts) for model in models for experts in (*model.experts, *model.drafts))


def _pads_to(padded: int, alignments: Sequence[int], width: int) -> bool:
    return any(width + -width % alignment == padded for alignment in alignments)


def _own_quant(model: Model, experts: Experts) -> str | None:
    try:
        return model.quantised(experts.routed, None, silent).quant
    except InputError:
        return None


def _quant_for(file: MissingFile, model: Model, experts: Experts, given: str | None) -> str | None:
    """The format to tune, or None for the checkpoint's. A server may quantise as it loads."""
    return given or (None if _own_quant(model, experts) in file.quants else file.quants[0])


def _quant_behind(key: MoeShape, model: Model, experts: Experts) -> str | None:
    """A key's format, or None if it has the checkpoint's weights, whatever its activations."""
    own, logged = _own_quant(model, experts) or "", key.quant or "bf16"
    both_mxfp4 = key.format.mxfp4 and own in FORMATS and FORMATS[own].mxfp4
    return None if own == logged or both_mxfp4 else logged


def _in_blocks(layer: MoeShape, block: int) -> MoeShape:
    """`layer` in the block that a file's name gives, if that is another than its own."""
    q_types = q_types_by_block(layer.quant) if layer.quant else {}
    is_other = block in q_types and block not in (0, layer.format.usual_block)
    return replace(layer, q_type=q_types[block]) if is_other else layer
