"""Opt-in changes to a running AITER, for what it cannot read from a row.

patch = aiter_patch.apply("tuned_fmoe.csv")   # before the engine captures its graphs
patch.undo()
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import ClassVar
from unittest.mock import patch

from moetune.kernels.aiter_patch.rules import Rule, following_rules
from moetune.kernels.backends.aiter.installed import installed_aiter
from moetune.kernels.backends.aiter.patches.buffers import reusing_buffers
from moetune.kernels.backends.aiter.patches.table import patched_table
from moetune.kernels.errors import MoetuneError

__all__ = ["Patch", "Rule", "apply"]


class Patch(ExitStack):
    """The changes in force. As a context manager, it undoes them on leaving."""

    _active: ClassVar["Patch | None"] = None

    def undo(self) -> None:
        """Restores stock AITER. Graphs that are already captured keep what they hold."""
        self.close()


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
    with Patch() as changes:
        changes.callback(aiter.forget_table)
        if sorter is not None:
            for switch, value in aiter.sorter_switches(sorter).items():
                changes.enter_context(patch.object(aiter.fmoe, switch, value))
        if rules:
            changes.enter_context(following_rules(aiter, tuple(rules)))
        if table is not None:
            changes.enter_context(patched_table(aiter, table))
        if reuse_buffers:
            changes.enter_context(reusing_buffers(aiter))
        changes.callback(setattr, Patch, "_active", None)
        Patch._active = changes.pop_all()
        return Patch._active
