"""A candidate as the cells that AITER's dispatcher reads, and back."""

from dataclasses import replace

from moetune.kernels.backends.aiter import names
from moetune.kernels.candidates import Candidate, Params, frozen_params
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import Cells, TableRow, flag, whole_number

# Marks the candidate that stands for having no row at all.
HEURISTIC = "heuristic"
# Marks a FlyDSL tile that the patch has to register.
EXTRA_TILE = "extra_tile"
TAG = "_tag"
NON_TEMPORAL = "use_non_temporal_load"
DISPATCH_POLICY = "dispatch_policy"
PATCH_COLUMNS = (NON_TEMPORAL, DISPATCH_POLICY, EXTRA_TILE)
# Each with the values that it takes.
ONE_STAGE_COLUMNS = {"run_1stage": (0, 1), "xbf16": (0, 1), "flat": (0, 1, 2)}
# The sorter picks by size, runs as one kernel, or runs in several passes.
DISPATCH_POLICIES = (0, 1, 2)


def one_stage_flags(candidate: Candidate) -> dict[str, int]:
    """`run_1stage`, `xbf16` and `flat`: what the name implies, unless `params` differ."""
    flags = dict.fromkeys(ONE_STAGE_COLUMNS, 0)
    name = names.parse(candidate.kernel_name1)
    if name and name.family is names.Family.ASM_ONE_STAGE:
        flat = 2 if "emsort" in name.words else int("flat" in name.words)
        takes_bf16 = flat or "blockscaleBf16" in name.words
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
            for column in filter(cells.__contains__, ONE_STAGE_COLUMNS):
                flags[column] = _one_of(cells, column, ONE_STAGE_COLUMNS[column])
        params = dict(flag_params(name, **flags))
        if policy := dispatch_policy(row):
            params[DISPATCH_POLICY] = policy
        if cells.get(EXTRA_TILE) and flag(cells, EXTRA_TILE):
            params[EXTRA_TILE] = True
    except InputError as error:
        raise error.at(line=row.line) from None
    return replace(row.candidate, params=frozen_params(params))


def dispatch_policy(row: TableRow) -> int:
    if not row.cells.get(DISPATCH_POLICY):
        return 0
    try:
        return _one_of(row.cells, DISPATCH_POLICY, DISPATCH_POLICIES)
    except InputError as error:
        raise error.at(line=row.line) from None


def is_fallback(row: TableRow) -> bool:
    return row.cells.get(TAG) == names.FALLBACK_TAG


def is_heuristic(candidate: Candidate) -> bool:
    return HEURISTIC in dict(candidate.params)


def needs_patch(candidate: Candidate) -> bool:
    """Whether stock AITER would launch something else, given this candidate's row."""
    patched_params = dict(candidate.params).keys() & {DISPATCH_POLICY, EXTRA_TILE}
    return not is_heuristic(candidate) and bool(candidate.use_non_temporal_load or patched_params)


def dispatch_cells(shape: MoeShape, candidate: Candidate, gfx: str, cu_num: int) -> dict[str, str]:
    cells = {
        "gfx": gfx,
        "cu_num": cu_num,
        **shape.key(),
        "block_m": candidate.block_m,
        "ksplit": candidate.ksplit,
        "kernelName1": candidate.kernel_name1,
        "kernelName2": candidate.kernel_name2,
        **one_stage_flags(candidate),
        NON_TEMPORAL: int(candidate.use_non_temporal_load),
        DISPATCH_POLICY: dict(candidate.params).get(DISPATCH_POLICY, 0),
        EXTRA_TILE: int(EXTRA_TILE in dict(candidate.params)),
    }
    return {column: str(cell) for column, cell in cells.items()}


def _one_of(cells: Cells, column: str, allowed: tuple[int, ...]) -> int:
    value = flag(cells, column) if allowed == (0, 1) else whole_number(cells, column)
    if value not in allowed:
        raise InputError(f"must be one of {', '.join(map(str, allowed))}, not {value}", column)
    return value
