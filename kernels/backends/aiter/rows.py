"""A candidate as the cells that AITER's dispatcher reads, and back."""

from dataclasses import replace
from typing import Any

from moetune.kernels.backends.aiter import limits, names
from moetune.kernels.candidates import Candidate, Params, frozen_params
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_1X128, MoeShape
from moetune.kernels.table import TableRow, flag, whole_number

# Marks the candidate that stands for having no row at all.
HEURISTIC = "heuristic"
# Marks a FlyDSL tile that the patch has to register.
EXTRA_TILE = "extra_tile"
TAG = "_tag"
NON_TEMPORAL = "use_non_temporal_load"
# The column from which newer versions of AITER read that flag themselves.
NT = "nt"
DISPATCH_POLICY = "dispatch_policy"
PATCH_COLUMNS = (NON_TEMPORAL, DISPATCH_POLICY, EXTRA_TILE)
# The one-stage columns and their values. AITER keeps adding modes to `flat`: four so far.
ONE_STAGE_COLUMNS = {"run_1stage": range(2), "xbf16": range(2), "flat": range(10)}
# The values of `flat` for kernels that sort and quantise their own input, by a word of the name.
SELF_ROUTING = {"flat": 1, "emsort": 2}
# The value of `flat` for a kernel that writes one row for each route, which another then sums.
POST_REDUCE = 3
# The sorter picks by size, runs as one kernel, or runs in several passes.
DISPATCH_POLICIES = (0, 1, 2)


def one_stage_flags(candidate: Candidate) -> dict[str, int]:
    """`run_1stage`, `xbf16` and `flat`: what the name implies, unless `params` differ."""
    flags = dict.fromkeys(ONE_STAGE_COLUMNS, 0)
    name = names.parse(candidate.kernel_name1)
    if name and name.family is names.Family.ASM_ONE_STAGE:
        flat = max(SELF_ROUTING.get(word, 0) for word in name.words)
        takes_bf16 = flat > 0 or "blockscaleBf16" in name.words
        flat = POST_REDUCE if "route" in name.words else flat
        flags.update(run_1stage=1, xbf16=int(takes_bf16), flat=flat)
    params = dict(candidate.params)
    return {column: int(params.get(column, implied)) for column, implied in flags.items()}


def flag_params(kernel_name1: str, **flags: int) -> Params:
    """The `params` that give a kernel these one-stage flags. Implied ones are left out."""
    implied = one_stage_flags(Candidate(kernel_name1))
    return tuple(sorted((name, value) for name, value in flags.items() if value != implied[name]))


def candidate_of(row: TableRow) -> Candidate:
    """A row's candidate, with what only AITER's tables say. Raises InputError for a bad cell."""
    cells, name = row.cells, row.candidate.kernel_name1
    flags = dict.fromkeys(ONE_STAGE_COLUMNS, 0)
    try:
        if "run_1stage" in cells and flag(cells, "run_1stage"):
            flags.update(run_1stage=1, xbf16=int("blockscaleBf16" in name))  # AITER's own guess
            if "xbf16" in cells:
                flags["xbf16"] = flag(cells, "xbf16")
            if "flat" in cells:
                flags["flat"] = whole_number(cells, "flat")
            if flags["flat"] not in ONE_STAGE_COLUMNS["flat"]:
                raise InputError(f"must be a mode from 0 to 9, not {flags['flat']}", "flat")
        params = dict(flag_params(name, **flags))
        if policy := dispatch_policy(row):
            params[DISPATCH_POLICY] = policy
        if cells.get(EXTRA_TILE) and flag(cells, EXTRA_TILE):
            params[EXTRA_TILE] = True
    except InputError as error:
        raise error.at(line=row.line) from None
    non_temporal = row.candidate.use_non_temporal_load or _asks_for_nt(row)
    return replace(row.candidate, use_non_temporal_load=non_temporal, params=frozen_params(params))


def is_one_kernel(candidate: Candidate) -> bool:
    """Whether the first name stands for the whole layer, so that the second is not read."""
    is_whole_layer = names.family_of(candidate.kernel_name1) is names.Family.WHOLE_LAYER
    return is_whole_layer or bool(one_stage_flags(candidate)["run_1stage"])


def sorts_itself(candidate: Candidate) -> bool:
    """Whether it does without AITER's usual sorter, which is what applies an expert mask.

    Under expert parallelism, such a kernel would index this rank's weights by global ids.
    """
    family = names.family_of(candidate.kernel_name1)
    has_own_sorter = family in (names.Family.MXMOE, names.Family.WHOLE_LAYER)
    return has_own_sorter or one_stage_flags(candidate)["flat"] in SELF_ROUTING.values()


def why_unfit(shape: MoeShape, candidate: Candidate) -> str | None:
    """Why the candidate's row would crash a server of this layer, if that shows in the row."""
    if is_heuristic(candidate):
        return None
    if shape.ep > 1 and sorts_itself(candidate):
        return f"{candidate.kernel_name1} takes no expert mask, which expert parallelism needs"
    return limits.NEEDS_UNSPLIT_CK if limits.is_refused(shape, candidate) else None


def dispatch_policy(row: TableRow) -> int:
    try:
        policy = whole_number(row.cells, DISPATCH_POLICY) if row.cells.get(DISPATCH_POLICY) else 0
        if policy not in DISPATCH_POLICIES:
            choices = ", ".join(map(str, DISPATCH_POLICIES))
            raise InputError(f"must be one of {choices}, not {policy}", DISPATCH_POLICY)
    except InputError as error:
        raise error.at(line=row.line) from None
    return policy


def key_of(row: TableRow) -> tuple[Any, ...]:
    """What AITER looks a row up by. It is read from the cells, as the shape may be a stand-in."""
    limit = [limits.tag(row.shape)] if limits.has_own_table(row.shape) else []
    return row.gfx, row.cu_num, *_key_cells(row), *limit


def is_foreign(row: TableRow) -> bool:
    """Whether the key has a value that moetune does not know, for which its shape stands in."""
    return _key_cells(row) != tuple(map(str, row.shape.key().values()))


def is_fallback(row: TableRow) -> bool:
    return row.cells.get(TAG) == names.FALLBACK_TAG


def is_heuristic(candidate: Candidate) -> bool:
    return HEURISTIC in dict(candidate.params)


def needs_patch(candidate: Candidate, *, reads_nt: bool = False) -> bool:
    """Whether stock AITER would launch something else, given this candidate's row."""
    patched_params = dict(candidate.params).keys() & {DISPATCH_POLICY, EXTRA_TILE}
    patched_flag = candidate.use_non_temporal_load and not reads_nt
    return not is_heuristic(candidate) and bool(patched_flag or patched_params)


def dispatch_cells(shape: MoeShape, candidate: Candidate, gfx: str, cu_num: int) -> dict[str, str]:
    """Every cell that stock or patched AITER reads."""
    cells = {
        "gfx": gfx,
        "cu_num": cu_num,
        **shape.key(),
        "block_m": candidate.block_m,
        "ksplit": candidate.ksplit,
        "kernelName1": candidate.kernel_name1,
        "kernelName2": candidate.kernel_name2,
        **one_stage_flags(candidate),
        **dict.fromkeys((NT, NON_TEMPORAL), int(candidate.use_non_temporal_load)),
        DISPATCH_POLICY: dict(candidate.params).get(DISPATCH_POLICY, 0),
        EXTRA_TILE: int(EXTRA_TILE in dict(candidate.params)),
    }
    if tag := limits.tag(shape):
        cells[TAG] = tag
    return {column: str(cell) for column, cell in cells.items()}


def _key_cells(row: TableRow) -> tuple[str, ...]:
    return tuple(row.cells[column] for column in MoeShape.KEY_COLUMNS)


def _asks_for_nt(row: TableRow) -> bool:
    """Whether the `nt` cell takes effect. Only block-scaled CK reads it, and a bad cell is 0."""
    is_ck = names.family_of(row.candidate.kernel_name1) is names.Family.CK
    reads_flag = is_ck and row.shape.key().get("q_type") == PER_1X128
    return reads_flag and row.cells.get(NT) in ("1", "1.0", "True")
