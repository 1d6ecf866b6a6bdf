"""Candidates, and the spaces they are drawn from. All of it is plain, picklable data."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any

ParamValue = int | float | str | bool
Params = tuple[tuple[str, ParamValue], ...]


def frozen_params(params: Mapping[str, ParamValue]) -> Params:
    return tuple(sorted(params.items()))


@dataclass(frozen=True)
class Candidate:
    """A whole configuration. `params` holds the settings that only one backend has."""

    kernel_name1: str = ""
    kernel_name2: str = ""
    block_m: int = 0
    ksplit: int = 0
    use_non_temporal_load: bool = False
    params: Params = ()

    def columns(self) -> dict[str, Any]:
        """The fields under their public names, ready for JSON."""
        return {
            "kernelName1": self.kernel_name1,
            "kernelName2": self.kernel_name2,
            "block_m": self.block_m,
            "ksplit": self.ksplit,
            "use_non_temporal_load": self.use_non_temporal_load,
            "params": dict(self.params),
        }

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> "Candidate":
        return cls(
            columns["kernelName1"],
            columns["kernelName2"],
            columns["block_m"],
            columns["ksplit"],
            bool(columns["use_non_temporal_load"]),
            frozen_params(columns["params"]),
        )

    def __str__(self) -> str:
        parts = [self.kernel_name1, self.kernel_name2, f"block_m={self.block_m}"]
        if self.ksplit:
            parts.append(f"ksplit={self.ksplit}")
        if self.use_non_temporal_load:
            parts.append("nt")
        parts += [f"{name}={json.dumps(value)}" for name, value in self.params]
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Option:
    """One choice for one stage.

    `features` place it among its neighbours, in natural units: a tile of 128 is 128, a flag
    is 0 or 1. Options with one `compile_key` share machine code, across token counts too.
    The feature `estimate_us`, if every option has it, is a rough guess at the stage's time.
    """

    name: str
    features: Mapping[str, float] = field(hash=False)
    compile_key: str
    params: Params = ()


@dataclass(frozen=True)
class Group:
    """Shared settings and one or two lists of stage options, of which every pair is legal.

    A group that is not `stock` runs only on an engine that moetune has patched.
    """

    family: str
    block_m: int
    stages: tuple[tuple[Option, ...], ...]
    ksplit: int = 0
    use_non_temporal_load: bool = False
    params: Params = ()
    stock: bool = True

    def candidate(self, *options: Option) -> Candidate:
        """The candidate made of one option from each stage."""
        params = dict(self.params)
        for option in options:
            params.update(option.params)
        return Candidate(
            options[0].name,
            options[1].name if len(options) > 1 else "",
            self.block_m,
            self.ksplit,
            self.use_non_temporal_load,
            frozen_params(params),
        )

    def __iter__(self) -> Iterator[Candidate]:
        return (self.candidate(*options) for options in product(*self.stages))

    def __len__(self) -> int:
        return prod(map(len, self.stages))


@dataclass(frozen=True)
class Space:
    """What can be tried on one shape, and what runs without moetune.

    `default` is the engine's heuristic and `shipped` the row of a table that comes with it.
    Neither has to lie in a group. `starts` are the backend's own promising first guesses.

    `peer` is what the serving engine runs in place of this backend's kernels. The runner's
    `time` accepts it, and it is timed beside the winner for comparison, but never wins.
    `bucket_tokens` are other token counts that this shape's row serves: a challenger must not
    be slower there. A sweep prints each distinct one of the `warnings` once.
    """

    groups: tuple[Group, ...]
    default: Candidate
    shipped: Candidate | None = None
    starts: tuple[Candidate, ...] = ()
    peer: Candidate | None = None
    bucket_tokens: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Candidate]:
        return (candidate for group in self.groups for candidate in group)

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def family_counts(self) -> str:
        """How many candidates each family has, the largest first, as a line of text."""
        counts: Counter[str] = Counter()
        for group in self.groups:
            counts[group.family] += len(group)
        return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
