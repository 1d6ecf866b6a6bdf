"""The errors that cross package boundaries."""

import re

# Users give URLs where moetune takes a path or an address, and its errors end up in CI logs.
_CREDENTIALS = re.compile(r"(?<=:/)(/?)(?:[^\s/:@]{0,200}:\S{0,500}|(?<=//)[^\s/]{1,500})@")


def without_credentials(text: str) -> str:
    """The text, with dots for the user and password of any URL in it."""
    return _CREDENTIALS.sub(r"\1...@", text)


class MoetuneError(Exception):
    """The work failed for a reason that the message states. The command line exits with 1."""

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class InputError(MoetuneError, ValueError):
    """What the user gave cannot be used. The command line exits with 2; HTTP answers 422."""

    def __init__(
        self,
        reason: str,
        field: str | None = None,
        line: int | None = None,
        source: str | None = None,
    ) -> None:
        reason, source = without_credentials(reason), source and without_credentials(source)
        super().__init__(reason, field, line, source)
        self.reason, self.field, self.line, self.source = reason, field, line, source

    def at(self, *, source: str | None = None, line: int | None = None) -> "InputError":
        """The same error, with its place filled in by a caller that knows it."""
        return InputError(self.reason, self.field, self.line or line, self.source or source)

    def __str__(self) -> str:
        place = [self.source, f"line {self.line}" if self.line else None, self.field]
        return ": ".join([*filter(None, place), self.reason])


class BackendUnavailable(InputError):
    """A backend cannot run on this machine; the message says what is missing."""


class InvalidCandidate(MoetuneError):
    """A candidate does not compile, does not fit, or is not what the engine would launch."""


class BuildFailed(InvalidCandidate):
    """A build failed in a way that may be the machine's fault, so a later sweep tries again."""


class WrongResult(MoetuneError):
    """A candidate ran, and its output breaks the accuracy rules."""
