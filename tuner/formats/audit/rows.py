"""Whether a lookup reaches each row, and whether the row then launches what it names."""

from collections.abc import Hashable, Iterator, Sequence

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import keys, names
from moetune.kernels.backends.cpu import variants as cpu
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.moe.variants import Plan as MoePlan
from moetune.kernels.router.variants import Plan as RouterPlan
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TableRow
from moetune.tuner.formats.audit.cells import (
    could_name_a_kernel,
    is_blank,
    is_own,
    runs_in_one_stage,
)
from moetune.tuner.formats.audit.findings import Fault, error, quoted, warning

OWNERS = {True: "moetune's", False: "AITER's"}


def faults(rows: Sequence[TableRow]) -> Iterator[Fault]:
    yield from _mixed_owners(rows)
    yield from _shared_keys(rows)
    for row in rows:
        token = row.shape.token
        if (bucket := buckets.round_up(token)) != token:
            reason = f"no lookup reaches token {token}: such a call looks for the row of {bucket}"
            yield error(row.line, reason)
        if _owners(row) == {True}:
            yield from _own_launch(row)
        elif _owners(row) == {False} and isinstance(row.shape, MoeShape):
            yield from _aiter_names(row)
            yield from _aiter_dispatch(row, row.shape)
    yield from _needed_variables(rows)


def _owners(row: TableRow) -> set[bool]:
    """Whether the row's kernels are moetune's: both answers if it names some of each."""
    pair = (row.candidate.kernel_name1, row.candidate.kernel_name2)
    return {is_own(name) for name in pair if not is_blank(name)}


def _mixed_owners(rows: Sequence[TableRow]) -> Iterator[Fault]:
    """Blames the rows of whichever owner has fewer, or came second."""
    owners = [owner for row in rows for owner in sorted(_owners(row))]
    usual = max(dict.fromkeys(owners), key=owners.count, default=False)
    for row in rows:
        if _owners(row) - {usual}:
            reason = f"{OWNERS[not usual]} kernel names are mixed with {OWNERS[usual]}"
            yield error(row.line, f"{reason}, and neither engine can launch the other's")


def _shared_keys(rows: Sequence[TableRow]) -> Iterator[Fault]:
    first_of_key: dict[Hashable, TableRow] = {}
    first_of_any_activation: dict[Hashable, TableRow] = {}
    for row in rows:
        key = row.shape.key()
        activation = key.pop("act_type", None)
        # Fallback rows form a table of their own, which repeats the main one's keys.
        rest = (_arch(row), row.cu_num, _is_fallback(row), *key.values())
        if (first := first_of_key.setdefault((rest, activation), row)) is not row:
            yield error(row.line, f"duplicate key: line {first.line} has it too")
        elif True not in _owners(row) and not _is_fallback(row):
            first = first_of_any_activation.setdefault(rest, row)
            if first is not row:
                reason = f"differs from line {first.line} only in activation"
                yield warning(row.line, f"{reason}, so a newer AITER runs that row for both")


def _own_launch(row: TableRow) -> Iterator[Fault]:
    on_cpu = row.candidate.kernel_name1.startswith(cpu.PREFIX)
    try:
        if isinstance(row.shape, MoeShape):
            if not is_blank(row.candidate.kernel_name2):
                (cpu.parse_moe if on_cpu else MoePlan.of)(row.candidate)
        elif on_cpu:
            cpu.parse_router(row.candidate)
        else:
            RouterPlan.of(row.candidate, row.shape)
    except InvalidCandidate as fault:
        yield error(row.line, str(fault))


def _aiter_names(row: TableRow) -> Iterator[Fault]:
    candidate, one_stage = row.candidate, runs_in_one_stage(row)
    for name in (candidate.kernel_name1, candidate.kernel_name2)[: 2 - one_stage]:
        if not is_blank(name) and could_name_a_kernel(name) and names.parse(name) is None:
            yield warning(row.line, f"{quoted(name)} is of no kernel family that moetune knows")
    first = names.parse(candidate.kernel_name1)
    second = None if one_stage else names.parse(candidate.kernel_name2)
    if (first and first.stage == 2) or (second and second.stage == 1):
        yield error(row.line, "a kernel is named in the other stage's column")
    elif first and first.block_m not in (None, candidate.block_m):
        reason = (
            f"block_m {candidate.block_m} contradicts the stage-1 tile of {first.block_m} rows"
        )
        yield error(row.line, reason)
    elif second and second.block_m not in (None, candidate.block_m):
        reason = f"stage 2 expects blocks of {second.block_m} rows"
        yield warning(row.line, f"{reason}, and block_m is {candidate.block_m}")
    says = row.cells.get("run_1stage")
    if first and says in ("0", "1") and one_stage != (first.family is names.Family.ASM_ONE_STAGE):
        kind = "two-stage" if one_stage else "one-stage"
        yield error(row.line, f"run_1stage is {says}, but kernelName1 is a {kind} kernel")


def _aiter_dispatch(row: TableRow, shape: MoeShape) -> Iterator[Fault]:
    if _is_fallback(row):
        return  # A newer AITER drops it, as it should.
    if (spelling := keys.looked_up(shape, _arch(row)).q_dtype_w) != shape.q_dtype_w:
        yield warning(row.line, f"on {_arch(row)}, fp8 weights are looked up as {spelling}")
    if instead := names.overridden(shape, row.candidate, run_1stage=runs_in_one_stage(row)):
        yield warning(row.line, f"a newer dispatcher overrides this row: {instead}")


def _needed_variables(rows: Sequence[TableRow]) -> Iterator[Fault]:
    """One warning for each setting, on the first row that needs it."""
    lines: dict[str, list[int]] = {}
    for row in rows:
        if isinstance(row.shape, MoeShape) and _owners(row) == {False} and not _is_fallback(row):
            for name, value in keys.missing_variables(row.shape).items():
                lines.setdefault(f"{name}={value}", []).append(row.line)
    for setting, (first, *others) in lines.items():
        which = f"this row and {len(others)} more" if others else "this row"
        yield warning(first, f"a newer AITER looks up {which} only with {setting}")


def _arch(row: TableRow) -> str | None:
    return keys.arch_of(row.cu_num) if row.gfx == "0" or is_blank(row.gfx) else row.gfx


def _is_fallback(row: TableRow) -> bool:
    return row.cells.get("_tag") == names.FALLBACK_TAG
