"""Opt-in changes to a running AITER, for what it cannot read from a row.

patch = aiter_patch.apply("tuned_fmoe.csv")   # before the engine captures its graphs
patch.undo()
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

from moetune.kernels.aiter_patch.buffers import reusing_buffers
from moetune.kernels.aiter_patch.per_row import honouring_rows
from moetune.kernels.aiter_patch.rules import Rule, following_rules
from moetune.kernels.aiter_patch.tiles import registering_tiles
from moetune.kernels.backends.aiter.installed import installed_aiter
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.table import OWN_KERNEL_PREFIX, read_rows

__all__ = ["Patch", "Rule", "apply"]


class Patch:
    """The changes in force. As a context manager, it undoes them on leaving."""

    _active: ClassVar["Patch | None"] = None

    def __init__(self, changes: ExitStack) -> None:
        self._changes = changes
        Patch._active = self
        changes.callback(partial(setattr, Patch, "_active", None))

    def undo(self) -> None:
        """Restores stock AITER. Graphs that are already captured keep what they hold."""
        self._changes.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def apply(
    table: str | os.PathLike[str] | None = None,
    *,
    sorter: str | None = None,
    reuse_buffers: bool = False,
    rules: Sequence[Rule] = (),
) -> Patch:
    """Patches AITER in this process. If anything is refused, nothing is changed.

    `table` replaces AITER's tables. Its columns `use_non_temporal_load` and `dispatch_policy`
    take effect, and the FlyDSL stage-2 tiles that it names are registered. `sorter` is `ck`,
    `opus` or `flydsl`. `reuse_buffers` keeps scratch memory between eager calls. For a shape
    with no row, the first of `rules` that matches overrides AITER's heuristic.
    """
    if Patch._active is not None:
        raise MoetuneError("AITER is already patched; undo() that patch first")
    aiter = installed_aiter()
    with ExitStack() as changes:
        changes.callback(aiter.forget_table)
        if table is not None:
            path = Path(table).resolve()
            rows = read_rows(table)
            if os.pathsep in str(path):
                raise InputError(
                    f"AITER would split this path at {os.pathsep!r}", source=str(path)
                )
            if any(row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX) for row in rows):
                raise InputError("names moetune's own kernels, not AITER's", source=str(table))
            changes.enter_context(aiter.table(path))
            changes.enter_context(registering_tiles(aiter, rows))
            changes.enter_context(honouring_rows(aiter, rows))
        if sorter is not None:
            changes.enter_context(patch.multiple(aiter.fmoe, **aiter.sorter_switches(sorter)))
        if rules:
            changes.enter_context(following_rules(aiter, tuple(rules)))
        if reuse_buffers:
            changes.enter_context(reusing_buffers(aiter))
        return Patch(changes.pop_all())
