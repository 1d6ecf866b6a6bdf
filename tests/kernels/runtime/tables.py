"""Writes the tables that the runtime reads."""

import csv

from moetune.kernels.runtime.tensors import chip_of


def write_table(path, device, *rows, **cells):
    """Each row is a shape and a candidate. `cells` replace what every row would hold."""
    chip = chip_of(device)
    place = {"gfx": chip.arch, "cu_num": chip.cu_num}
    records = [{**place, **shape.key(), **row.columns(), **cells} for shape, row in rows]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path
