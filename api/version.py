"""The version that the command and the server report."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("moetune")
    except metadata.PackageNotFoundError:  # Run from a checkout, through PYTHONPATH.
        return "0+uninstalled"
