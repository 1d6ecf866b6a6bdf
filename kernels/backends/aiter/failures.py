"""Turns AITER's exceptions into moetune's errors, each with the lines that name its cause."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from moetune.kernels.errors import BuildFailed, InvalidCandidate, MoetuneError

_LONGEST_LINE = 300
_MOST_LINES = 4
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CAUSE = re.compile(r"\berror\b.*:|not found|No such file|No space left|Read-only|denied", re.I)
# The compiler's words for a kernel that asks for more than the GPU has.
_TOO_LARGE = "exceeds limit"


def summary(error: BaseException) -> str:
    """An error's first line, then the lines of it and of its causes that say what went wrong."""
    text, cause = str(error), error.__cause__
    while cause is not None and not isinstance(error, MoetuneError):
        text, cause = f"{text}\n{type(cause).__name__}: {cause}", cause.__cause__
    first, *rest = _COLOUR.sub("", text).strip().splitlines() or [""]
    lines = [line.strip()[:_LONGEST_LINE] for line in (first, *filter(_CAUSE.search, rest))]
    kind = "" if isinstance(error, MoetuneError) else f"{type(error).__name__}: "
    return kind + "; ".join(list(dict.fromkeys(lines))[:_MOST_LINES])


def flydsl_verdict(error: Exception) -> InvalidCandidate:
    """The error for a failed compile. Only a kernel that is too large would fail anywhere."""
    kind = InvalidCandidate if _TOO_LARGE in str(error) else BuildFailed
    return kind(f"FlyDSL cannot compile: {summary(error)}")


class Builds:
    """Watches AITER's JIT. A module that fails to build is not built again by this process."""

    def __init__(self, jit_core: Any) -> None:
        self._core = jit_core
        self._failed: dict[str, str] = {}

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns what AITER raises into InvalidCandidate, except for the device's own errors."""
        build = partial(self._build, self._core.build_module)
        try:
            with patch.object(self._core, "build_module", build):
                yield
        except (MoetuneError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            if "HIP error" in str(error):
                raise
            if _is_from_flydsl(error):
                raise flydsl_verdict(error) from error
            raise InvalidCandidate(summary(error)) from error

    def _build(self, build: Callable[..., Any], md_name: str, *args: Any, **kwargs: Any) -> Any:
        if md_name not in self._failed:
            try:
                return build(md_name, *args, **kwargs)
            except Exception as error:
                self._failed[md_name] = f"AITER cannot build {md_name}: {summary(error)}"
        raise BuildFailed(self._failed[md_name])


def _is_from_flydsl(error: Exception) -> bool:
    """Whether the compiler raised it, and not AITER's generator that the compiler calls."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").partition(".")[0] == "flydsl"
