"""Reads the manual's table of model families, so that tests can hold it true."""

from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def model_families():
    """Each row's cells by their column's heading, by the family's name."""
    lines = PAGE.read_text().partition("\n| Family |")[2].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name: dict(zip(headings, cells, strict=True)) for name, *cells in rows}
