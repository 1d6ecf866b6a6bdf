"""Audits AITER's table: whether a lookup reaches each row, and launches what the row names."""

from collections.abc import Hashable, Iterator, Sequence

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import keys, limits, names, table
from moetune.kernels.backends.aiter.rows import ONE_STAGE_COLUMNS, TAG, is_fallback
from moetune.kernels.backends.formats import TableFile
from moetune.kernels.shapes import MoeShape, counted
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault, error, quoted, warning
from moetune.kernels.table.form_audit import form_faults
from moetune.kernels.table.row_audit import (
    BLANK_EFFECTS,
    cell_faults,
    could_name_a_kernel,
    duplicate_keys,
    is_blank,
    is_own,
    kernel_names,
    runs_in_one_stage,
    unreached_tokens,
)
from moetune.kernels.table.spelling import MEASURE_COLUMNS

MIXED = "moetune's kernel names are mixed with AITER's, and neither engine can launch the other's"
EFFECTS = {**BLANK_EFFECTS, "run_1stage": "AITER takes that for true"}


def faults(file: TableFile) -> Iterator[Fault]:
    """All of a table's faults. It is read leniently, so that one fault hides no other."""
    table.require_fmoe_table(file)
    rows, _ = file.csv.tuned_rows()
    foreign = table.foreign_rows(file)
    yield from (each for each in form_faults(file.csv, file.content) if each.line not in foreign)
    for line, row in foreign.items():
        cells = ((row.cells.get(name, ""), str(known)) for name, known in row.shape.key().items())
        new = [cell for cell, known in cells if cell not in ("", known)]
        yield warning(line, f"moetune does not know {', '.join(new)}, so the row is not audited")
    yield from duplicate_keys(rows, _key)
    yield from unreached_tokens(rows, buckets.round_up)
    live = []
    for row in rows:
        one_stage = runs_in_one_stage(row) or not isinstance(row.shape, MoeShape)
        spans_layer = names.family_of(row.candidate.kernel_name1) is names.Family.WHOLE_LAYER
        named = kernel_names(row)
        is_unknown = bool(named) and not names.parse(named[0])
        yield from cell_faults(
            row,
            one_kernel=one_stage or spans_layer or is_unknown,
            flags=ONE_STAGE_COLUMNS,
            effects=EFFECTS,
            unread=MEASURE_COLUMNS if one_stage else (*MEASURE_COLUMNS, "xbf16", "flat"),
        )
        if any(map(is_own, named)):
            yield error(row.line, MIXED)
        elif named and isinstance(row.shape, MoeShape):
            yield from _name_faults(row)
            # A newer AITER drops a fallback row, as it should.
            if not is_fallback(row):
                yield from _dispatch_faults(row, row.shape)
                yield from _limit_faults(row)
                live.append(row)
    yield from _hidden_activations([row for row in live if not limits.has_own_table(row.shape)])
    yield from _misplaced_limit_rows(live)
    yield from _needed_variables(live)


def shared_keys(files: Sequence[TableFile]) -> Iterator[tuple[str, Fault]]:
    """Each row whose key and tag an earlier file has too, with the name of its own file."""
    first: dict[Hashable, tuple[TableFile, int]] = {}
    for file in files:
        for row in file.csv.tuned_rows()[0]:
            key = (_key(row), row.cells.get(TAG, ""))
            other, line = first.setdefault(key, (file, row.line))
            if other is not file:
                reason = (
                    f"{other.name}:{line} has this key too; if AITER merges the two files, it "
                    "deletes the slower row from its file and raises"
                )
                yield file.name, warning(row.line, reason)


def _key(row: TableRow) -> Hashable:
    """A row's key. Fallback rows, and those of each clamping limit, count as separate tables."""
    has_own_table = is_fallback(row) or limits.has_own_table(row.shape)
    own_table = row.cells.get(TAG, "") if has_own_table else ""
    return _arch(row), own_table, row.cu_num, *row.shape.key().values()


def _limit_faults(row: TableRow) -> Iterator[Fault]:
    if not limits.has_own_table(row.shape):
        return
    if (tag := row.cells.get(TAG, "")) != limits.tag(row.shape):
        yield error(
            row.line, f"AITER looks for the tag {limits.tag(row.shape)}, not {quoted(tag)}"
        )
    if runs_in_one_stage(row) or not limits.is_unsplit_ck(row.candidate):
        yield error(row.line, f"AITER raises for this row: {limits.NEEDS_UNSPLIT_CK}")
    elif "_silu_" not in row.candidate.kernel_name1:
        yield warning(row.line, "AITER 0000b47b raises for this row, whose stage 1 is not SiLU's")


def _misplaced_limit_rows(rows: Sequence[TableRow]) -> Iterator[Fault]:
    clamped = [row for row in rows if limits.has_own_table(row.shape)]
    if 0 < len(clamped) < len(rows):
        reason = f"rows for clamped FP8 belong in a table of their own, named by {limits.VARIABLE}"
        yield warning(clamped[0].line, f"{reason}; here plain layers use them too")


def _hidden_activations(rows: Sequence[TableRow]) -> Iterator[Fault]:
    first_of_any_activation: dict[Hashable, TableRow] = {}
    seen = set()
    for row in rows:
        rest = (_arch(row), row.cu_num, *{**row.shape.key(), "act_type": None}.values())
        first = first_of_any_activation.setdefault(rest, row)
        if first.shape != row.shape and _key(row) not in seen:
            reason = f"differs from line {first.line} only in activation"
            yield warning(row.line, f"{reason}, so AITER v0.1.20 runs that row for both")
        seen.add(_key(row))


def _name_faults(row: TableRow) -> Iterator[Fault]:
    candidate, one_stage = row.candidate, runs_in_one_stage(row)
    pair = (candidate.kernel_name1, candidate.kernel_name2)
    for name in pair[:1] if one_stage else pair:
        if not is_blank(name) and could_name_a_kernel(name) and names.parse(name) is None:
            yield warning(row.line, f"{quoted(name)} is of no kernel family that moetune knows")
    first = names.parse(candidate.kernel_name1)
    second = None if one_stage else names.parse(candidate.kernel_name2)
    if (first and first.stage == 2) or (second and second.stage == 1):
        yield error(row.line, "a kernel is named in the other stage's column")
    elif first and first.block_m is not None and first.block_m != candidate.block_m:
        tile = f"the stage-1 tile of {counted(first.block_m, 'row')}"
        yield error(row.line, f"block_m {candidate.block_m} contradicts {tile}")
    elif second and second.block_m is not None and second.block_m != candidate.block_m:
        reason = f"stage 2 expects blocks of {counted(second.block_m, 'row')}"
        yield warning(row.line, f"{reason}, and block_m is {candidate.block_m}")
    says = row.cells.get("run_1stage")
    if first and says in ("0", "1") and one_stage != (first.family is names.Family.ASM_ONE_STAGE):
        kind = "two-stage" if one_stage else "one-stage"
        yield error(row.line, f"run_1stage is {says}, but kernelName1 is a {kind} kernel")


def _dispatch_faults(row: TableRow, shape: MoeShape) -> Iterator[Fault]:
    if (spelling := keys.looked_up(shape, _arch(row)).q_dtype_w) != shape.q_dtype_w:
        yield warning(row.line, f"on {_arch(row)}, fp8 weights are looked up as {spelling}")
    if instead := names.overridden(shape, row.candidate, run_1stage=runs_in_one_stage(row)):
        yield warning(row.line, f"a newer dispatcher overrides this row: {instead}")


def _needed_variables(rows: Sequence[TableRow]) -> Iterator[Fault]:
    """One warning for each setting, on the first row that needs it."""
    lines: dict[str, list[int]] = {}
    for row in rows:
        if isinstance(row.shape, MoeShape):
            for name, value in keys.missing_variables(row.shape).items():
                lines.setdefault(f"{name}={value}", []).append(row.line)
    for setting, (first, *others) in lines.items():
        which = f"this row and {len(others)} more" if others else "this row"
        yield warning(first, f"a newer AITER looks up {which} only with {setting}")


def _arch(row: TableRow) -> str | None:
    return keys.arch_of(row.cu_num) if row.gfx == "0" or is_blank(row.gfx) else row.gfx
