"""A bundle's tables: their columns, and the values that each column admits."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from moetune.kernels.candidates import ParamValue
from moetune.tuner.bench.results import Bench, Verdict

LAST_SECOND = 2.5e11  # Python's dates end with the year 9999.

Id = Annotated[int, Field(ge=1, le=2**40)]
Count = Annotated[int, Field(ge=0, le=2**40)]
# A whole number must stay one, since exports spell it so.
Amount = Annotated[int | float, Field(ge=0, le=1e18)]
Moment = Annotated[float, Field(ge=0, le=LAST_SECOND)]
Timings = list[Annotated[list[Amount], Field(min_length=1)]]
Status = Literal["ok", "wrong", "invalid", "crashed", "timeout"]


def _rectangular(timings: list[list[float]]) -> list[list[float]]:
    if len({len(timing) for timing in timings} - {1}) > 1:
        raise ValueError("the timings differ in their number of stages")
    return timings


def _parsed(text: object) -> object:
    return json.loads(text) if isinstance(text, str) else text


@with_config(ConfigDict(strict=True, extra="forbid"))
class _Strict(TypedDict):
    pass


class _Candidate(_Strict):
    kernelName1: str
    kernelName2: str
    block_m: Count
    ksplit: Count
    use_non_temporal_load: bool
    params: dict[str, ParamValue]


class _Baseline(_Strict):
    kind: Literal["table", "shipped", "default"]
    candidate: _Candidate
    us: Amount


class _Row(_Strict):
    id: Id


class _Target(_Row):
    backend: str
    arch: str
    cu_num: Count
    name: str
    software: str


class _Shape(_Row):
    kind: Literal["moe", "router"]
    fields: Annotated[dict[str, int | float | str], BeforeValidator(_parsed)]


class _StoredCandidate(_Row):
    fields: Annotated[_Candidate, BeforeValidator(_parsed)]


class _ShippedTable(_Row):
    content: str


@with_config(ConfigDict(strict=True, extra="allow"))
class _Options(TypedDict, total=False):
    """The sweep options that are still read after an import, which cannot be resumed."""

    budget: Count | None
    left_out: list[str]
    baseline_cells: list[dict[str, str]]


class _Sweep(_Row):
    status: Literal["queued", "running", "done", "failed", "cancelled"]
    label: str | None
    message: str
    created_at: Moment
    ended_at: Moment | None
    finished_at: Moment | None
    seconds: dict[str, Amount]
    shipped_table_id: Id | None
    options: _Options
    warnings: list[str]
    withdrawn: bool
    size: Count


class _Import(_Row):
    name: str
    digest: str
    created_at: Moment
    withdrawn: bool


class _OfShape(_Strict):
    shape_id: Id
    target_id: Id


class _SweepShape(_OfShape):
    sweep_id: Id
    state: Literal["pending", "done", "failed"]
    reason: str
    trials: Count
    failed_trials: Count
    reused_trials: Count


class _Outcome(_Strict):
    sweep_id: Id
    status: Status
    error: float | None
    reason: str
    timings: Annotated[Timings, AfterValidator(_rectangular)]
    transient: bool


class _Trial(_Row, _OfShape, _Outcome):
    candidate_id: Id
    retimings: Timings
    reused: bool


class _Recheck(_Outcome):
    trial_id: Id


class _Verdict(_OfShape):
    candidate_id: Id
    run: Moment
    failure: str | None
    withdrawn: bool


class FirstVerdict(_Strict):
    sweep_id: Id
    target_id: Id
    candidate_id: Id
    key: str
    failure: str | None


class FirstDecision(_OfShape):
    candidate_id: Id
    sweep_id: Id | None
    import_id: Id | None
    decided_at: Moment
    us: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
    default_us: Amount | None
    is_default: bool
    stage_us: list[Amount]
    error: float | None
    patched: bool
    serves: bool
    line: Count | None
    cells: list[Annotated[list[str], Field(min_length=2, max_length=2)]]
    baseline: _Baseline | None
    noise: Amount | None
    peer: str | None
    peer_us: Amount | None
    layer_notes: str | None


class _Decision(_Row, FirstDecision):
    kept_for: Id | None
    withdrawn: bool


class FirstEvent(_Strict):
    action: Literal["promote", "withdraw", "restore"]
    sweep_id: Id | None
    import_id: Id | None
    label: str | None
    created_at: Moment


class _Event(FirstEvent):
    cause: str
    user: str
    note: str


def _readable(bench: dict[str, Any]) -> dict[str, Any]:
    Bench.model_validate(bench)
    return bench


class _Bench(_Strict):
    sweep_id: Id
    created_at: Moment
    verdict: Annotated[str, AfterValidator(lambda verdict: Verdict(verdict).value)]
    content: Annotated[dict[str, Any], AfterValidator(_readable)]


class _Label(_Strict):
    name: Annotated[str, Field(min_length=1)]
    reviewed: bool
    lineup: list[Id]


TABLES: dict[str, type] = {
    "targets": _Target,
    "shapes": _Shape,
    "candidates": _StoredCandidate,
    "shipped_tables": _ShippedTable,
    "sweeps": _Sweep,
    "imports": _Import,
    "sweep_shapes": _SweepShape,
    "trials": _Trial,
    "rechecks": _Recheck,
    "verdicts": _Verdict,
    "decisions": _Decision,
    "events": _Event,
    "benches": _Bench,
    "labels": _Label,
}
