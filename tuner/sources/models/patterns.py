"""Which of a checkpoint's module patterns reach its routed experts.

A pattern is a module's name, a glob, or a regular expression after `re:`. A config lists no
modules, so patterns are tried on sample names.
"""

import math
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import regex

from moetune.kernels.errors import InputError

# Patterns are users' text. These bound the time and the memory that they can take.
PATIENCE_S = 5.0
_LONGEST_PATTERN = 20_000
_MOST_REPEATS = 10_000

_ROOTS = ("model", "language_model.model", "model.language_model")
# The first layers are often dense, so patterns for every MoE layer may leave them out.
_LAYERS = (5, 17, 30, 99)
# The block that holds a layer's experts, and their second projection.
_USUAL_BLOCKS = (("mlp", "down_proj"), ("block_sparse_moe", "w2"))
_RARE_BLOCKS = (
    ("ffn", "down_proj"),
    ("ffn", "w2"),
    ("feed_forward", "down_proj"),
    ("mixer", "down_proj"),
    ("moe", "down_proj"),
)
_ONE_LAYER = regex.compile(r"(?!.*\|).*?layers\\?\.\d+\\?\.")
_ROUTED_EXPERTS = regex.compile(
    r"(?<![a-z_])experts|(?<![a-z_])moe[.\\]+(?:up|down|gate)_proj|(?<!Shared)Experts$|^FusedMoE$"
)


def naming_experts(patterns: Iterable[str]) -> list[str]:
    """The patterns that spell routed experts or their class, other than to rule them out."""
    return [
        pattern
        for pattern in patterns
        if _ROUTED_EXPERTS.search(pattern) and "(?!" not in pattern and "(?<!" not in pattern
    ]


def covering_some_layer(patterns: Iterable[str]) -> list[str]:
    """The patterns that match the routed experts of at least one layer."""
    return [pattern for pattern, layers in _covered_layers(patterns, rare=True) if layers]


def covering_typical_layer(patterns: Iterable[str]) -> list[str]:
    """The patterns that match the routed experts of one early layer, which stands for all."""
    covered = _covered_layers(patterns, rare=False)
    return [pattern for pattern, layers in covered if _LAYERS[0] in layers]


def covering_every_layer(patterns: Iterable[str]) -> list[str]:
    """The patterns that match the routed experts whatever their layer's number."""
    # Some toolkits write a pattern for each of many thousand weights.
    general = (pattern for pattern in patterns if not _ONE_LAYER.match(pattern))
    covered = _covered_layers(general, rare=False)
    return [pattern for pattern, layers in covered if layers == set(_LAYERS)]


def _covered_layers(patterns: Iterable[str], *, rare: bool) -> Iterator[tuple[str, set[int]]]:
    """Each pattern's sample layers. Without `rare`, a rare block must come with `experts`.

    In most models `ffn` or `mixer` is another module, such as one in a vision tower.
    """
    usual, every = _samples(_USUAL_BLOCKS), _samples(_USUAL_BLOCKS + _RARE_BLOCKS)
    deadline = time.monotonic() + PATIENCE_S
    for pattern in patterns:
        names = every if rare or "experts" in pattern else usual
        yield pattern, {names[name] for name in _matches(pattern, names, deadline)}


def _samples(blocks: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Names of experts, stacked and one by one, each with its layer."""
    return {
        f"{root}.layers.{layer}.{block}.experts{inside}": layer
        for block, projection in blocks
        for inside in ("", f".{projection}", f".0.{projection}")
        for root in _ROOTS
        for layer in _LAYERS
    }


def _matches(pattern: str, names: Iterable[str], deadline: float) -> list[str]:
    # A module's name covers what is inside it.
    if not pattern.startswith("re:") and "*" not in pattern:
        inside = f"{pattern}."
        return [name for name in names if name == pattern or name.startswith(inside)]
    try:
        if len(pattern) > _LONGEST_PATTERN or time.monotonic() > deadline:
            raise TimeoutError
        if not pattern.startswith("re:"):
            return [name for name in names if fnmatchcase(f"{name}.", f"{pattern}.*")]
        repeats = (int(count) or 1 for count in regex.findall(r"\{(\d{1,9})", pattern))
        if math.prod(repeats) > _MOST_REPEATS:
            raise TimeoutError
        match = regex.compile(pattern.removeprefix("re:"), cache_pattern=False).match
        return [name for name in names if match(name, timeout=max(deadline - time.monotonic(), 0))]
    except regex.error as error:
        raise InputError(f"{pattern!r:.100} is no regular expression: {error}") from None
    except (TimeoutError, RecursionError):
        reason = f"{pattern!r:.100} is too costly to tell whether it covers the experts"
        raise InputError(reason) from None
