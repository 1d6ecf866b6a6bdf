"""The tuned tables that come with AITER."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import pandas as pd

from moetune.kernels.backends.aiter import limits, names, rows
from moetune.kernels.candidates import Candidate, Group, Option
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import SILU, MoeShape
from moetune.kernels.table import LIMIT_TAG, TableRow, parse_row

_STARTS = 3
# Shapes are similar if this many doublings or halvings of their sizes lead from one to the other.
_SIMILAR = 3


def merged_table(package: Path, engine_tables: Sequence[Path] = ()) -> pd.DataFrame:
    """What AITER reads when no variable names a table, as text cells.

    It holds the rows for clamped SiLU too, and those of `engine_tables` whose keys AITER lacks.
    AITER's own merge is not called: it writes to one path for the whole machine, and
    may rewrite its sources.
    """
    key = ["gfx", "cu_num", *MoeShape.KEY_COLUMNS, "_tag"]
    frames = [pd.DataFrame(columns=[*key, "us"])]
    configs = package / "configs"
    for name in ("tuned_fmoe.csv", limits.FILE_NAME):
        models = sorted((configs / "model_configs").glob(f"*{name.replace('.', '*.')}"))
        frames += [_cells(p) for p in (configs / name, *models) if _is_tuned_table(p)]
    table = _joined(frames)
    fastest_first = pd.to_numeric(table["us"], errors="coerce").sort_values(kind="stable").index
    table = table.loc[fastest_first].drop_duplicates(key).sort_index()
    for added in map(_cells, engine_tables):
        both = _joined([table, added.loc[:, ~added.columns.str.startswith("base_")]])
        table = both[(both.index < len(table)) | ~both.duplicated(key[1:-1])]
    return table


def is_for_limit_table(table: pd.DataFrame) -> "pd.Series[bool]":
    """Which rows of a merged table come from AITER's table for clamped SiLU."""
    is_fp8_silu = (table["act_type"] == SILU) & table["q_type"].isin(limits.Q_TYPES)
    return is_fp8_silu & table[rows.TAG].astype(str).str.startswith(LIMIT_TAG)


def _is_tuned_table(path: Path) -> bool:
    return path.is_file() and "untuned" not in path.name


def _cells(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, na_filter=False)


def _joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True).fillna({rows.TAG: ""}).fillna("0")


def rows_for(table: pd.DataFrame, cu_num: int) -> list[TableRow]:
    """The live rows of one device, each with its whole candidate. Damaged ones are left out."""
    found = []
    for line, cells in enumerate(table[table["cu_num"] == str(cu_num)].to_dict("records")):
        with suppress(InputError):
            row = parse_row({str(name): cell for name, cell in cells.items()}, line)
            if not rows.is_fallback(row):
                found.append(replace(row, candidate=rows.candidate_of(row)))
    return found


def starts(
    shipped: Sequence[TableRow],
    shape: MoeShape,
    groups: Sequence[Group],
    is_honoured: Callable[[Candidate], bool],
) -> tuple[Candidate, ...]:
    """The shipped winners of the nearest shapes, to be tried early.

    AITER ships kernels that none of its lists has. Such a row of a similar shape is a start too,
    if its tiles fit and the dispatcher honours it.
    """
    options = [[{option.name: option for option in stage} for stage in g.stages] for g in groups]
    families = {family for group in groups for family in group.family.split("+")}
    listed: dict[Candidate, None] = {}
    unlisted: dict[Candidate, bool] = {}
    for row in sorted(shipped, key=partial(_distance, shape)):
        is_near = _distance(shape, row) <= _SIMILAR
        if len(listed) >= _STARTS and not is_near:
            break
        if member := _member(row.candidate, groups, options):
            listed[member] = None
            continue
        is_wanted = is_near and row.candidate not in unlisted and sum(unlisted.values()) < _STARTS
        if is_wanted and _carries_over(row, shape, families):
            unlisted[row.candidate] = is_honoured(row.candidate)
    return (*list(listed)[:_STARTS], *filter(unlisted.get, unlisted))


def _distance(shape: MoeShape, row: TableRow) -> float:
    theirs = row.shape.sizes()
    return sum(abs(math.log2(size / theirs[name])) for name, size in shape.sizes().items())


def _member(
    theirs: Candidate, groups: Sequence[Group], options: Sequence[Sequence[Mapping[str, Option]]]
) -> Candidate | None:
    """The candidate of `groups` that launches what `theirs` does, if there is one."""
    settings = attrgetter("block_m", "ksplit", "use_non_temporal_load")
    for group, stages in zip(groups, options, strict=True):
        if settings(group) == settings(theirs):
            wanted = zip(stages, (theirs.kernel_name1, theirs.kernel_name2), strict=False)
            chosen = [option for stage, name in wanted if (option := _listed_as(name, stage))]
            if len(chosen) == len(stages):
                return group.candidate(*chosen)
    return None


def _listed_as(name: str, options: Mapping[str, Option]) -> Option | None:
    """The option for `name`, ignoring the words of a name that the launcher drops."""
    cached = name.replace("_bnt2", "")
    return options.get(name) or options.get(cached) or options.get(cached.replace("_persist", ""))


def _carries_over(row: TableRow, shape: MoeShape, families: Collection[str]) -> bool:
    """Whether a row's kernels can run `shape`. Tiles that do not divide it can fault the GPU."""
    differing = {name for name, value in shape.key().items() if row.shape.key()[name] != value}
    if differing <= {"token"}:
        return True
    if not differing <= {*shape.SIZE_COLUMNS}:
        return False
    pair = (row.candidate.kernel_name1, row.candidate.kernel_name2)
    for name in map(names.parse, pair[: 1 if rows.is_one_kernel(row.candidate) else 2]):
        if name is None or name.family.value not in families:
            return False
        if differing & {"model_dim", "inter_dim"} and not _tile_divides(name, shape):
            return False
    return True


def _tile_divides(name: names.KernelName, shape: MoeShape) -> bool:
    if len(name.tile) != 3 or not all(name.tile):
        return False
    widths = (shape.inter_dim, shape.model_dim)
    columns, depth = widths if name.stage == 1 else widths[::-1]
    k_step = name.tile[2] * name.number("kb", 1) * name.number("kw", 1)
    return columns % name.tile[1] == 0 and depth % k_step == 0
