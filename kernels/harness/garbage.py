"""Keeps Python's garbage collector away from what a process loads once and keeps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """Pauses collection during a large import, and then exempts what was loaded from it.

    The import would spend seconds on collections that find nothing, and slow down later ones.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_all() -> None:
    gc.unfreeze()
    gc.collect()
