"""Environment variables that turn something on or off."""

import os

from moetune.kernels.errors import InputError

ON, OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")


def is_on(variable: str, *other_modes: str) -> bool:
    """Whether a variable is 1 or one of `other_modes`. A misspelt value raises InputError."""
    value = os.environ.get(variable, "").strip().lower()
    if value in OFF:
        return False
    if value not in ON and value not in other_modes:
        choices = " or ".join(["0", "1", *other_modes])
        raise InputError(f"must be {choices}, not {value!r:.40}", variable)
    return True


def setting_of(variable: str) -> bool | None:
    """Whether a variable is on, or None if it is unset or empty."""
    return is_on(variable) if os.environ.get(variable, "").strip() else None
