"""The errors for filters that match nothing, or too much."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.shapes import MoeShape

# What a lookup can say of a MoE call. A clamp can give a layer rows of its own.
CALL_COLUMNS = tuple(
    each.name
    for each in fields(MoeShape)
    if each.name not in set(MoeShape.SPARSE_COLUMNS) - {"swiglu_limit"}
)


class NothingFound(MoetuneError):
    """No winner matches. `nearby` says what is tuned instead, nearest first."""

    def __init__(self, reason: str, nearby: Sequence[str] = ()) -> None:
        heading = f"{reason}. Tuned nearby:" if nearby else reason
        super().__init__("\n  ".join([heading, *nearby]))
        self.nearby = tuple(nearby)


class SeveralMatches(InputError):
    """The filters leave more than one choice. Each of `choices` holds the filters for one."""

    def __init__(self, reason: str, choices: Sequence[Mapping[str, Any]]) -> None:
        lines = [f"{reason}; add the filters of one:", *map(spelled, choices)]
        super().__init__("\n  ".join(lines))
        self.choices = tuple(choices)


def spelled(values: Mapping[str, Any]) -> str:
    """Filters as `name=value` words, each safe to paste into a shell."""
    return " ".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items())
