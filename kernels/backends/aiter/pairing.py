"""AITER's kernels in groups, within which any first stage goes with any second."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from moetune.kernels.backends.aiter import dispatch, kernel_lists, limits, names, rows
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.kernel_lists import Kernel
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Group, Option
from moetune.kernels.shapes import FP4, PER_1X128, MoeShape

_SECOND_STAGES = {
    Family.CK: (Family.CK, Family.FLYDSL),
    Family.ASM: (Family.CK,),
    Family.FLYDSL: (Family.FLYDSL, Family.FLYDSL_V2, Family.CK, Family.CKTILE, Family.OPUS),
    Family.MXMOE: (Family.MXMOE, Family.FLYDSL_V2),
    Family.OPUS: (Family.OPUS, Family.FLYDSL, Family.FLYDSL_V2),
}
_KSPLITS = range(2, 9)
# With more row tiles than this, AITER builds a FlyDSL stage 2 as a persistent kernel.
_PERSISTENT_ABOVE = 256
# Features that a name spells as a word with a number, with their values where it does not.
_NUMBERED_WORDS = {"w": 1, "kb": 1, "kw": 1, "xcd": 0, "v": 0, "pf": 0, "occ": 0}
_FLAG_WORDS = (
    "reduce", "scatter", "persist", "go", "fp4", "fp8", "ps", "vs", "flat", "cshuffle", "f16in",
    "hpf",
)  # fmt: skip


def stock_groups(aiter: Aiter, shape: MoeShape, kernels: Sequence[Kernel]) -> list[Group]:
    """The groups that the pairing rules allow. The dispatcher may not honour them all."""
    groups = [*_paired(shape, kernels)]
    if shape.q_type == PER_1X128 and any(kernel.family is Family.CK for kernel in kernels):
        split = [*_paired(shape, kernel_lists.ck_kernels(aiter, shape, split=True))]
        groups += [replace(group, ksplit=k) for k in _ksplits(shape, 128) for group in split]
        if dispatch.reads_nt(aiter):
            groups += _non_temporal(shape, groups)
    if shape.q_dtype_w == FP4 and shape.quant != "mxfp4_a8":
        # The dispatcher fixes CK-tile's block_m, so it honours at most one of these sizes.
        stages = tuple((Option(label, {}, "cktile"),) for label in names.CKTILE_LABELS)
        groups += [
            Group(Family.CKTILE.value, block_m, stages, ksplit)
            for ksplit in _ksplits(shape, 256)
            for block_m in kernel_lists.BLOCK_SIZES[:3]
        ]
    return groups


def patched_groups(
    aiter: Aiter, shape: MoeShape, kernels: Sequence[Kernel], stock: Sequence[Group], policy: int
) -> list[Group]:
    """What `aiter_patch` adds to the `stock` groups. The engine sorts by `policy`, unless 0."""
    if limits.has_own_table(shape):  # The patch reads only the ordinary table.
        return []
    added = [] if dispatch.reads_nt(aiter) else _non_temporal(shape, stock)
    extra = [*kernel_lists.extra_tiles(aiter, kernels)] if shape.quant == "mxfp4" else []
    for group in stock:
        tiles = _options(shape, (kernel for kernel in extra if kernel.block_m == group.block_m))
        if tiles and group.family.endswith("+flydsl"):
            added.append(replace(group, stages=(group.stages[0], tiles)))
    for group in [] if policy else [*stock, *added]:
        sorted_for = tuple(
            replace(
                option,
                features={**option.features, rows.DISPATCH_POLICY: own},
                params=(*option.params, (rows.DISPATCH_POLICY, own)),
            )
            for option in group.stages[0]
            if not rows.sorts_itself(group.candidate(option))
            for own in rows.DISPATCH_POLICIES[1:]
        )
        if sorted_for:
            added.append(replace(group, stages=(sorted_for, *group.stages[1:])))
    return [replace(group, stock=False) for group in added]


def _non_temporal(shape: MoeShape, groups: Sequence[Group]) -> list[Group]:
    """Twins with non-temporal loads. Only CK's block-scaled kernels read that flag."""
    reading = [group for group in groups if shape.q_type == PER_1X128 and group.family == "ck+ck"]
    return [replace(group, use_non_temporal_load=True) for group in reading]


def _paired(shape: MoeShape, kernels: Iterable[Kernel]) -> Iterator[Group]:
    lists: dict[tuple[int, Family, int, bool], list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        lists[kernel.stage, kernel.family, kernel.block_m, kernel.by_expert].append(kernel)
    for (stage, family, block_m, by_expert), first in lists.items():
        if stage != 1:
            continue
        options = _options(shape, first)
        if family in (Family.ASM_ONE_STAGE, Family.WHOLE_LAYER):
            yield Group(family.value, block_m, (options,))
        for partner in _SECOND_STAGES.get(family, ()):
            second = lists.get((2, partner, block_m, by_expert), [])
            if family is Family.MXMOE:  # Its scales are laid out for whole blocks.
                second = [kernel for kernel in second if _tile_m(kernel) == block_m]
            if second:
                stages = (options, _options(shape, second))
                yield Group(f"{family.value}+{partner.value}", block_m, stages)


def _options(shape: MoeShape, kernels: Iterable[Kernel]) -> tuple[Option, ...]:
    return tuple(Option(k.name, _features(k), _compile_key(shape, k), k.params) for k in kernels)


def _features(kernel: Kernel) -> dict[str, float]:
    name = names.parse(kernel.name)
    if name is None:
        return {}
    features: dict[str, float] = dict(zip(("tile_m", "tile_n", "tile_k"), name.tile, strict=False))
    features |= {word: name.number(word, absent) for word, absent in _NUMBERED_WORDS.items()}
    features |= {word: int(word in name.words) for word in _FLAG_WORDS}
    on_by_default = kernel.family is Family.FLYDSL and kernel.stage == 1
    features["nt"] = int("nt" in name.words or name.number("bnt", 2 if on_by_default else 0) == 2)
    return features


def _compile_key(shape: MoeShape, kernel: Kernel) -> str:
    if kernel.family in names.FLYDSL_FAMILIES:
        return f"{kernel.name} {kernel.by_expert} {_token_regime(shape, kernel)} {shape.layer()!r}"
    if kernel.family is Family.CK:  # One module holds every tile of both stages.
        module = (shape.quant, shape.dtype, shape.activation, shape.doweight_stage1)
        return f"ck {module} {'Splitk' in kernel.name} {limits.has_own_table(shape)}"
    return kernel.family.value


def _token_regime(shape: MoeShape, kernel: Kernel) -> int:
    """A number that is equal for token counts at which a FlyDSL name gives the same binary."""
    if kernel.family is Family.WHOLE_LAYER:  # It has kernels of its own for one token.
        return shape.token == 1
    if kernel.family is not Family.FLYDSL or kernel.stage == 1 or "_persist" in kernel.name:
        return 0
    sorted_rows = shape.token * shape.topk + shape.global_experts * kernel.block_m
    return sorted_rows > _PERSISTENT_ABOVE * (_tile_m(kernel) or kernel.block_m)


def _tile_m(kernel: Kernel) -> int | None:
    name = names.parse(kernel.name)
    return name.tile[0] if name and name.tile else None


def _ksplits(shape: MoeShape, k_tile: int) -> list[int]:
    return [ksplit for ksplit in _KSPLITS if shape.model_dim % (ksplit * k_tile) == 0]
