"""A model's config as one set of keys, each of which remembers where it came from."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE
from moetune.kernels.table.text import require_shallow
from moetune.tuner.sources.limits import MAX_LAYERS
from moetune.tuner.sources.models import families


class Entry(NamedTuple):
    """A value, and the path of the key that holds it."""

    value: Any
    path: str

    def __str__(self) -> str:
        return f"{self.path}={self.value!r:.60}"


@dataclass(frozen=True)
class Config:
    """The language model's keys, and those of the configs around it, innermost first."""

    entries: Mapping[str, Entry]
    outer: tuple[Mapping[str, Entry], ...] = ()

    @classmethod
    def of(cls, document: object) -> "Config":
        if not isinstance(document, Mapping):
            raise InputError("must be a JSON object, as a model's config.json is")
        require_shallow(document)
        levels = [_entries(document, "")]
        while inner := _section(levels[0], families.LANGUAGE_SECTIONS):
            levels.insert(0, _entries(inner.value, f"{inner.path}."))
        # Some wrappers leave their section empty, or keep the MoE keys beside it.
        holder = next((level for level in levels if level.keys() & families.EXPERTS), levels[0])
        entries = dict(holder)
        for name in families.MOE_SECTIONS:
            if section := _section(holder, [name]):
                for key, entry in _entries(section.value, f"{section.path}.").items():
                    entries.setdefault(key, entry)
                    entries[f"{name}.{key}"] = entry
        return cls(entries, tuple(level for level in levels if level is not holder))

    def family(self) -> tuple[families.Family, str]:
        """The family, and the key that names it. Any unknown one is read by its keys alone."""
        for key in ("model_type", "architectures"):
            for level in (self.entries, *self.outer):
                if key in level and (family := families.family_of(str(level[key].value))):
                    return family, str(level[key])
        return families.Family(), ""

    def names(self) -> tuple[str, ...]:
        """The types and classes that the model and its wrappers give themselves, folded."""
        levels = (self.entries, *self.outer)
        keys = ("model_type", "architectures")
        found = (level[key].value for level in levels for key in keys if key in level)
        return tuple(families.folded(str(name)) for name in found)

    def first(self, keys: Iterable[str]) -> Entry | None:
        return next((self.entries[key] for key in keys if key in self.entries), None)

    def inherited(self, keys: Iterable[str]) -> Entry | None:
        """A setting that may stand at any level."""
        levels = (self.entries, *self.outer)
        return next((level[key] for level in levels for key in keys if key in level), None)

    def number(self, keys: Iterable[str]) -> Entry | None:
        """The whole number that `keys` are names for. Those that are present must agree."""
        names = [f"{section}{key}" for key in keys for section in _PREFIXES]
        found = [_whole(self.entries[name]) for name in names if name in self.entries]
        for other in found[1:]:
            if other.value != found[0].value:
                raise InputError(f"the keys {found[0]} and {other} conflict")
        return found[0] if found else None

    def per_layer(self) -> list["Config"]:
        """One config for each kind of layer, where sizes are listed layer by layer."""
        blocks = self.entries.get("block_configs")
        if blocks and isinstance(blocks.value, list):
            _require_few_layers(blocks)
            overlays = [
                _entries(block, f"{blocks.path}[{index}].")
                for index, block in enumerate(blocks.value)
                if isinstance(block, Mapping) and block.get("block_type") == "moe"
            ]
        else:
            overlays = self._listed_sizes()
        common = dict(self.entries)
        return [Config(ChainMap(overlay, common), self.outer) for overlay in overlays or [{}]]

    def at_layer(self, index: int) -> "Config":
        """The config with one layer's listed limits. Beyond a list's end, a layer has none."""
        overlay = {
            key: _item(entry, index) if index < len(entry.value) else Entry(0, entry.path)
            for key, entry in self.listed_limits().items()
        }
        return Config(ChainMap(overlay, self.entries), self.outer) if overlay else self  # type: ignore[arg-type]

    def listed_limits(self) -> dict[str, Entry]:
        keys = (*families.ACTIVATION_CONSTANTS["limit"], *families.SHARED_LIMIT)
        found = {key: entry for key in keys if (entry := self.entries.get(key))}
        lists = {key: entry for key, entry in found.items() if isinstance(entry.value, list)}
        for entry in lists.values():
            _require_few_layers(entry)
        return lists

    def draft(self) -> "Config | None":
        """The config of the checkpoint's own draft model, if it has sizes of its own."""
        entries = dict(self.entries)
        for keys, prefix in product(
            (*families.SIZES, ("block_configs",)), families.DRAFT_PREFIXES
        ):
            if (own := self.first(prefix + key for key in keys)) and own.value:
                entries = {key: entry for key, entry in entries.items() if key not in keys}
                entries[keys[0]] = own
        return Config(entries, self.outer) if entries != self.entries else None

    def _listed_sizes(self) -> list[dict[str, Entry]]:
        lists = {key: entry for key in families.PER_LAYER if (entry := self.entries.get(key))}
        lists = {key: entry for key, entry in lists.items() if isinstance(entry.value, list)}
        varying = [e for e in lists.values() if any(item != e.value[0] for item in e.value)]
        if len({len(entry.value) for entry in varying}) > 1:
            paths = " and ".join(entry.path for entry in varying)
            raise InputError(f"the lists {paths} differ in length")
        for entry in lists.values():
            _require_few_layers(entry)
        count = len(varying[0].value) if varying else 1
        return [
            {key: _item(entry, index if entry in varying else 0) for key, entry in lists.items()}
            for index in range(count)
        ]


_PREFIXES = ("", *(f"{section}." for section in families.MOE_SECTIONS))


def _entries(section: Mapping[Any, Any], prefix: str) -> dict[str, Entry]:
    """A section's keys, without the nulls and empty lists that mark what a model lacks."""
    items = ((str(key), value) for key, value in section.items() if value not in (None, []))
    return {key: Entry(value, prefix + key) for key, value in items}


def _section(entries: Mapping[str, Entry], names: Iterable[str]) -> Entry | None:
    present = (entries[name] for name in names if name in entries)
    return next((entry for entry in present if isinstance(entry.value, Mapping)), None)


def _require_few_layers(entry: Entry) -> None:
    if len(entry.value) > MAX_LAYERS:
        raise InputError(f"lists more than {MAX_LAYERS:,} layers, the limit", entry.path)


def _item(entry: Entry, index: int) -> Entry:
    return Entry(entry.value[index] or 0, f"{entry.path}[{index}]")


def _whole(entry: Entry) -> Entry:
    value = entry.value
    if isinstance(value, str) and value.isdecimal() and len(value) < 12:
        value = int(value)
    if type(value) not in (int, float) or not 0 <= value <= LARGEST_SIZE or value % 1:
        reason = f"must be a whole number from 0 to {LARGEST_SIZE}, not {value!r:.40}"
        raise InputError(reason, entry.path)
    return Entry(int(value), entry.path)
