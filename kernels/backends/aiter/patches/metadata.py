"""Lets a patch change each of the dispatcher's answers once.

They are changed in place, in AITER's own cache, which applying and undoing both empty.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

from moetune.kernels.backends.aiter.dispatch import dropped_ep_slots
from moetune.kernels.backends.aiter.installed import Aiter

Call = Mapping[str, Any]


def amending(
    aiter: Aiter,
    amend: Callable[[Call, Any], None],
    answered: Callable[[Any], None] = lambda metadata: None,
) -> AbstractContextManager[None]:
    """Wraps the dispatcher, so that `amend` can change each new MOEMetadata.

    `amend` also gets the dispatcher's arguments by name, with `topk` as it is looked up.
    `answered` sees every answer, the remembered ones too.
    """
    stock, dropped_slots = aiter.stock_dispatcher, dropped_ep_slots(aiter)
    bind, mark = inspect.signature(stock).bind, f"amended_by_{amend.__module__}"

    def wrap(dispatcher: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(inspect.unwrap(stock))
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            metadata = dispatcher(*args, **kwargs)
            if mark not in vars(metadata):
                call = bind(*args, **kwargs).arguments
                call["topk"] -= dropped_slots if call.get("is_ep") else 0
                amend(call, metadata)
                vars(metadata)[mark] = True
            answered(metadata)
            return metadata

        vars(dispatch).update(cache_clear=stock.cache_clear, cache_info=stock.cache_info)
        return dispatch

    return aiter.wrapped("get_2stage_cfgs", wrap)


def set_keyword(metadata: Any, name: str, value: object) -> None:
    """Each stage that is given the keyword `name` gets `value` for it."""
    for field in ("stage1", "stage2"):
        stage = getattr(metadata, field)
        if stage is not None and name in stage.keywords:
            setattr(metadata, field, partial(stage, **{name: value}))
