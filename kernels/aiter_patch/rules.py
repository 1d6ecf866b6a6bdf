"""Rules by tokens per expert, for shapes that have no row."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.patches.metadata import Call, amending, set_keyword
from moetune.kernels.backends.aiter.rows import NON_TEMPORAL
from moetune.kernels.errors import InputError

_FLYDSL_HEURISTIC_KSPLIT = -1  # AITER marks its FlyDSL heuristic's answer so.
_SPLIT_K_TILE = 256


@dataclass(frozen=True)
class Rule:
    """Settings for calls whose `token * topk / expert` is under `below`. None keeps AITER's."""

    below: float
    block_m: int | None = None
    ksplit: int | None = None
    use_non_temporal_load: bool | None = None

    def __post_init__(self) -> None:
        if not self.below > 0:
            raise InputError(f"must be above 0, not {self.below}", "below")
        if self.block_m not in (None, 16, 32, 64, 128):
            raise InputError(f"must be 16, 32, 64 or 128, not {self.block_m}", "block_m")
        if self.ksplit is not None and (type(self.ksplit) is not int or self.ksplit < 0):
            raise InputError(f"must be a whole number from 0, not {self.ksplit}", "ksplit")


@contextmanager
def following_rules(aiter: Aiter, rules: tuple[Rule, ...]) -> Iterator[None]:
    def rule_for(token: int, topk: int, expert: int) -> Rule | None:
        return next((rule for rule in rules if token * topk / expert < rule.below), None)

    # The ksplit decides which family runs, so it must be known before the dispatcher chooses.
    def ksplit(stock: Callable[..., int], *sizes: int) -> int:
        token, topk, expert, _, model_dim = sizes
        rule = rule_for(token, topk, expert)
        if rule is None or rule.ksplit is None:
            return stock(*sizes)
        divides = rule.ksplit < 2 or model_dim % (rule.ksplit * _SPLIT_K_TILE) == 0
        return rule.ksplit if divides else stock(*sizes)

    def amend(call: Call, metadata: Any) -> None:
        rule = rule_for(call["token"], call["topk"], call["expert"])
        if rule is None or metadata.stage2 is None:
            return
        if metadata.ksplit == _FLYDSL_HEURISTIC_KSPLIT:
            _rename(aiter, metadata, rule)
        elif metadata.stage1.keywords.get("kernelName") == "":  # No row, and not CK-tile.
            metadata.block_m = rule.block_m or metadata.block_m
            if rule.use_non_temporal_load is not None:
                set_keyword(metadata, NON_TEMPORAL, rule.use_non_temporal_load)

    with (
        aiter.wrapped("get_ksplit", lambda stock: partial(ksplit, stock)),
        amending(aiter, amend),
    ):
        aiter.forget_table()
        yield


def _rename(aiter: Aiter, metadata: Any, rule: Rule) -> None:
    """Applies a rule to FlyDSL by changing its kernels' names, if AITER has the new pair."""
    block_m = rule.block_m or metadata.block_m
    name1, name2 = (
        re.sub(r"_t\d+x", f"_t{block_m}x", stage.keywords["kernelName"])
        for stage in (metadata.stage1, metadata.stage2)
    )
    if rule.use_non_temporal_load is not None:
        cached = "" if rule.use_non_temporal_load else "_bnt0"
        name1 = re.sub(r"(?:_bnt0)?(_gui)?$", rf"{cached}\1", name1, count=1)
    if all(map(aiter.flydsl.get_flydsl_kernel_params, (name1, name2))):
        metadata.stage1 = partial(metadata.stage1, kernelName=name1)
        metadata.stage2 = partial(metadata.stage2, kernelName=name2)
        metadata.block_m = block_m
