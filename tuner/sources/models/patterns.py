"""Which of a checkpoint's module patterns reach its experts, and in which layers.

A pattern is a module's name, a glob, or a regular expression after `re:`. A config lists no
modules, so patterns are tried on the names that experts usually have.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

import regex

from moetune.kernels.errors import InputError
from moetune.tuner.sources.models.families import USUAL_BLOCKS

# Patterns are users' text. These bound the time and the memory that they can take.
PATIENCE_S = 5.0
_LONGEST_PATTERN = 20_000
_MOST_REPEATS = 10_000

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")
# For a config that does not count its layers. The first ones are often dense.
_SAMPLE_LAYERS = (5, 17, 30, 99)
# Each block that may hold a layer's experts, and the names of their second projection.
BLOCKS = {
    "mlp": ("down_proj",),
    "block_sparse_moe": ("w2",),
    "ffn": ("down_proj", "w2"),
    "feed_forward": ("down_proj", "w2"),
    "mixer": ("down_proj",),
    "moe": ("down_proj",),
}
_ONE_LAYER = regex.compile(r"(?![^(]*\|)[^(]*?layers\\?\.(\d{1,9})(?:\\?\.|\$?$)")
_LATER_EXPERT = regex.compile(r"[^(|]*experts\\?\.[1-9]\d*\\?\.")
_DRAFT = regex.compile(r"(?<![a-z])(?:mtp|nextn|draft|dspark|eagle)(?![a-z])")
_ROUTED_EXPERTS = regex.compile(
    r"(?<![a-z_])experts|(?<![a-z_])moe[.\\]+(?:up|down|gate)_proj|(?<!Shared)Experts$|^FusedMoE$"
)
_SHARED_EXPERTS = regex.compile(r"shared?_experts?(?![a-z_])")
_KNOWN_MODULES = regex.compile(
    r"(?i)att(?:n|ention)|mlp|ffn|feed_forward|mixer|mamba|moe|expert|router|gate|head|embed|vis"
    r"|linear|norm|[qkvo]\W*_\w*proj|\bw(?:[qkvo]|kv)(?![a-z])"
)


@dataclass(frozen=True)
class Modules:
    """A model's routed experts, or its `shared` ones.

    `moe_layers` are the layers that have them, if the config says. `depth` counts all its layers,
    so that any with a higher number is a draft model's. `blocks` are those that hold them in this
    model. In it, any other may be another module, such as one of a vision tower.
    """

    moe_layers: tuple[int, ...] = ()
    depth: int | None = None
    blocks: tuple[str, ...] = USUAL_BLOCKS
    shared: bool = False
    deadline: float = field(default_factory=lambda: time.monotonic() + PATIENCE_S)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.moe_layers or _SAMPLE_LAYERS

    def named_by(self, pattern: str) -> bool:
        """Whether a pattern spells these modules or their class, other than to rule them out."""
        words = _SHARED_EXPERTS if self.shared else _ROUTED_EXPERTS
        return bool(words.search(pattern)) and "(?!" not in pattern and "(?<!" not in pattern

    def is_drafts(self, pattern: str) -> bool:
        """Whether a pattern is for a draft (MTP) model alone."""
        layer = _one_layer(pattern)
        is_beyond = layer is not None and self.depth is not None and layer >= self.depth
        return is_beyond or (bool(_DRAFT.search(pattern)) and not self.covered([pattern]))

    def covered(self, patterns: Iterable[str], *, rare: bool = False) -> set[int]:
        """The layers in which some pattern matches these modules.

        Without `rare`, a pattern must spell `expert` to match outside the model's own blocks.
        """
        found: set[int] = set()
        for pattern in patterns:
            # Some toolkits write a pattern for each of many thousand weights.
            layer = _one_layer(pattern)
            if layer is None:
                found |= self._covered_by(pattern, self.layers, rare=rare)
            elif layer not in found and not _LATER_EXPERT.match(pattern):
                is_moe = layer in self.moe_layers or (
                    not self.moe_layers and self.named_by(pattern)
                )
                found |= self._covered_by(pattern, [layer] if is_moe else [], rare=rare)
        return found

    def _covered_by(self, pattern: str, layers: Iterable[int], *, rare: bool) -> set[int]:
        matches = _matcher(pattern, self.deadline)
        blocks = tuple(BLOCKS) if rare or "expert" in pattern else self.blocks
        # A pattern with no digit can tell layers apart only by the length of their numbers.
        has_digits = any(map(str.isdigit, pattern))
        alike: dict[int, list[int]] = {}
        for layer in layers:
            alike.setdefault(layer if has_digits else len(str(layer)), []).append(layer)
        return {
            layer
            for group in alike.values()
            if any(map(matches, _names(group[0], blocks, self.shared)))
            for layer in group
        }


def is_understood(pattern: str) -> bool:
    """Whether a pattern that matches no experts spells some module, and so means another."""
    return bool(_KNOWN_MODULES.search(pattern)) or _one_layer(pattern) is not None


def _one_layer(pattern: str) -> int | None:
    found = _ONE_LAYER.match(pattern) if len(pattern) <= _LONGEST_PATTERN else None
    # In a regular expression, `layers.1.*` is for the layers 10 to 19 too.
    if found is None or (
        pattern.startswith("re:") and pattern[found.end(1) :][:2] in (".*", ".+")
    ):
        return None
    return int(found[1])


@lru_cache(maxsize=1024)
def _names(layer: int, blocks: tuple[str, ...], shared: bool) -> list[str]:
    """The names that one layer's experts may have, stacked and one by one."""
    modules = ("shared_experts", "shared_expert") if shared else ("experts", "experts.0")
    return [
        f"{root}layers.{layer}.{block}.{module}{inside}"
        for block in blocks
        for module in modules
        for inside in ("", *(f".{projection}" for projection in BLOCKS[block]))
        for root in _ROOTS
    ]


def _matcher(pattern: str, deadline: float) -> Callable[[str], bool]:
    """What tells whether a pattern covers a name. A module's name covers what is inside it."""
    if not pattern.startswith("re:") and "*" not in pattern:
        return lambda name: f"{name}.".startswith(f"{pattern}.")
    too_costly = InputError(
        f"{pattern!r:.100} is too costly to tell whether it covers the experts"
    )
    repeats = (int(count) or 1 for count in regex.findall(r"\{(\d{1,9})", pattern))
    if len(pattern) > _LONGEST_PATTERN or math.prod(repeats) > _MOST_REPEATS:
        raise too_costly
    try:
        is_glob = not pattern.startswith("re:")
        expression = None if is_glob else regex.compile(pattern[3:], cache_pattern=False)
    except regex.error as error:
        raise InputError(f"{pattern!r:.100} is no regular expression: {error}") from None
    except RecursionError:
        raise too_costly from None

    def matches(name: str) -> bool:
        try:
            if (time_left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if expression is None:
                return fnmatchcase(f"{name}.", f"{pattern}.*")
            return expression.match(name, timeout=time_left) is not None
        except (TimeoutError, RecursionError):
            raise too_costly from None

    return matches
