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
from moetune.kernels.backends.aiter.installed import Aiter, installed_aiter
from moetune.kernels.backends.aiter.rows import is_fallback
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow, read_rows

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
        if sorter is not None:
            for switch, value in aiter.sorter_switches(sorter).items():
                changes.enter_context(patch.object(aiter.fmoe, switch, value))
        if rules:
            changes.enter_context(following_rules(aiter, tuple(rules)))
        if table is not None:
            try:
                rows = _live_rows(aiter, Path(table).resolve())
                changes.enter_context(aiter.table(Path(table).resolve()))
                changes.enter_context(registering_tiles(aiter, rows))
                changes.enter_context(honouring_rows(aiter, rows))
            except InputError as error:
                raise error.at(source=os.fspath(table)) from None
        if reuse_buffers:
            changes.enter_context(reusing_buffers(aiter))
        return Patch(changes.pop_all())


def _live_rows(aiter: Aiter, path: Path) -> list[TableRow]:
    """The rows that AITER can find on this GPU."""
    if os.pathsep in str(path):
        raise InputError(f"AITER would split this path at {os.pathsep!r}")
    rows = read_rows(path)
    if any(row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX) for row in rows):
        raise InputError("names moetune's own kernels, not AITER's")
    return [
        row
        for row in rows
        if row.cu_num == aiter.cu_num and row.gfx in ("", "0", aiter.gfx) and not is_fallback(row)
    ]
