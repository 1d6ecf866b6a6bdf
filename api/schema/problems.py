"""Errors as JSON, with enough for a client to raise the same error."""

from typing import Any

from pydantic import BaseModel, Field

from moetune.db import Refused, SweepBusy, UnknownSweep
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.matches import NothingFound, SeveralMatches

# The errors that a client tells apart. Subclasses come before their bases.
_KINDS: tuple[type[MoetuneError], ...] = (
    NothingFound,
    SeveralMatches,
    UnknownSweep,
    InputError,
    SweepBusy,
    Refused,
    MoetuneError,
)


class Problem(BaseModel):
    detail: str = Field(examples=["line 3: topk: 9 is above the 8 experts"])
    kind: str = Field(description="The error's class.", examples=[k.__name__ for k in _KINDS])
    reason: str = Field(description="The detail, without its source, line and field.")
    source: str | None = Field(description="The file or list at fault.")
    field: str | None = Field(description="The field at fault.", examples=["topk"])
    line: int | None = Field(description="The line at fault.", examples=[3])
    nearby: list[str] = Field(default=[], description="What is tuned instead, nearest first.")
    choices: list[dict[str, Any]] = Field(
        default=[], description="The filters that pick each match."
    )

    @classmethod
    def of(cls, error: MoetuneError) -> "Problem":
        placed = error if isinstance(error, InputError) else InputError(str(error))
        problem = cls(
            detail=str(error),
            kind=next(kind.__name__ for kind in _KINDS if isinstance(error, kind)),
            reason=placed.reason,
            source=placed.source,
            field=placed.field,
            line=placed.line,
        )
        if isinstance(error, NothingFound):
            problem.nearby = list(error.nearby)
        if isinstance(error, SeveralMatches):
            problem.choices = [dict(choice) for choice in error.choices]
        return problem

    def error(self) -> MoetuneError:
        """The inverse of `of`."""
        kind = next((kind for kind in _KINDS if kind.__name__ == self.kind), MoetuneError)
        # The reason lists `nearby` and `choices` already, and their constructors would again.
        if kind is NothingFound:
            nothing = NothingFound(self.reason)
            nothing.nearby = tuple(self.nearby)
            return nothing
        if kind is SeveralMatches:
            several = SeveralMatches(self.reason, self.choices)
            several.reason = self.reason
            return several
        if issubclass(kind, InputError):
            return kind(self.reason, self.field, self.line, self.source)
        return kind(self.reason)
