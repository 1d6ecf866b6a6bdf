"""Audits a tuned table, AITER's or moetune's own, for rows that do not do what they say."""

from moetune.kernels.errors import InputError
from moetune.tuner.formats.audit import cells, layout, rows
from moetune.tuner.formats.audit.findings import Fault, Finding, error, warning
from moetune.tuner.sources.tables import read_table

__all__ = ["Finding", "audit"]


def audit(name: str, content: bytes) -> list[Finding]:
    """The findings in line order. Raises InputError if this is no tuned table at all.

    The table is read leniently, so that one fault hides no other. What only such reading
    can make sense of is a finding too, since no engine reads that way.
    """
    table = read_table(content, name)
    parsed, unparsed = table.tuned_rows()
    faults = [
        *layout.faults(table, content, unparsed_lines={fault.line for fault in unparsed}),
        *map(_damage, unparsed),
        *cells.faults(parsed),
        *rows.faults(parsed),
    ]
    if not table.records:
        faults.append(warning(table.header_line, "the table has no rows"))
    return [Finding(name, *fault) for fault in sorted(faults, key=lambda fault: fault[:2])]


def _damage(fault: InputError) -> Fault:
    return error(fault.line or 1, f"damaged row: {InputError(fault.reason, fault.field)}")
