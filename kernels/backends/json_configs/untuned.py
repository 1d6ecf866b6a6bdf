"""What an engine runs on a layer before it is given our file. Imports no torch.

A sweep records this, since an export may run on a machine without the engine.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise

from moetune.kernels.backends.json_configs.configs import TOKENS, Config
from moetune.kernels.buckets import nearest_bucket

# An eighth of an octave apart, up to a million tokens.
PROBES = frozenset(round(2 ** (step / 8)) for step in range(161))


@dataclass(frozen=True)
class Untuned:
    """The configs that an engine picks for one layer, by token count.

    `configs[i]` runs from `starts[i]` tokens up. `shipped_tokens` are the keys of its own file.
    With a `_down` file, a server may run the second GEMM in a way that was not measured.
    Calls below `sorts_from` tokens skip the sort, and run another variant of the kernel.
    A winner serves no call across one of the `borders`, where another config was the one to beat.
    """

    file_name: str
    starts: list[int]
    configs: list[Config]
    shipped_tokens: list[int]
    has_down_file: bool = False
    sorts_from: int = 1
    borders: list[int] = field(default_factory=list)

    @classmethod
    def probe(
        cls, file_name: str, lookup: Callable[[int], Config], shipped_tokens: Collection[int] = ()
    ) -> "Untuned":
        """Finds each token count at which `lookup` changes its answer."""

        def changes(low: int, high: int) -> list[int]:
            if lookup(low) == lookup(high):
                return []
            middle = (low + high) // 2
            return [high] if middle == low else changes(low, middle) + changes(middle, high)

        spans = pairwise(sorted(PROBES.union(token for token in shipped_tokens if token > 0)))
        starts = [1, *(start for span in spans for start in changes(*span))]
        return cls(file_name, starts, [lookup(start) for start in starts], sorted(shipped_tokens))

    def at(self, token: int) -> Config:
        return self.configs[max(bisect_right(self.starts, token) - 1, 0)]

    def serving_count(self, token: int, counts: Collection[int]) -> int | None:
        """Which of the `counts` may serve a call with its winner, if any may."""
        nearest = nearest_bucket(token, _within_borders(token, counts, self.borders))
        is_alike = nearest and (token < self.sorts_from) == (nearest < self.sorts_from)
        return nearest if is_alike else None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Untuned":
        return cls(**json.loads(text))


def bucket(
    token: int, largest: int, counts: Collection[int] = TOKENS, borders: Sequence[int] = ()
) -> range:
    """The calls that are nearer to `token` than to the other `counts` within its `borders`.

    Where no count or border lies above, they end at `largest`.
    """
    others = _within_borders(token, counts, borders)
    below = max((count for count in others if count < token), default=None)
    above = min((count for count in others if count > token), default=None)
    first = max((border for border in borders if border <= token), default=1)
    last = min((border - 1 for border in borders if border > token), default=max(token, largest))
    return range(
        (below + token) // 2 + 1 if below else first, ((token + above) // 2 if above else last) + 1
    )


def _within_borders(token: int, counts: Collection[int], borders: Sequence[int]) -> list[int]:
    side = bisect_right(borders, token)
    return [count for count in counts if bisect_right(borders, count) == side]
