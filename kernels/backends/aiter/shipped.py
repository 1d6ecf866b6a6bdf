"""The tuned tables that come with AITER."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from moetune.kernels.candidates import Candidate, Group, Option
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TableRow, parse_row

_STARTS = 3


def merged_table(package: Path) -> pd.DataFrame:
    """What AITER reads when no variable names a table, as text cells.

    AITER's own merge is not called: it writes to one path for the whole machine, and
    may rewrite its sources.
    """
    configs = package / "configs"
    models = sorted((configs / "model_configs").glob("*tuned_fmoe*.csv"))
    paths = [path for path in (configs / "tuned_fmoe.csv", *models) if "untuned" not in path.name]
    frames = [pd.read_csv(path, dtype=str).fillna("") for path in paths if path.is_file()]
    key = ["gfx", "cu_num", *MoeShape.KEY_COLUMNS, "_tag"]
    table = pd.concat([pd.DataFrame(columns=[*key, "us"]), *frames], ignore_index=True)
    table = table.fillna({"_tag": ""}).fillna("0")
    fastest_first = pd.to_numeric(table["us"], errors="coerce").sort_values(kind="stable").index
    return table.loc[fastest_first].drop_duplicates(key).sort_index()


def rows_for(table: pd.DataFrame, cu_num: int) -> list[TableRow]:
    rows = []
    for line, cells in enumerate(table[table["cu_num"] == str(cu_num)].to_dict("records")):
        with suppress(InputError):
            rows.append(parse_row({str(name): cell for name, cell in cells.items()}, line))
    return rows


def starts(
    shipped: Sequence[TableRow], shape: MoeShape, groups: Sequence[Group]
) -> tuple[Candidate, ...]:
    """The shipped winners of the nearest shapes, as far as they lie in `groups`."""

    def distance(row: TableRow) -> float:
        theirs = row.shape.sizes()
        return sum(abs(math.log(size / theirs[name])) for name, size in shape.sizes().items())

    options = [[{option.name: option for option in stage} for stage in g.stages] for g in groups]
    found: dict[Candidate, None] = {}
    for row in sorted(shipped, key=distance):
        theirs = row.candidate
        for group, stages in zip(groups, options, strict=True):
            wanted = zip(stages, (theirs.kernel_name1, theirs.kernel_name2), strict=False)
            chosen = [option for stage, name in wanted if (option := _listed_as(name, stage))]
            same_split = (group.block_m, group.ksplit) == (theirs.block_m, theirs.ksplit)
            if same_split and len(chosen) == len(stages):
                found[group.candidate(*chosen)] = None
        if len(found) >= _STARTS:
            break
    return tuple(found)


def _listed_as(name: str, options: Mapping[str, Option]) -> Option | None:
    """The space leaves out names that differ from another by a word that the launcher drops."""
    cached = name.replace("_bnt2", "")
    return options.get(name) or options.get(cached) or options.get(cached.replace("_persist", ""))
