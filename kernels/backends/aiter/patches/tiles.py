"""Registers the FlyDSL stage-2 tiles that a table names and AITER's registry lacks."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from moetune.kernels.backends.aiter import names
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow

_TILE = re.compile(r"_t\d+x\d+x\d+")
_SORT_BLOCK = re.compile(r"_sbm\d+$")


@contextmanager
def registering_tiles(aiter: Aiter, rows: Sequence[TableRow]) -> Iterator[None]:
    missing: dict[str, dict[str, Any]] = {}
    for row in rows if aiter.flydsl else ():
        name = row.candidate.kernel_name2
        is_flydsl = names.family_of(name) is names.Family.FLYDSL
        if is_flydsl and aiter.flydsl.get_flydsl_kernel_params(name) is None:
            parameters = _parameters(aiter, row)
            if missing.setdefault(name, parameters) != parameters:
                reason = "serves rows with different block_m; end each name in its own _sbm"
                raise InputError(reason, "kernelName2", row.line)
    with ExitStack() as changes:
        if missing:
            changes.enter_context(patch.dict(aiter.flydsl._KERNEL_PARAMS, missing))
        if missing and not aiter.flydsl_retiles:
            retiling = partial(_retiling, missing)
            changes.enter_context(aiter.wrapped("_flydsl_stage2_wrapper", retiling))
        yield


def _parameters(aiter: Aiter, row: TableRow) -> dict[str, Any]:
    """A new tile's parameters, copied from a registered kernel that differs only in its tile."""
    name, block_m = row.candidate.kernel_name2, row.candidate.block_m
    parsed, pattern = names.parse(name), _TILE.sub("", _SORT_BLOCK.sub("", name))
    registered = aiter.flydsl._KERNEL_PARAMS.items()
    sibling = next((entry for known, entry in registered if _TILE.sub("", known) == pattern), None)
    if sibling is None or parsed is None or len(parsed.tile) != 3 or not all(parsed.tile):
        raise InputError(f"this AITER has no kernel like {name}", "kernelName2", row.line)
    if block_m % parsed.tile[0] or parsed.number("sbm", block_m) != block_m:
        raise InputError(f"does not fit {name}", "block_m", row.line)
    tile = dict(zip(("tile_m", "tile_n", "tile_k"), parsed.tile, strict=True))
    return {**sibling, **tile, "MPerBlock": tile["tile_m"], "sort_block_m": block_m}


def _retiling(added: dict[str, dict[str, Any]], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Repeats the expert ids for older kernels, which read one a tile instead of one a block."""
    bind = inspect.signature(wrapper).bind

    @wraps(wrapper)
    def retiled(*args: Any, **kwargs: Any) -> Any:
        entry = added.get(kwargs.get("kernelName", ""))
        if not entry or entry["sort_block_m"] <= entry["tile_m"]:
            return wrapper(*args, **kwargs)
        call = bind(*args, **kwargs)
        ids = call.arguments["sorted_expert_ids"]
        repeats = entry["sort_block_m"] // entry["tile_m"]
        call.arguments["sorted_expert_ids"] = ids[:, None].expand(-1, repeats).flatten()
        return wrapper(*call.args, **call.kwargs)

    return retiled
