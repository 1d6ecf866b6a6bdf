"""Cuts absolute paths down to their last names, since a bundle leaves the machine."""

import re
from typing import Any

# A text that is one path, or a quoted path, may hold spaces. A URL's slashes follow a name.
_FOLDERS = re.compile(
    r"""\A/(?:[^/\n:]+/)*(?=[^/\n:]+/?\Z)"""
    r"""|(?<=['"])/(?:[^/'"\n]+/)*(?=[^/'"\n]+/?['"])"""
    r"""|(?<![\w/.~)}-])/(?:[^/\s'"]+/)*(?=[\w.])"""
)


def without_folders(value: Any) -> Any:
    """A JSON value whose texts hold no absolute path."""
    if isinstance(value, str):
        return _FOLDERS.sub("", value) if "/" in value else value
    if isinstance(value, list):
        return list(map(without_folders, value))
    if isinstance(value, dict):
        return {without_folders(key): without_folders(each) for key, each in value.items()}
    return value
