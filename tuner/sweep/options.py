"""What a sweep keeps of its request, so that any process can carry on with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape, shape_of

Notice = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    """`workers` is each backend's number of devices when the sweep was planned.

    It fixes how layers are divided, and with that the shapes that share a budget.
    """

    budget: int | None
    time_limit_s: float | None
    seed: int
    fresh: bool
    settings: Settings
    workers: Mapping[str, int]
    requested: Mapping[Shape, tuple[Candidate, ...]]

    def to_json(self) -> dict[str, Any]:
        requested = [
            [shape.kind, shape.columns(), [candidate.columns() for candidate in candidates]]
            for shape, candidates in self.requested.items()
        ]
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**plain, "settings": dict(self.settings), "requested": requested}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Options":
        requested = {
            shape_of(kind, columns): tuple(map(Candidate.from_columns, candidates))
            for kind, columns, candidates in stored["requested"]
        }
        return cls(**{**stored, "requested": requested})
