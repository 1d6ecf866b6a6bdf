"""Tables that a failed copy has cut short."""

import pytest

from moetune.kernels.errors import InputError
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.table import read_rows


@pytest.mark.parametrize("kind", SHIPPED)
def test_a_cut_is_refused_unless_its_line_has_every_cell(tmp_path, kind):
    header, row = SHIPPED[kind].read_text().splitlines(keepends=True)[:2]
    text, path = header + row, tmp_path / "cut.csv"
    taken = []
    for size in range(len(text) + 1):
        path.write_text(text[:size])
        try:
            read_rows(path)
        except InputError:
            continue
        taken.append(size)
    last_cell = text.rindex(",") + 1
    assert [size for size in taken if size < last_cell] == [len(header) - 1, len(header)]
    assert taken[-2:] == [len(text) - 1, len(text)]


def test_a_short_row_is_refused_wherever_it_stands(tmp_path):
    header, first, second = SHIPPED["moe"].read_text().splitlines(keepends=True)[:3]
    path = tmp_path / "short.csv"
    path.write_text(header + first.rpartition(",")[0] + "\n" + second)
    with pytest.raises(InputError, match="is it cut short") as caught:
        read_rows(path)
    assert (caught.value.line, caught.value.field) == (2, "use_non_temporal_load")
