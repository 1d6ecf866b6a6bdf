"""What a user asks of a sweep. The command line, HTTP and Python all build this one value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moetune.kernels import backends
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS
from moetune.tuner.sources import ShapeOptions, Sources

AUTO = "auto"
LARGEST_SEED = 2**32 - 1
LONGEST_LABEL = 200


@dataclass(frozen=True)
class SweepRequest:
    """A sweep's parsed sources and its options. Raises InputError for an option out of range.

    `shapes` are sources, or a plain list; planning turns them into each backend's keys. A
    `budget` of None is exhaustive, and `min_gain` is in percent. `tries` are tables, or single
    shapes and candidates. `settings` go to the runners. `origin` is how the user gave the
    request, as JSON values, and is stored for reports.

    With `deterministic` None, a backend that can keep its sums in a fixed order does so. True
    also rules out the backends that cannot, and False admits any order.
    """

    shapes: Sources | Sequence[Shape]
    backend: str = AUTO
    device: str | None = None
    budget: int | None = DEFAULT_BUDGET
    time_limit_s: float | None = None
    seed: int = 0
    tries: Sequence[TunedTable | tuple[Shape, Candidate]] = ()
    fresh: bool = False
    label: str | None = None
    settings: Settings = field(default_factory=dict)
    shape_options: ShapeOptions = field(default_factory=ShapeOptions)
    baseline: TunedTable | None = None
    min_gain: float = 0.0
    sampler: str = SAMPLERS[0]
    patched: bool = False
    deterministic: bool | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.shapes:
            raise InputError("there are no shapes to tune")
        if self.budget is not None and self.budget < 1:
            raise InputError(f"must be at least 1, not {self.budget}", "budget")
        if self.time_limit_s is not None and not 0 < self.time_limit_s < math.inf:
            raise InputError(f"must be above 0 seconds, not {self.time_limit_s}", "time_limit")
        if not 0 <= self.seed <= LARGEST_SEED:
            raise InputError(f"must be from 0 to {LARGEST_SEED}, not {self.seed}", "seed")
        if self.label is not None and len(self.label) > LONGEST_LABEL:
            raise InputError(f"must have at most {LONGEST_LABEL} characters", "label")
        if not 0 <= self.min_gain < math.inf:
            raise InputError(f"must be a percentage from 0 up, not {self.min_gain}", "min_gain")
        if self.sampler not in SAMPLERS:
            reason = f"{self.sampler!r:.40} is not one of {', '.join(SAMPLERS)}"
            raise InputError(reason, "sampler")
        self.backends()

    def backends(self) -> list[str]:
        """The backends to consider, in order: the one that is named, or those of `auto`."""
        names = list(backends.AUTO_ORDER) if self.backend == AUTO else [self.backend]
        for option, asked, ability in (
            ("patched", self.patched, "has_patched_tier"),
            ("deterministic", self.deterministic, "can_be_deterministic"),
        ):
            able = [each.name for each in backends.dialects() if getattr(each, ability)]
            names = [name for name in names if backends.dialect(name).name in able or not asked]
            if not names:
                reason = f"is for the {' or '.join(able)} backend, not {self.backend}"
                raise InputError(reason, option)
        return names

    def runner_settings(self, backend: Dialect) -> Settings:
        in_fixed_order = backend.can_be_deterministic and self.deterministic is not False
        flags = {"patched": self.patched, "deterministic": in_fixed_order}
        return {**self.settings, **{name: True for name, asked in flags.items() if asked}}


def parse_budget(budget: int | str) -> int | None:
    """Trials per shape, or None for `all`."""
    text = str(budget).strip().lower()
    if text == "all":
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise InputError(f"must be a whole number above 0, or all, not {text[:40]!r}", "budget")
    return int(text)
