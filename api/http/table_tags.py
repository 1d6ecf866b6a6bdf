"""The ETags of labels' tables, kept so that polling an unchanged label builds no table."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

MOST_TAGS = 10_000


class TableTags:
    """ETags by request and release. A release's table never changes, so none goes stale."""

    def __init__(self) -> None:
        self._tags = OrderedDict[Hashable, str]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> str | None:
        with self._lock:
            if key in self._tags:
                self._tags.move_to_end(key)
            return self._tags.get(key)

    def put(self, key: Hashable, tag: str) -> None:
        with self._lock:
            self._tags[key] = tag
            if len(self._tags) > MOST_TAGS:
                self._tags.popitem(last=False)
