"""Grouping by a key, for items that come in any order."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The items of each key, both in the order met. A key that none has reads as empty."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
