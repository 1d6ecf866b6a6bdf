"""The README's table of backends against quantisations is the code's."""

from pathlib import Path

from moetune.kernels.backends import AUTO_ORDER, dialect
from moetune.kernels.shapes import QUANTS

README = Path(__file__).parents[1] / "README.md"


def test_the_table_of_quantisations_says_what_each_backend_takes():
    table = README.read_text().partition("| `--quant` |")[2].partition("\n\n")[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in row.split("|")] for row in table.splitlines()
    )
    backends = header[1:-1]
    assert sorted(backends) == sorted(AUTO_ORDER)
    listed = {
        quant.strip("`"): {name for name, cell in zip(backends, row[3:-1], strict=True) if cell}
        for row in rows
        for quant in row[1].split(", ")
    }
    assert listed == {q: {name for name in backends if q in dialect(name).quants} for q in QUANTS}
