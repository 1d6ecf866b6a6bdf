"""Tuned tables for the simulated backend."""

from moetune.kernels.table import read_table


def table_of(shape, candidate):
    """A table with one row."""
    cells = {"cu_num": 8, **shape.sizes(), "block_m": candidate.block_m}
    cells.update(kernelName1=candidate.kernel_name1, kernelName2="")
    return read_table(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n", "table.csv")
