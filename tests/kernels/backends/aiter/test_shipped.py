import io
from dataclasses import replace

import pandas as pd

from moetune.kernels.backends.aiter import shipped
from moetune.kernels.candidates import Group, Option
from moetune.kernels.shapes import GELU, MoeShape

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


def test_an_engines_rows_join_only_where_aiter_has_none(tmp_path):
    ship(tmp_path, {"tuned_fmoe.csv": [HEADER, line(1, "aiters", 20)]})
    lines = [f"{HEADER},base_ksplit", line(1, "ignored", 1, ""), line(2, "added", 1, "")]
    (tmp_path / "engine.csv").write_text("\n".join(lines))
    table = shipped.merged_table(tmp_path, [tmp_path / "engine.csv"])
    assert list(table["kernelName2"]) == ["aiters", "added"]
    assert "base_ksplit" not in table


def test_the_nearest_shipped_winners_in_the_space_are_the_starts(tmp_path):
    lines = [line(1, "far", 1), line(64, "unlisted", 1), line(128, "near_bnt2_persist", 1)]
    rows = shipped.rows_for(ship(tmp_path, {"tuned_fmoe.csv": [HEADER, *lines]}), 256)
    first, far, near = (Option(name, {}, name) for name in ("first", "far", "near"))
    groups = [Group("ck+ck", block_m, ((first,), (far, near))) for block_m in (32, 64)]
    starts = shipped.starts(rows, MoeShape(64, 512, 256, 8, 2), groups, lambda _: False)
    assert starts == (groups[0].candidate(first, near), groups[0].candidate(first, far))


def test_an_unlisted_row_is_a_start_where_its_tiles_fit_and_aiter_honours_it(tmp_path):
    first, second = "flydsl_moe1_a_t32x128x256_kb2", "flydsl_moe2_a_t32x256x128_new"
    lines = [HEADER, line(64, second, 1).replace("first", first)]
    rows = shipped.rows_for(ship(tmp_path, {"tuned_fmoe.csv": lines}), 256)
    groups = [Group("flydsl+flydsl", 32, ((Option("a", {}, ""),), (Option("b", {}, ""),)))]

    def is_start(honoured=True, groups=groups, **changes):
        shape = replace(rows[0].shape, **changes)
        return shipped.starts(rows, shape, groups, lambda _: honoured) == (rows[0].candidate,)

    assert all([is_start(token=256), is_start(model_dim=1024, expert=9), is_start(groups=[])])
    assert not is_start(honoured=False)
    assert not is_start(token=4096)
    assert not is_start(model_dim=768)  # Two slices of K would hold no whole number of tiles.
    assert not is_start(act_type=GELU)
    assert not is_start(groups=[], expert=9)
