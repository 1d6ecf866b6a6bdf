"""Keeps Python's garbage collector away from what a process loads once and keeps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """A large import spends seconds on collections that find nothing, and slows later ones."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_all() -> None:
    gc.unfreeze()
    gc.collect()
