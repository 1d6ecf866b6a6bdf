import io

import pandas as pd

from moetune.kernels.backends.aiter import shipped
from moetune.kernels.candidates import Group, Option
from moetune.kernels.shapes import MoeShape

KEY = "cu_num," + ",".join(MoeShape.KEY_COLUMNS)
HEADER = f"{KEY},block_m,ksplit,kernelName1,kernelName2,us,run_1stage"


def line(token, name2, us, *more):
    key = MoeShape(token, 512, 256, 8, 2).key().values()
    return ",".join(map(str, (256, *key, 32, 0, "first", name2, us, 0, *more)))


def ship(package, files):
    (package / "configs/model_configs").mkdir(parents=True)
    for name, lines in files.items():
        (package / "configs" / name).write_text("\r\n".join(lines))
    return shipped.merged_table(package)


def test_the_tables_merge_as_aiter_merges_them(tmp_path):
    table = ship(
        tmp_path,
        {
            "tuned_fmoe.csv": [HEADER, line(1, "slow", 20), line(2, "only", 5)],
            "model_configs/a_tuned_fmoe.csv": [
                f"{HEADER},xbf16,_tag",
                line(1, "fast", 9, 1, ""),
                line(1, "spare", 30, 0, "flydsl_fallback"),
            ],
            "model_configs/a_untuned_fmoe.csv": [KEY],
        },
    )
    read = pd.read_csv(io.StringIO(table.to_csv(index=False)), keep_default_na=False)
    assert read[["kernelName2", "xbf16", "_tag"]].values.tolist() == [
        ["only", 0, ""],
        ["fast", 1, ""],
        ["spare", 0, "flydsl_fallback"],
    ]


def test_the_nearest_shipped_winners_in_the_space_are_the_starts(tmp_path):
    lines = [line(1, "far", 1), line(64, "unlisted", 1), line(128, "near_bnt2_persist", 1)]
    rows = shipped.rows_for(ship(tmp_path, {"tuned_fmoe.csv": [HEADER, *lines]}), 256)
    first, far, near = (Option(name, {}, name) for name in ("first", "far", "near"))
    groups = [Group("ck+ck", block_m, ((first,), (far, near))) for block_m in (32, 64)]
    starts = shipped.starts(rows, MoeShape(64, 512, 256, 8, 2), groups)
    assert starts == (groups[0].candidate(first, near), groups[0].candidate(first, far))
