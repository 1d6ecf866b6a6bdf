"""The ETags of labels' tables, kept so that polling an unchanged label builds no table."""

import hashlib
import json
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from moetune.kernels.errors import MoetuneError
from moetune.kernels.table.writing import replacing
from moetune.tuner.sweep.upgrades import this_moetune

MOST_TAGS = 10_000


class TableTags:
    """ETags by request and release. A release's table never changes, so none goes stale.

    They outlast a restart in the file at `path`. Losing that only costs a build of each table.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._tags = OrderedDict[str, str]()
        with suppress(OSError, ValueError, AttributeError):
            self._tags.update((key, str(tag)) for key, tag in json.loads(path.read_text()).items())

    def get(self, request: object) -> str | None:
        with self._lock:
            if (key := _key(request)) in self._tags:
                self._tags.move_to_end(key)
            return self._tags.get(key)

    def put(self, request: object, tag: str) -> None:
        with self._lock:
            if self._tags.get(key := _key(request)) == tag:
                return
            self._tags[key] = tag
            if len(self._tags) > MOST_TAGS:
                self._tags.popitem(last=False)
            # A server on a read-only mount keeps them in memory alone.
            with suppress(OSError, MoetuneError), replacing(self._path) as draft:
                draft.write_text(json.dumps(self._tags))


def _key(request: object) -> str:
    return hashlib.sha256(ascii((_writers(), request)).encode()).hexdigest()


@cache
def _writers() -> list[str]:
    """The versions of the code that writes tables. An upgrade may spell a release otherwise."""
    plugins = (each.dist for each in entry_points(group="moetune.backends") if each.dist)
    return [this_moetune(), *sorted(f"{each.name}={each.version}" for each in plugins)]
