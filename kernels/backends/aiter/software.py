"""Reads a device's `software`: package versions, then the variables that AITER ran under."""

_PACKAGES = ("aiter", "flydsl")


def variables(software: str) -> dict[str, str]:
    return {name: value for name, value in _words(software) if name.isupper()}


def engine(software: str) -> tuple[tuple[str, str], ...]:
    """The part that decides which kernels exist, and what a row makes AITER launch."""
    return tuple(word for word in _words(software) if word[0] in _PACKAGES or word[0].isupper())


def _words(software: str) -> list[tuple[str, str]]:
    return [(name, value) for name, _, value in (word.partition("=") for word in software.split())]
