"""Replaces a file in one step, so that a reader sees either the old one or the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields an empty file to fill, which replaces `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".moetune-{uuid.uuid4().hex}.tmp")
    draft.touch(exist_ok=False)
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
