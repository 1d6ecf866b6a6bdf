"""From a request to a plan: which backend, on which devices, for which keys."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from moetune.db import Target
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.shapes import RouterShape, Shape, counted
from moetune.tuner.pools import Pool
from moetune.tuner.pools.probe import DeviceInfo, describe, on_device, probe, shortages
from moetune.tuner.sources import Keys, Notice, ShapeOptions, Sources
from moetune.tuner.sources.options import once_each
from moetune.tuner.sources.presets import preset_rows
from moetune.tuner.sources.rows import Row
from moetune.tuner.sweep import table_rows, upgrades
from moetune.tuner.sweep.options import AUTO
from moetune.tuner.sweep.request import StoredRequest, SweepRequest

CPU_ON_REQUEST = "its winners are of no use on a GPU, so it runs only with --backend cpu"


@dataclass(frozen=True)
class Plan:
    """A request that has been checked against the pool. Making one measures nothing.

    `backend` is that of the MoE shapes, if there are any. `devices` name the workers. The rows
    of a `baseline_label` become the baseline when the sweep is stored.
    """

    backend: str
    targets: Mapping[Shape, Target]
    devices: tuple[str, ...]
    stored: StoredRequest
    planning_s: float
    warnings: tuple[str, ...] = ()
    baseline_label: str | None = None


@dataclass(frozen=True)
class _Placement:
    """One backend's share of a sweep."""

    target: Target
    keys: Keys
    devices: Sequence[DeviceInfo]


def plan(request: SweepRequest, pool: Pool, notice: Notice, *, dry_run: bool = False) -> Plan:
    """Choose a request's backends, devices and keys. A `dry_run` starts no compile.

    Raises InputError if the request cannot be met here.
    """
    start, notice = time.perf_counter(), once_each(notice)
    tries = table_rows.read_tries(request.tries, notice)
    baseline_rows = table_rows.read_baseline(request.baseline)
    placements = _Planner(request, pool, notice, dry_run).place_all()
    first = placements[0]
    backend = backends.dialect(first.target.backend)
    targets = {
        shape: placed.target
        for placed in placements
        for shape in (*placed.keys.shapes, *placed.keys.gates)
    }
    baseline = table_rows.serving_rows(baseline_rows, targets)
    if request.baseline:
        table_rows.require_launchable(baseline, targets, request.baseline.source)
    if request.baseline and (without := len(targets) - len(baseline)):
        lack = f"has no row on this device for {without} of the {counted(len(targets), 'shape')}"
        notice(f"warning: {request.baseline.source} {lack}, so the engine's own is their baseline")
    stored = StoredRequest(
        request.options,
        settings={**first.keys.settings, **request.runner_settings(backend)},
        requested=table_rows.requested_rows(tries, targets, notice),
        baseline={shape: (each.candidate,) for shape, each in baseline.items()},
        baseline_cells=[dict(row.cells) for row, _ in baseline.values() if not row.backend],
        has_baseline=bool(request.baseline or request.baseline_label),
        left_out=[sentence for placed in placements for sentence in placed.keys.left_out],
        planned_by=upgrades.this_moetune(),
    )
    found = (info for placed in placements for info in placed.devices)
    devices = tuple(dict.fromkeys(f"{info.slot.name}: {describe(info.device)}" for info in found))
    seconds = time.perf_counter() - start
    label = request.baseline_label
    return Plan(first.target.backend, targets, devices, stored, seconds, baseline_label=label)


@dataclass(frozen=True)
class _Planner:
    request: SweepRequest
    pool: Pool
    notice: Notice
    dry_run: bool

    def place_all(self) -> list[_Placement]:
        """One backend for the MoE shapes, and another for the routers if that one tunes none."""
        sources, options, skip = self.request.sources, self.request.options, self.request.skip
        named = options.backend != AUTO
        names = [name for name in options.backend_names() if named or name not in skip]
        names.sort(key=lambda name: name != sources.logged_backend)
        placed, routers = self._choose(names, sources, options.shape_options(), named)
        if not routers:
            return placed
        names = [n for n in backends.AUTO_ORDER if RouterShape.kind in backends.dialect(n).kinds]
        others, _ = self._choose(names, as_sources(routers), ShapeOptions(), what="the routers")
        return placed + others

    def _admits_cpu(self) -> bool:
        """Whether the CPU was asked for, or only the demo is tuned."""
        sources, options = self.request.sources, self.request.options
        if options.backend != AUTO and not backends.dialect(options.backend).needs_gpu:
            return True
        is_demo = all(part == preset_rows("demo") for part in sources.parts)
        return is_demo or (options.device or "").lower() == "cpu"

    def _choose(
        self,
        names: Sequence[str],
        sources: Sources,
        options: ShapeOptions,
        named: bool = False,
        what: str = "",
    ) -> tuple[list[_Placement], Sequence[Shape]]:
        """Choose the backend that runs here and lacks the fewest rows.

        Returns its placement, and the routers that it cannot tune.
        """
        passed_over: defaultdict[str, list[str]] = defaultdict(list)
        nearest: set[str] = set()
        previews: dict[str, Keys | InputError] = {}
        for name in names:
            try:  # A refusal needs no worker.
                previews[name] = sources.keys(
                    options, backends.dialect(name), None, lambda _: None
                )
            except InputError as error:
                previews[name] = error
        refusals = [each for each in previews.values() if isinstance(each, InputError)]
        if len(refusals) == len(names) and len({each.args for each in refusals}) == 1:
            raise refusals[0]
        for name in sorted(names, key=lambda name: _rank(name, previews[name])):
            preview, remarks = previews[name], list[str]()
            try:
                if isinstance(preview, InputError):
                    raise preview
                if not preview.shapes:
                    return [], preview.routers
                backend = backends.dialect(name)
                if not (backend.needs_gpu or self._admits_cpu()):
                    raise BackendUnavailable(CPU_ON_REQUEST)
                placed = self._place(backend, sources, options, preview, remarks.append, named)
            except InputError as error:
                if not named:
                    passed_over[error.reason].append(name)
                    if error is not preview and not isinstance(error, BackendUnavailable):
                        nearest.add(error.reason)
                    continue
                if isinstance(error, BackendUnavailable):
                    reason = f"{name} cannot run here: {error.reason}"
                    raise BackendUnavailable(reason, "backend") from error
                raise
            purpose = f" for {what}" if what else ""
            choice = f"using the {name} backend{purpose} on {_count(placed)}"
            self.notice(f"{choice} ({_reasons(passed_over)})" if passed_over else choice)
            for remark in remarks:
                self.notice(remark)
            return [placed], placed.keys.routers
        # Where a backend could run but for the request, its reason matters most.
        reasons = _reasons(
            dict(sorted(passed_over.items(), key=lambda each: each[0] not in nearest))
        )
        raise InputError(f"no backend can tune {what or 'this'} here ({reasons})")

    def _place(
        self,
        backend: Dialect,
        sources: Sources,
        options: ShapeOptions,
        preview: Keys,
        remark: Notice,
        insist: bool,
    ) -> _Placement:
        settings = {**preview.settings, **self.request.runner_settings(backend)}
        upcoming = () if self.dry_run else preview.shapes
        with probe(
            self.pool,
            backend,
            settings,
            insist=insist,
            upcoming=upcoming,
            meanwhile=_import_ahead,
        ) as found:
            fitting = _on_one_device(on_device(found, self.request.options.device), remark)
            roomiest = max(fitting, key=lambda info: info.device.memory_bytes)
            session, device = roomiest.session, roomiest.device
            keys = sources.keys(options, backend, device.arch, remark)
            # What another sweep holds will be free by the time that this one runs.
            if not roomiest.is_timing and session.reserve() is None:
                for shape, shortage in shortages(session, device, keys.shapes).items():
                    raise InputError(f"{shape} {shortage}")
        return _Placement(Target(backend.name, device), keys, fitting)


def _on_one_device(found: Sequence[DeviceInfo], remark: Notice) -> list[DeviceInfo]:
    """The devices that are like the first, since times on others would not compare."""
    first, fitting = found[0].device, []
    for info in found:
        device = replace(info.device, software=first.software) if info.is_timing else info.device
        if device == first:
            fitting.append(info)
        else:
            unlike = f"{describe(device)} with {device.software}"
            remark(f"leaving out {info.slot.name}, as times would not compare: {unlike}")
    return fitting


def _rank(name: str, preview: Keys | InputError) -> tuple[bool, int]:
    """A backend's sort key. A GPU backend that lacks some rows still comes before the CPU."""
    left_out = 0 if isinstance(preview, InputError) else len(preview.left_out)
    return not backends.dialect(name).needs_gpu, left_out


def as_sources(shapes: Sequence[Shape]) -> Sources:
    """A plain list of shapes, in the form that a request takes."""
    return Sources(([Row(shape, "", checkpoint=None) for shape in shapes],))


def _import_ahead() -> None:
    """Import Optuna, SciPy and Alembic while a worker starts, since they take seconds."""
    for module in ("moetune.tuner.sweep.scheduler", "moetune.db.migrations"):
        import_module(module)


def _count(placed: _Placement) -> str:
    count = sum(info.slot.represents or 1 for info in placed.devices)
    device = describe(placed.target.device)
    return f"{count} x {device}" if count > 1 else device


def _reasons(backends_by_reason: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{', '.join(names)}: {why}" for why, names in backends_by_reason.items())
