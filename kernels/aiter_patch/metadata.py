"""Changing the dispatcher's answers, each once."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial, wraps
from typing import Any

from moetune.kernels.backends.aiter.installed import Aiter

Call = Mapping[str, Any]


def amending(
    aiter: Aiter,
    amend: Callable[[Call, Any], Any],
    answered: Callable[[Any], None] = lambda metadata: None,
) -> AbstractContextManager[None]:
    """`amend` gets the dispatcher's arguments by name and its MOEMetadata, and returns one.

    `answered` sees every answer, the remembered ones too.
    """
    bind = inspect.signature(aiter.stock_dispatcher).bind

    def wrap(dispatcher: Any) -> Callable[..., Any]:
        @lru_cache(maxsize=2048)
        def amended(*args: Any, **kwargs: Any) -> Any:
            return amend(bind(*args, **kwargs).arguments, dispatcher(*args, **kwargs))

        @wraps(dispatcher)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            metadata = amended(*args, **kwargs)
            answered(metadata)
            return metadata

        def cache_clear() -> None:
            amended.cache_clear()
            dispatcher.cache_clear()

        vars(dispatch).update(cache_clear=cache_clear)  # as callers know it from stock AITER
        return dispatch

    return aiter.wrapped("get_2stage_cfgs", wrap)


def with_keyword(metadata: Any, name: str, value: object) -> Any:
    """A copy in which each stage that is given the keyword `name` gets `value` for it."""
    stages = {"stage1": metadata.stage1, "stage2": metadata.stage2}
    changed = {
        field: partial(stage, **{name: value})
        for field, stage in stages.items()
        if stage is not None and name in stage.keywords
    }
    return replace(metadata, **changed)
