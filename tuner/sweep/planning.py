"""From a request to a plan: which backend, on which devices, for which keys."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module

from moetune.db import Target
from moetune.kernels.backends import AUTO_ORDER, dialect
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.shapes import RouterShape, Shape
from moetune.tuner.pools import Pool
from moetune.tuner.pools.survey import Finding, describe, on_device, survey
from moetune.tuner.request import SweepRequest
from moetune.tuner.sources import engine_shapes
from moetune.tuner.sweep.options import Notice, Options

AUTO = "auto"
ROUTER_BACKENDS = ("triton", "cpu")
LARGEST_SEED = 2**32 - 1
LONGEST_LABEL = 200

ShapesFor = Callable[[Dialect], Sequence[Shape]]


@dataclass(frozen=True)
class Plan:
    """A request that has been checked against the pool. Making one measures nothing.

    `backend` is that of the MoE shapes, if there are any. `devices` name the workers.
    """

    backend: str
    targets: Mapping[Shape, Target]
    devices: tuple[str, ...]
    label: str | None
    options: Options
    planning_s: float


@dataclass(frozen=True)
class _Placement:
    target: Target
    shapes: Sequence[Shape]
    devices: Sequence[str]
    workers: int


def plan(
    request: SweepRequest,
    pool: Pool,
    notice: Notice,
    *,
    skip: Collection[str] = (),
    shapes_for: ShapesFor | None = None,
) -> Plan:
    """Raises InputError if the request cannot be met here.

    `auto` passes over the backends in `skip`. Where the shapes depend on the backend, as a
    model's default token counts do, `shapes_for` gives them in place of the request's.
    """
    start = time.perf_counter()
    _check_options(request)
    backends = [name for name in AUTO_ORDER if name not in skip]
    if request.backend != AUTO:
        backends = [request.backend]
    planner = _Planner(request, pool, notice, shapes_for or (lambda _: request.shapes))
    placements = planner.place_all(backends)
    targets = {shape: placed.target for placed in placements for shape in placed.shapes}
    options = Options(
        request.budget,
        request.time_limit_s,
        request.seed,
        request.fresh,
        request.settings,
        workers={placed.target.backend: placed.workers for placed in placements},
        requested=_requested(request.tries, targets, notice),
    )
    devices = tuple(dict.fromkeys(name for placed in placements for name in placed.devices))
    backend = placements[0].target.backend
    return Plan(backend, targets, devices, request.label, options, time.perf_counter() - start)


@dataclass(frozen=True)
class _Planner:
    request: SweepRequest
    pool: Pool
    notice: Notice
    shapes_for: ShapesFor

    def place_all(self, backends: Sequence[str]) -> list[_Placement]:
        """One backend for all the shapes, and a second for routers if the first tunes none."""
        named = self.request.backend != AUTO
        if all(isinstance(shape, RouterShape) for shape in self.request.shapes):
            if named and RouterShape.kind in dialect(backends[0]).kinds:
                return [self._choose(backends, self.shapes_for, named)]
            return [self._choose(ROUTER_BACKENDS, self.shapes_for, what="the routers")]
        first = self._choose(backends, self._own_shapes, named)
        chosen = dialect(first.target.backend)
        routers = [shape for shape in self.shapes_for(chosen) if shape.kind not in chosen.kinds]
        if not routers:
            return [first]
        return [first, self._choose(ROUTER_BACKENDS, lambda _: routers, what="the routers")]

    def _own_shapes(self, backend: Dialect) -> list[Shape]:
        """All but the routers that this backend leaves to another."""
        return [
            shape
            for shape in self.shapes_for(backend)
            if shape.kind in backend.kinds or not isinstance(shape, RouterShape)
        ]

    def _choose(
        self, backends: Sequence[str], shapes_for: ShapesFor, named: bool = False, what: str = ""
    ) -> _Placement:
        """The first of `backends` that can run its shapes here."""
        passed_over: defaultdict[str, list[str]] = defaultdict(list)
        for name in backends:
            backend, remarks = dialect(name), list[str]()
            shapes = shapes_for(backend)
            try:
                placement = self._place(backend, shapes, remarks.append, insist=named)
            except InputError as error:
                if not named:
                    passed_over[error.reason].append(name)
                    continue
                if isinstance(error, BackendUnavailable):
                    reason = f"{name} cannot run here: {error.reason}"
                    raise BackendUnavailable(reason, "backend") from error
                raise
            choice = f"using the {name} backend{what and ' for '}{what} on {_count(placement)}"
            self.notice(f"{choice} ({_reasons(passed_over)})" if passed_over else choice)
            for remark in remarks:
                self.notice(remark)
            return placement
        raise InputError(f"no backend can tune {what or 'this'} here ({_reasons(passed_over)})")

    def _place(
        self, backend: Dialect, shapes: Sequence[Shape], remark: Notice, *, insist: bool
    ) -> _Placement:
        engine_shapes(shapes, backend, None, lambda _: None)  # A refusal needs no worker.
        with survey(
            self.pool, backend, self.request.settings, insist=insist, meanwhile=_import_search
        ) as findings:
            fitting = self._on_one_device(findings, remark)
            roomiest = max(fitting, key=lambda finding: finding.device.memory_bytes)
            keys = engine_shapes(shapes, backend, roomiest.device.arch, remark)
            lacking = roomiest.station.shortages(keys)
            # What another sweep holds will be free by the time that this one runs.
            if lacking and roomiest.station.reserve() is None:
                shape, shortage = next(iter(lacking.items()))
                raise InputError(f"{shape} {shortage}")
        return _Placement(
            Target(backend.name, roomiest.device),
            keys,
            [f"{finding.slot.name}: {describe(finding.device)}" for finding in fitting],
            workers=sum(finding.slot.stands_for or 1 for finding in fitting),
        )

    def _on_one_device(self, findings: Sequence[Finding], remark: Notice) -> list[Finding]:
        """The findings of the device that was asked for, or else of the first."""
        matching = on_device(findings, self.request.device)
        for other in matching:
            if other.device != matching[0].device:
                unlike = f"{describe(other.device)} with {other.device.software}"
                remark(f"leaving out {other.slot.name}, as times would not compare: {unlike}")
        return [finding for finding in matching if finding.device == matching[0].device]


def _import_search() -> None:
    """Optuna and SciPy take over a second, which the first compiles should not wait for."""
    import_module("moetune.tuner.search.layer")


def _check_options(request: SweepRequest) -> None:
    if not request.shapes:
        raise InputError("there are no shapes to tune")
    if request.budget is not None and request.budget < 1:
        raise InputError(f"must be at least 1, not {request.budget}", "budget")
    if request.time_limit_s is not None and not 0 < request.time_limit_s < math.inf:
        raise InputError(f"must be above 0 seconds, not {request.time_limit_s}", "time_limit")
    if not 0 <= request.seed <= LARGEST_SEED:
        raise InputError(f"must be from 0 to {LARGEST_SEED}, not {request.seed}", "seed")
    if request.label is not None and len(request.label) > LONGEST_LABEL:
        raise InputError(f"must have at most {LONGEST_LABEL} characters", "label")
    if request.backend != AUTO:
        dialect(request.backend)


def _requested(
    tries: Sequence[tuple[Shape, Candidate]], targets: Mapping[Shape, Target], notice: Notice
) -> dict[Shape, tuple[Candidate, ...]]:
    """Each planned shape's rows of the `--try` tables, which know keys and no workloads."""
    by_key = defaultdict(list)
    for shape, candidate in tries:
        by_key[tuple(shape.key().items())].append(candidate)
    requested = {
        shape: tuple(dict.fromkeys(candidates))
        for shape in targets
        if (candidates := by_key.get(tuple(shape.key().items())))
    }
    if tries and not requested:
        notice("none of the rows to try is for a shape of this sweep")
    return requested


def _count(placement: _Placement) -> str:
    device = describe(placement.target.device)
    return device if placement.workers == 1 else f"{placement.workers} x {device}"


def _reasons(backends_by_reason: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{', '.join(names)}: {why}" for why, names in backends_by_reason.items())
