"""A plug-in's switch and strict mode, and the errors with which it declines a layer."""

import logging
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any

from moetune.kernels.env import is_on
from moetune.kernels.errors import MoetuneError


class Unsupported(MoetuneError):
    """moetune's kernels cannot compute a layer as the engine would. The message says why."""


class Untuned(Unsupported):
    """A layer would be served, if the table had rows for it."""

    @classmethod
    def of(cls, engine: str, tokens: Sequence[int]) -> "Untuned":
        return cls(
            f"off Hopper a layer is served only from tuned rows, and there are none for "
            f"{','.join(map(str, tokens))} tokens; tune the model with `moetune sweep MODEL "
            f"--backend triton --engine {engine}`, and set MOETUNE_CONFIG_FMOE"
        )


@dataclass(frozen=True)
class Plugin:
    """moetune's plug-in for the engine called `title`. Setting `variable` turns it on.

    `doctor` runs the module `trial` in a process of its own, with `trial_variables` set.
    """

    title: str
    variable: str
    log: logging.Logger
    trial: str
    trial_variables: Mapping[str, str]
    _warned: set[str] = field(default_factory=set)

    def is_on(self) -> bool:
        return is_on(self.variable, "strict")

    def reason_of(self, error: Exception) -> str:
        """Why an error keeps layers on the engine's kernels, in one line."""
        if isinstance(error, MoetuneError):
            return str(error)
        said = " ".join(str(error).split())
        return f"moetune does not fit this {self.title}: {type(error).__name__}: {said:.300}"

    def decline(self, error: Exception) -> None:
        """Warns once for each reason that layers keep the engine's kernels. Raises if strict."""
        if os.environ.get(self.variable, "").strip().lower() == "strict":
            reason = self.reason_of(error)
            said = f"{self.variable} is strict, and moetune cannot serve a MoE layer: {reason}"
            raise Unsupported(said) from error
        self.warn_once(f"MoE layers to {self.title}'s own kernels", error)

    def warn_once(self, leaving: str, error: Exception) -> None:
        """Says what the plug-in is `leaving` to the engine, unless it has given that reason."""
        if (reason := self.reason_of(error)) not in self._warned:
            self._warned.add(reason)
            # Only its traceback tells the cause of an error that we did not raise ourselves.
            unforeseen = None if isinstance(error, MoetuneError) else error
            self.log.warning("moetune: leaving %s: %s", leaving, reason, exc_info=unforeseen)


def error_of(step: Callable[[], object]) -> Exception | None:
    """The error that a step raises, if any. An unknown version of an engine can raise anything."""
    try:
        step()
    except Exception as error:
        # The error outlives the step, whose variables may hold a copy of the weights.
        traceback.clear_frames(error.__traceback__)
        return error
    return None


def refuse(reason: str | None) -> None:
    if reason is not None:
        raise Unsupported(reason)


def refuse_any(reasons: Mapping[str, object]) -> None:
    """Raises Unsupported with the first reason whose value is true."""
    refuse(next((reason for reason, applies in reasons.items() if applies), None))


def require_defaults(config: Any, known: Collection[str]) -> None:
    """Refuses an engine's dataclass if a field that we do not know is not at its default."""
    for each in fields(config):
        if each.name in known:
            continue
        value = getattr(config, each.name, None)
        # Engines turn some options off with None, where their default is False.
        if (value or None) != (_default(each) or None):
            option = f"{type(config).__name__}.{each.name}"
            raise Unsupported(f"moetune does not follow {option}={value!r:.80}")


def _default(option: Field[Any]) -> object:
    if get_default := getattr(option.default, "get_default", None):  # as pydantic keeps it
        return get_default(call_default_factory=True)
    return option.default if option.default_factory is MISSING else option.default_factory()
